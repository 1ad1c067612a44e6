"""The state of a conversion from jaxpr to program, and the table of rules."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pallas_lab.errors import Crash, PallasLabError
from pallas_lab.frontend.private_jax import (
    jax_core,
    key_implementation,
    source_info_util,
    state_types,
)
from pallas_lab.frontend.tracing import ref_names, sources
from pallas_lab.program.ir import Block, CoreAxis, CoreKind, Op, Var
from pallas_lab.topology import Topology

Rule = Callable[["Converter", Any, list[Var]], Sequence[Var]]
RULES: dict[Any, Rule] = {}
"""By a primitive's name, or by the primitive itself where several share a name."""
ANY_OTHER = "*"


class UnsupportedError(Exception):
    """The equation uses something that is not modelled; the message says what."""


def rule(*names: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def is_key(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def plain_value(value: Any) -> np.ndarray:
    """An argument or constant as a NumPy array."""
    if isinstance(value, jax.Array) and is_key(value.dtype):
        value = jax.random.key_data(value)
    return np.asarray(value)


def _space(aval: Any) -> str:
    space = getattr(aval.memory_space, "memory_space", aval.memory_space)
    if hasattr(space, "mxu_id"):
        return f"mxu{space.mxu_id}"
    name = str(getattr(space, "name", "vmem")).lower()
    names = {"any": "hbm", "device": "hbm", "default": "vmem", "index": "smem", "key": "smem"}
    return names.get(name, name)


def core_kind(mesh: Any) -> CoreKind:
    kinds = {
        "TensorCoreMesh": CoreKind.TENSOR,
        "ScalarSubcoreMesh": CoreKind.SCALAR,
        "VectorSubcoreMesh": CoreKind.VECTOR,
    }
    if type(mesh).__name__ not in kinds:
        raise UnsupportedError(f"a {type(mesh).__name__} kernel")
    return kinds[type(mesh).__name__]


def variable(aval: Any, name: str = "") -> Var:
    """A new variable of a JAX type."""
    if type(aval) is jax_core.ShapedArray and isinstance(aval.dtype, np.dtype):
        return Var(aval.shape, aval.dtype, name=name)
    var = _unowned(aval, name)
    if var.space and (mesh := getattr(aval.memory_space, "mesh", None)) is not None:
        var.owner = core_kind(mesh)
    return var


def _unowned(aval: Any, name: str) -> Var:
    is_ref = isinstance(aval, state_types.AbstractRef)
    inner = getattr(aval, "inner_aval", aval)  # A pinned buffer is a value like any other.
    space = _space(aval) if is_ref else None
    if not hasattr(inner, "dtype"):  # A token.
        return Var((0,), np.dtype(bool))
    shape, dtype = tuple(inner.shape), inner.dtype
    if is_key(dtype):
        return Var(
            shape + tuple(key_implementation(dtype).key_shape),
            np.dtype(np.uint32),
            space,
            name=name,
        )
    if jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
        kinds = {"dma_sem": "dma", "barrier_sem": "barrier"}
        kind = kinds.get(dtype.name, "regular")
        return Var(shape, None, "semaphore" if is_ref else None, kind, name)
    return Var(shape, np.dtype(dtype), space, name=name)


def named_inputs(jaxpr: Any) -> list[Var]:
    """Variables for a jaxpr's arguments, with the author's names."""
    names = jaxpr.debug_info.arg_names or ()
    if len(names) != len(jaxpr.invars):
        names = ("",) * len(jaxpr.invars)
    return [
        variable(var.aval, ref_names.name_of(var, name) or f"ref{n}")
        for n, (var, name) in enumerate(zip(jaxpr.invars, names, strict=True))
    ]


@dataclasses.dataclass
class KernelScope:
    """What equations inside a kernel can refer to."""

    step: Sequence[Var] = ()
    extent: Sequence[Var] = ()
    named_steps: dict[Any, Var] = dataclasses.field(default_factory=dict)
    core_axes: dict[Any, CoreAxis] = dataclasses.field(default_factory=dict)
    collective_id: int | None = None
    axis_sizes: dict[Any, int] = dataclasses.field(default_factory=dict)
    kind: CoreKind = CoreKind.TENSOR
    streams: Var | None = None  # The semaphore that stands for a subcore's push streams.
    generator: Var = dataclasses.field(default_factory=lambda: Var((), None))
    mxu: Var = dataclasses.field(default_factory=lambda: Var((), None))


@dataclasses.dataclass
class Converter:
    """Appends operations to one block. Rules get a copy that stands on their equation."""

    topology: Topology
    block: Block
    axes: tuple[tuple[str, int], ...] = ()
    kernel: KernelScope | None = None
    frames: tuple[sources.Frame, ...] = ()
    scopes: tuple[str, ...] = ()
    equations: tuple[Any, ...] = ()

    def add(
        self, name: str, inputs: Sequence[Var], outputs: Sequence[Var], **more: Any
    ) -> list[Var]:
        op = Op(name, list(inputs), list(outputs), frames=self.frames, scopes=self.scopes, **more)
        op.source = self.equations
        self.block.ops.append(op)
        return op.outputs

    def results(self, equation: Any) -> list[Var]:
        return [variable(var.aval) for var in equation.outvars]

    def inline(self, jaxpr: Any, args: Sequence[Var]) -> list[Var]:
        """Converts a jaxpr into this block. `args` may begin with its constants."""
        opened = getattr(jaxpr, "jaxpr", jaxpr)
        binders = [*opened.constvars, *opened.invars]
        if len(args) < len(binders):
            consts = zip(jaxpr.consts, opened.constvars, strict=True)
            args = [*(self._constant(value, var.aval) for value, var in consts), *args]
        known = dict(zip(binders, args, strict=True))
        for equation in opened.eqns:
            outputs = self._at(equation)._convert(equation, self._read(equation.invars, known))
            known.update(zip(equation.outvars, outputs, strict=True))
        return self._read(opened.outvars, known)

    def _read(self, atoms: Sequence[Any], known: dict[Any, Var]) -> list[Var]:
        return [
            self._constant(atom.val, atom.aval) if type(atom) is jax_core.Literal else known[atom]
            for atom in atoms
        ]

    def nested(
        self, jaxpr: Any, args: Sequence[Var], inputs: Sequence[Var] = (), **changes: Any
    ) -> Block:
        """Converts a jaxpr into a block of its own."""
        block = Block(list(inputs))
        block.outputs = dataclasses.replace(self, block=block, **changes).inline(jaxpr, args)
        return block

    def _constant(self, value: Any, aval: Any) -> Var:
        if hasattr(aval, "inner_aval"):  # A `jax.Ref` that the function closes over.
            start = self._constant(value[...], aval.inner_aval)
            ref = dataclasses.replace(variable(aval, "ref"), space="hbm")
            return self.add("allocate", [start], [ref])[0]
        # A copy, since the program may be reused after the author has changed the array.
        var = variable(aval)
        var.value = np.array(plain_value(value), var.dtype)
        return var

    def _at(self, equation: Any) -> "Converter":
        scopes = self.scopes
        for entry in equation.source_info.name_stack.stack:
            if isinstance(entry, source_info_util.Scope) and not entry.name.startswith("ep_"):
                scopes += (entry.name,)
        frames, path = sources.frames(equation, self.frames), (*self.equations, equation)
        return Converter(self.topology, self.block, self.axes, self.kernel, frames, scopes, path)

    def _convert(self, equation: Any, args: list[Var]) -> Sequence[Var]:
        primitive = equation.primitive
        convert = RULES.get(primitive) or RULES.get(primitive.name, RULES[ANY_OTHER])
        params: dict[str, Any]
        try:
            outputs = convert(self, equation, args)
            if len(outputs) != len(equation.outvars):
                raise ValueError(f"it has {len(equation.outvars)} results")
            return outputs
        except UnsupportedError as error:
            name, params = "unsupported", {"what": str(error)}
        except PallasLabError:
            raise
        except Exception as error:
            name, params = "internal_error", {"crash": Crash.of(equation.primitive.name, error)}
        results = [Var((), np.dtype(np.int32)) for _ in equation.outvars]
        with contextlib.suppress(Exception):  # Their types may be what is not modelled.
            results = self.results(equation)
        defined = map(sources.definition, jax_core.jaxprs_in_params(equation.params))
        at = dataclasses.replace(self, frames=self.frames or tuple(filter(None, defined))[:1])
        return at.add(name, [], results, params=params)
