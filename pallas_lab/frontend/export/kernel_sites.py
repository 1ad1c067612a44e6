"""What the compile report needs to know about a kernel, as plain data."""

import dataclasses
import functools
import linecache
from typing import Any

import jax
from jax._src import core as jax_core
from jax._src import dtypes
from jax._src.pallas import core as pallas_core
from jax.experimental.pallas import tpu as pltpu

from pallas_lab.frontend.export.lowerable import KernelCall, bodies_of
from pallas_lab.frontend.tracing import sources
from pallas_lab.frontend.tracing.tracer import equations
from pallas_lab.program.ir import Frame


@dataclasses.dataclass(frozen=True)
class RefType:
    """A ref that a kernel takes or allocates.

    Attributes:
      role: `input`, `output`, `scratch` or `scoped`.
      space: Such as `vmem`, `smem` or `any`.
      shape: Of one block; a squeezed axis counts as 1.
      array_shape: Of the array that the blocks are cut from.
      bits: Of one element.
      copies: How many blocks the pipeline keeps.
      frame: Its index map or its allocation, where known.
    """

    name: str
    role: str
    space: str
    shape: tuple[int, ...]
    array_shape: tuple[int, ...]
    dtype: str
    bits: int
    copies: int = 1
    frame: Frame | None = None


@dataclasses.dataclass(frozen=True)
class Operation:
    """An equation: its primitive, the author's lines, and the types of its array operands."""

    primitive: str
    frames: tuple[Frame, ...]
    operands: tuple[RefType, ...]


class KernelSite:
    """A kernel as the author wrote it.

    Attributes:
      name: Unique in the program.
      jaxpr: The body as traced.
      definition: The line of its `def`.
      frames: The lines that lead to its first call.
      vmem_limit_bytes: The limit that the author set, if any.
      operations: Its equations at every depth.
      texts: The lines of each of its files as they were then, since the author edits on.
    """

    def __init__(self, call: KernelCall) -> None:
        self._call = call
        self.name = call.name
        self.jaxpr = bodies_of(call.original)[0]
        self.definition = sources.definition(self.jaxpr)
        self.frames = call.frames
        options = call.original.params.get("compiler_params")
        self.vmem_limit_bytes: int | None = getattr(options, "vmem_limit_bytes", None)
        self.operations = tuple(operation(e) for body in call.bodies for e in equations(body))
        frames = [*self.frames, self.definition, *(f for op in self.operations for f in op.frames)]
        self.texts = {file: _current_text(file) for file in {f[0] for f in frames if f}}

    def has_body(self, jaxpr: Any) -> bool:
        """Whether any of its calls holds this very jaxpr."""
        return any(jaxpr is body for body in self._call.traced_bodies)

    @functools.cached_property
    def refs(self) -> tuple[RefType, ...]:
        variables = self.jaxpr.invars
        names = list(self.jaxpr.debug_info.arg_names or ())
        names = names if len(names) == len(variables) else [""] * len(variables)
        mapping = self._call.original.params.get("grid_mapping")
        blocks = (
            dict(enumerate(mapping.block_mappings, mapping.num_index_operands)) if mapping else {}
        )
        refs = []
        for n, (name, variable) in enumerate(zip(names, variables, strict=True)):
            if mapping and n in blocks:
                is_input = n < mapping.num_index_operands + mapping.num_inputs
                refs.append(block_type(blocks[n], name, "input" if is_input else "output"))
            else:
                refs.append(_type(variable.aval, name or f"args[{n}]", "scratch"))
        return (*refs, *_scoped(self._call.bodies[0]))

    def listing(self) -> list[tuple[str, Frame | None]]:
        """The jaxpr's text, row by row, with the line that each came from."""
        rows = []
        for body in self._call.bodies:
            spans: list[list[tuple[int, int, Any]]] = []
            text = body.pretty_print(source_map=spans, use_color=False).split("\n")
            frames = {id(e.source_info.traceback): sources.frames(e) for e in equations(body)}
            for row, found in zip(text, [*spans, *[[]] * len(text)], strict=False):
                known = [frames[id(source)] for *_, source in found if frames.get(id(source))]
                rows.append((row, known[0][0] if known else None))
        return rows


def _current_text(file: str) -> list[str]:
    linecache.checkcache(file)
    return linecache.getlines(file)


def _scoped(jaxpr: Any) -> list[RefType]:
    """The `run_scoped` buffers. Of scopes that follow one another, only the largest counts."""
    options = []
    for equation in jaxpr.eqns:
        for inner in jax_core.jaxprs_in_params(equation.params):
            refs = []
            if equation.primitive.name == "run_scoped":
                frame = next(iter(sources.frames(equation)), None)
                names = inner.debug_info.arg_names if sources.definition(inner) else None
                if not names or len(names) != len(inner.invars):
                    names = tuple(f"scoped[{n}]" for n in range(len(inner.invars)))
                refs = [
                    dataclasses.replace(_type(variable.aval, name, "scoped"), frame=frame)
                    for name, variable in zip(names, inner.invars, strict=True)
                ]
            options.append(refs + _scoped(inner))
    return max(options, default=[], key=lambda refs: sum(map(_vmem_bits, refs)))


def _vmem_bits(ref: RefType) -> int:
    return functools.reduce(int.__mul__, ref.shape, ref.bits) if ref.space == "vmem" else 0


def _type(aval: Any, name: str, role: str) -> RefType:
    shape, dtype = tuple(getattr(aval, "shape", ())), getattr(aval, "dtype", None)
    space = getattr(aval, "memory_space", None)
    space = str(getattr(space, "memory_space", space) or "vmem").lower().rpartition(".")[2]
    if dtype is None or jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
        return RefType(name, role, "other", shape, shape, str(dtype), 32)
    bits = 32 if dtype == bool else dtypes.itemsize_bits(dtype)  # noqa: E721
    return RefType(
        name, role, "vmem" if space == "default" else space, shape, shape, str(dtype), bits
    )


def block_type(block: Any, name: str = "", role: str = "input") -> RefType:
    """The ref that a BlockSpec gives the kernel."""
    copies = getattr(block.pipeline_mode, "buffer_count", 2)
    return dataclasses.replace(
        _type(block.block_aval, name or block.origin, role),
        shape=tuple(pallas_core._get_block_shape(block.block_shape)),
        array_shape=tuple(block.array_aval.shape),
        copies=1 if block.has_trivial_window() else copies,
        frame=sources.definition(block.index_map_jaxpr.jaxpr),
    )


def operation(equation: Any, enclosing: tuple[Frame, ...] = ()) -> Operation:
    operands = [_type(variable.aval, "", "input") for variable in equation.invars]
    arrays = tuple(ref for ref in operands if ref.shape and ref.space != "other")
    return Operation(equation.primitive.name, sources.frames(equation, enclosing), arrays)


def vmem_capacity_bytes() -> int:
    """Of one core of the chip that is being traced for."""
    return pltpu.get_tpu_info().vmem_capacity_bytes
