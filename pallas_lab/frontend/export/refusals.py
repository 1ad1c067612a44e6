"""What Pallas would not lower, and the program without it, so that lowering can go on."""

import dataclasses
import re
import traceback
from typing import Any

import jax
import jax.numpy as jnp

from pallas_lab.frontend.export.lowerable import KERNEL_PRIMITIVES
from pallas_lab.frontend.export.mlir_locations import frames_in
from pallas_lab.frontend.jaxprs import map_equations, map_inner, map_jaxprs
from pallas_lab.frontend.private_jax import jax_core, mosaic_lowering, pallas_core
from pallas_lab.frontend.tracing import sources
from pallas_lab.program.ir import Frame

ALLOWS_SHORT_BLOCKS = jax.__version_info__ >= (0, 12, 2)
"""Whether a block in VMEM may have 1, 2 or 4 rows."""


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Why Pallas would not lower a program.

    Attributes:
      words: The exception's text.
      kernel: The name of the kernel, if the fault is in one.
      primitive: That of the equation at fault, if one is.
      frames: The author's lines of that equation, or the line of the BlockSpec at fault.
      block: What JAX calls that BlockSpec, such as `args[0]`.
    """

    error_type: str
    words: str
    kernel: str | None
    primitive: str
    frames: tuple[Frame, ...]
    block: str | None


def refusal_of(error: BaseException) -> Refusal:
    """Most lowering errors name no line, but JAX's frames hold what it was working on."""
    stack = [*traceback.walk_tb(error.__traceback__)]
    if isinstance(error, mosaic_lowering.LoweringException) and error.__cause__:
        error = error.__cause__
        stack += traceback.walk_tb(error.__traceback__)
    kernel, block, primitive = None, None, ""
    frames: tuple[Frame, ...] = ()
    enclosing = frames
    for frame, _ in stack:
        equation, mapping = frame.f_locals.get("eqn"), frame.f_locals.get("bm")
        if frame.f_code.co_name == "jaxpr_subcomp" and isinstance(equation, jax_core.JaxprEqn):
            frames = enclosing = sources.frames(equation, enclosing)
            primitive = equation.primitive.name
            if primitive in KERNEL_PRIMITIVES:
                kernel, primitive, frames = equation.params["name"], "", ()
        if frame.f_code.co_name == "_check_block_mappings" and isinstance(
            mapping, pallas_core.BlockMapping
        ):
            defined = sources.definition(mapping.index_map_jaxpr.jaxpr)
            block, frames = mapping.origin, (defined,) if defined else enclosing
    if not primitive and (located := _verifier_locations(error)):
        named = re.search(r'loc\("(?:[^"]*/)?(\w+):?"', located)
        frames = tuple(frame for frame in frames_in(located) if sources.is_authors(frame[0]))[:1]
        primitive = named[1] if named else ""
    return Refusal(type(error).__name__, str(error), kernel, primitive, frames, block)


def _verifier_locations(error: BaseException | None) -> str:
    while error is not None and not hasattr(error, "error_diagnostics"):
        error = error.__cause__
    return "\n".join(str(found.location) for found in getattr(error, "error_diagnostics", ()))


def without(closed: Any, refusal: Refusal) -> Any:
    """The jaxpr with something harmless in the place of the fault, or else the same one."""
    if refusal.kernel is None:
        return closed

    def change(equation: Any) -> Any:
        if equation.primitive.name not in KERNEL_PRIMITIVES:
            return map_inner(equation, lambda inner: map_equations(inner, change))
        if equation.params["name"] != refusal.kernel:
            return equation
        if refusal.block is not None:
            return _with_whole_block(equation, refusal.block)
        # What a lowering rule expands to is not in the jaxpr, so then the whole line goes.
        for primitive in (refusal.primitive, None):
            stub = _Stubbing(refusal.frames[:1], primitive)
            if (changed := map_inner(equation, stub.jaxpr)) is not equation:
                return changed
        return equation

    return map_jaxprs(closed, lambda jaxpr: map_equations(jaxpr, change))


def _with_whole_block(equation: Any, origin: str) -> Any:
    """Any block shape is legal in an array of just that shape."""
    grid = equation.params.get("grid_mapping")
    blocks = list(grid.block_mappings) if grid else []
    for n, block in enumerate(blocks):
        shape = pallas_core._get_block_shape(block.block_shape)
        if block.origin == origin and shape != block.array_aval.shape:
            array = jax_core.ShapedArray(shape, block.array_aval.dtype)
            blocks[n] = dataclasses.replace(block, array_aval=array)
            grid = dataclasses.replace(grid, block_mappings=tuple(blocks))
            return equation.replace(params={**equation.params, "grid_mapping": grid})
    return equation


@dataclasses.dataclass(frozen=True)
class _Stubbing:
    """Puts zeros in the place of the results of a primitive on one line, or of all on that line."""

    line: tuple[Frame, ...]
    primitive: str | None

    def jaxpr(self, jaxpr: Any) -> Any:
        return map_equations(jaxpr, self._equation)

    def _equation(self, equation: Any) -> Any:
        name, types = equation.primitive.name, [var.aval for var in equation.outvars]
        is_leaf = not any(True for _ in jax_core.jaxprs_in_params(equation.params))
        is_meant = name == self.primitive or (self.primitive is None and is_leaf)
        gives_arrays = all(type(aval) is jax_core.ShapedArray for aval in types)
        if is_meant and gives_arrays and self.line and sources.frames(equation)[:1] == self.line:
            zeros = jax.jit(lambda: [jnp.zeros(aval.shape, aval.dtype) for aval in types])
            (stub,) = jax.make_jaxpr(zeros)().eqns
            # With no traceback, it is on no line, and so is never replaced in its turn.
            info = stub.source_info.replace(traceback=None)
            return stub.replace(outvars=equation.outvars, source_info=info)
        return map_inner(equation, self.jaxpr)
