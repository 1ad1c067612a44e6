"""Rewrites a jaxpr so that its kernels compile for real, under unique names, on the right lines."""

import dataclasses
import re
from collections.abc import Hashable
from typing import Any

from pallas_lab.frontend.jaxprs import are_same, equations, map_inner, map_jaxprs
from pallas_lab.frontend.private_jax import jax_core, pallas_core
from pallas_lab.frontend.tracing import sources

KERNEL_PRIMITIVES = ("pallas_call", "mpmd_map")
# Outside a kernel these call the host, which an export cannot do. They have no results.
_HOST_PRINTS = ("debug_print", "debug_callback")


class _Inline(jax_core.Primitive):
    """Takes the place of a part that `lab.simulating` has wrapped, and binds what is in it."""

    multiple_results = True

    def bind(self, *args: Any, **params: Any) -> Any:
        jaxpr = params["jaxpr"]
        count = len(jaxpr.constvars)
        return jax_core.eval_jaxpr(jaxpr, args[:count], *args[count:])


_INLINE = _Inline("inline")


@dataclasses.dataclass(frozen=True)
class KernelCall:
    """The first call of a kernel.

    Attributes:
      name: Unique in the program. The compiler's dumps carry it.
      original: The equation as traced.
      bodies: Its jaxprs as lowered.
      frames: The author's lines that lead to the call, innermost first.
      traced_bodies: The jaxprs of all its calls, as traced.
    """

    name: str
    original: Any
    bodies: tuple[Any, ...]
    frames: tuple[sources.Frame, ...]
    traced_bodies: list[Any] = dataclasses.field(default_factory=list)


def bodies_of(equation: Any) -> tuple[Any, ...]:
    """A kernel call's jaxprs: `pl.kernel` has one for each kind of core."""
    return tuple(equation.params.get("jaxprs") or (equation.params["jaxpr"],))


def make_lowerable(closed_jaxpr: Any) -> tuple[Any, list[KernelCall]]:
    """The rewritten jaxpr, and its distinct kernels in order of first appearance."""
    rewriter = _Rewriter()
    return rewriter.program(closed_jaxpr, ()), rewriter.kernels


def _on_authors_lines(jaxpr: Any, fallback: Any, *, always: bool = False) -> Any:
    """Gives equations made inside JAX's helpers the traceback of the line that called them."""
    rewritten = []
    for equation in jaxpr.eqns:
        if fallback is not None and (always or not sources.frames(equation)):
            info = equation.source_info.replace(traceback=fallback)
            equation = equation.replace(source_info=info)
        # JAX reuses the trace of a function such as `jnp.where`, with its first caller's lines.
        is_jit = equation.primitive.name == "jit"
        traceback = equation.source_info.traceback

        def change(inner: Any, traceback: Any = traceback, is_jit: bool = is_jit) -> Any:
            shared = always or (is_jit and _is_jax_function(inner))
            return _on_authors_lines(inner, traceback, always=shared)

        rewritten.append(map_inner(equation, change))
    return jaxpr if are_same(rewritten, jaxpr.eqns) else jaxpr.replace(eqns=rewritten)


def _is_jax_function(jaxpr: Any) -> bool:
    return " at " in (jaxpr.debug_info.func_src_info or "") and not sources.definition(jaxpr)


class _Rewriter:
    def __init__(self) -> None:
        self.kernels: list[KernelCall] = []
        self._likenesses: dict[int, Hashable] = {}
        self._done: dict[int, Any] = {}
        self._dropped_effects: set[Any] = set()

    def program(self, value: Any, enclosing: tuple[sources.Frame, ...]) -> Any:
        return map_jaxprs(value, lambda jaxpr: self._jaxpr(jaxpr, enclosing))

    def _jaxpr(self, jaxpr: Any, enclosing: tuple[sources.Frame, ...]) -> Any:
        if id(jaxpr) not in self._done:
            rewritten = []
            for equation in jaxpr.eqns:
                if equation.primitive.name in _HOST_PRINTS:
                    self._dropped_effects |= equation.effects
                else:
                    rewritten.append(self._equation(equation, enclosing))
            self._done[id(jaxpr)] = (
                jaxpr
                if are_same(rewritten, jaxpr.eqns)
                else jaxpr.replace(eqns=rewritten, effects=self._real(jaxpr.effects))
            )
        return self._done[id(jaxpr)]

    def _real(self, effects: Any) -> Any:
        return frozenset(effects) - self._dropped_effects

    def _equation(self, equation: Any, enclosing: tuple[sources.Frame, ...]) -> Any:
        if equation.primitive.name in KERNEL_PRIMITIVES:
            changed = self._kernel_call(equation, sources.frames(equation, enclosing))
        else:
            changed = map_inner(
                equation, lambda inner: self._jaxpr(inner, sources.frames(equation, enclosing))
            )
        if equation.primitive.name == "simulated_together":
            changed = changed.replace(primitive=_INLINE)
        if changed is equation:
            return equation
        return changed.replace(effects=self._real(equation.effects))

    def _kernel_call(self, equation: Any, frames: tuple[sources.Frame, ...]) -> Any:
        params = equation.params
        self._dropped_effects |= set(pallas_core.get_interpret_effects(params["interpret"]))
        kernel = next((k for k in self.kernels if self._alike(k.original, equation)), None)
        name = kernel.name if kernel else self._unique(_given_name(equation))
        bodies = tuple(
            _on_authors_lines(body, None).replace(
                debug_info=body.debug_info.replace_func_name(f"{name}_{n}" if n else name)
            )
            for n, body in enumerate(bodies_of(equation))
        )
        if kernel is None:
            self.kernels.append(kernel := KernelCall(name, equation, bodies, frames))
        kernel.traced_bodies.extend(bodies_of(equation))
        body = {"jaxprs": bodies} if "jaxprs" in params else {"jaxpr": bodies[0]}
        # The innermost name scope becomes the name of the HLO instruction.
        info = equation.source_info
        return equation.replace(
            params={**params, **body, "name": kernel.name, "interpret": False},
            source_info=info.replace(name_stack=info.name_stack.extend(kernel.name)),
        )

    def _alike(self, first: Any, second: Any) -> bool:
        if _given_name(first) != _given_name(second):
            return False
        for equation in (first, second):
            if id(equation) not in self._likenesses:
                self._likenesses[id(equation)] = _likeness(equation)
        return self._likenesses[id(first)] == self._likenesses[id(second)]

    def _unique(self, wanted: str) -> str:
        name = stem = re.sub(r"\W+", "_", wanted.strip("<>"), flags=re.ASCII)[:80] or "kernel"
        taken, count = {kernel.name for kernel in self.kernels}, 1
        while name in taken:
            count += 1
            name = f"{stem}_{count}"
        return name


def _given_name(equation: Any) -> str:
    return equation.params.get("name") or bodies_of(equation)[0].debug_info.func_name


def _likeness(equation: Any) -> Hashable:
    """Equal for calls of one kernel, which JAX may have traced once for each."""
    mapping = equation.params.get("grid_mapping")
    blocks = [
        (block.array_aval, block.pipeline_mode, str(block.index_map_jaxpr))
        for block in (mapping.block_mappings if mapping else ())
    ]
    bodies = bodies_of(equation)
    lines = [sources.frames(inner)[:1] for body in bodies for inner in equations(body)]
    settings = equation.params.get("compiler_params"), mapping and mapping.grid, blocks
    return repr(settings), tuple(map(str, bodies)), tuple(lines)
