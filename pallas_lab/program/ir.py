"""The program: a jaxpr with calls inlined and JAX's versions and transforms normalised away."""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

Frame = tuple[str, int]  # A file and a line.

_numbers = itertools.count()


class CoreKind(enum.StrEnum):
    TENSOR = "TensorCore"
    SCALAR = "scalar subcore"
    VECTOR = "vector subcore"


class Scope(enum.StrEnum):
    """What has one copy of a memory space."""

    CORE = "core"
    SPARSECORE = "SparseCore"
    DEVICE = "device"


SCOPES = {"hbm": Scope.DEVICE, "host": Scope.DEVICE, "vmem_shared": Scope.SPARSECORE}
"""Every other space belongs to one core."""


class CoreAxis(enum.StrEnum):
    """The parts of a device id that pick a core, under names that no mesh axis has."""

    NUMBER = "<core>"
    GROUP = "<SparseCore>"


PeerAxes = tuple[tuple[str, ...], ...]
"""For each index in a device id, the axes that it counts along."""


@dataclasses.dataclass(eq=False, slots=True)
class Var:
    """A value, or a ref if it has a memory `space`. PRNG keys are their `uint32` data.

    Attributes:
      dtype: None for semaphores.
      semaphore: `dma`, `regular` or `barrier` for an array of semaphores.
      value: Set for constants.
      owner: The kind of core that holds this ref, in a kernel that has bodies for several kinds.
    """

    shape: tuple[int, ...]
    dtype: Any
    space: str | None = None
    semaphore: str | None = None
    name: str = ""
    value: Any = None
    number: int = dataclasses.field(default_factory=_numbers.__next__)
    owner: CoreKind | None = None

    @property
    def scope(self) -> Scope:
        return SCOPES.get(self.space or "", Scope.CORE)

    @property
    def is_index(self) -> bool:
        """Whether this is an integer or Boolean scalar, which the simulator keeps in Python."""
        return not self.shape and self.space is None and is_integral(self.dtype)


def is_integral(dtype: Any) -> bool:
    return dtype is not None and dtype.kind in "iub"


@functools.cache
def bits(dtype: Any) -> int:
    """The width of an element on the chip."""
    narrow = {"int4": 4, "uint4": 4, "int2": 2, "uint2": 2, "float4_e2m1fn": 4}
    return narrow.get(dtype.name, 8 * dtype.itemsize)


def constant(value: Any, dtype: Any = np.int32) -> Var:
    array = np.asarray(value, dtype)
    return Var(array.shape, array.dtype, value=array)


@dataclasses.dataclass(frozen=True)
class Window:
    """`pl.ds(start, size, stride)`."""

    start: Var
    size: Var
    stride: int = 1


@dataclasses.dataclass(frozen=True)
class View:
    """A ref as an operation sees it.

    Each step is `("index", dims)` with a Var or Window for each dimension, or one of `reshape`,
    `bitcast`, `transpose` and `pad` with its static argument.
    """

    base: Var
    steps: tuple[tuple[str, Any], ...] = ()

    def indices(self) -> list[Var]:
        found: list[Var] = []
        for kind, dims in self.steps:
            for dim in dims if kind == "index" else ():
                found += (dim.start, dim.size) if isinstance(dim, Window) else (dim,)
        return found


@dataclasses.dataclass(eq=False)
class Block:
    inputs: list[Var] = dataclasses.field(default_factory=list)
    ops: list["Op"] = dataclasses.field(default_factory=list)
    outputs: list[Var] = dataclasses.field(default_factory=list)

    def walk(self) -> Iterator["Op"]:
        """Every operation at any depth, kernels included."""
        unfinished = [iter(self.ops)]
        while unfinished:
            for op in unfinished[-1]:
                yield op
                if op.blocks:
                    unfinished += [iter(block.ops) for block in reversed(op.blocks)]
                    break
            else:
                unfinished.pop()

    def kernels(self) -> Iterator["Kernel"]:
        for op in self.ops:
            if op.name == "kernel":
                yield op.params["kernel"]
            else:
                for block in op.blocks:
                    yield from block.kernels()


@dataclasses.dataclass(eq=False, slots=True)
class Op:
    """One operation.

    Attributes:
      views: The refs that it touches, by role.
      blocks: Branches or bodies, which may use the variables around them.
      frames: The author's lines, innermost first.
      scopes: The enclosing `jax.named_scope`s.
      compute: For a pure operation, the JAX function from its inputs to a list of its outputs.
      identity: Equal for pure operations that compute the same function.
      state: Stands for hidden state that it reads or changes, such as the random generator's.
      source: The equations that it came from, outermost first. Only the frontend looks inside.
    """

    name: str
    inputs: list[Var]
    outputs: list[Var]
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    views: dict[str, View] = dataclasses.field(default_factory=dict)
    blocks: list[Block] = dataclasses.field(default_factory=list)
    frames: tuple[Frame, ...] = ()
    scopes: tuple[str, ...] = ()
    compute: Callable[..., Any] | None = None
    identity: Hashable = None
    state: Var | None = None
    source: tuple[object, ...] = ()


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A BlockSpec.

    Attributes:
      modes: For each dimension: `blocked`, `squeezed`, `element` or `bounded`.
      padding: Elements before and after the array in each dimension.
      index_map: Gives a start for each dimension, then a size for each bounded one.
      whole: The block is the whole array at every step, so nothing is pipelined.
      reloads: An output block is fetched again when the grid returns to it.
    """

    sizes: tuple[int, ...]
    modes: tuple[str, ...]
    padding: tuple[tuple[int, int], ...]
    index_map: Block
    frames: tuple[Frame, ...]
    buffer_count: int
    whole: bool
    reloads: bool = False

    @property
    def may_overlap(self) -> bool:
        """Whether two different blocks can share elements."""
        return "element" in self.modes or "bounded" in self.modes


@dataclasses.dataclass(frozen=True)
class Operand:
    """An array that a kernel takes or gives.

    Attributes:
      ref: What the kernel's body calls it.
      array: The value or ref passed in, or the result.
      tiling: None if the kernel works on the array where it is.
      alias: For an output, the position of the operand whose memory it takes over.
    """

    ref: Var
    array: Var
    is_output: bool
    tiling: Tiling | None = None
    alias: int | None = None

    @functools.cached_property
    def semaphores(self) -> Var:
        """Those of its pipeline, one for each slot."""
        count = 1 if self.tiling is None or self.tiling.whole else self.tiling.buffer_count
        return Var((count,), None, "semaphore", "dma", f"{self.ref.name} pipeline")


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """What one kind of core runs of a kernel.

    Attributes:
      block: Its inputs are the kernel's refs: the operands', then the scratch.
      cores: The shape of its mesh of cores. Empty for `pallas_call`, whose grid is split instead.
      position: The core's index along each axis of that mesh.
    """

    kind: CoreKind
    block: Block
    cores: tuple[int, ...] = ()
    position: tuple[Var, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """One `pallas_call` or `pl.kernel`.

    Attributes:
      grid: Its extents, as variables of the calling program.
      step, extent: `program_id` and `num_programs` of each grid axis, inside the kernel.
      parallel: The grid axes that may be split between cores.
      entry_barrier: The compiler puts a barrier of all devices before it.
      definition: The line of its `def`.
      compiler_params: The fields of the author's `CompilerParams`.
      debug: It asks to be printed.
    """

    name: str
    bodies: tuple[Body, ...]
    operands: tuple[Operand, ...]
    scratch: tuple[Var, ...]
    grid: tuple[Var, ...]
    step: tuple[Var, ...]
    extent: tuple[Var, ...]
    parallel: tuple[int, ...]
    entry_barrier: bool
    definition: Frame | None = None
    compiler_params: dict[str, Any] = dataclasses.field(default_factory=dict)
    debug: bool = False

    @property
    def refs(self) -> tuple[Var, ...]:
        return (*(operand.ref for operand in self.operands), *self.scratch)

    @property
    def vmem_limit_bytes(self) -> int | None:
        return self.compiler_params.get("vmem_limit_bytes")

    @functools.cached_property
    def stored_refs(self) -> set[Var]:
        """Those that a body may write."""
        writers = (
            op for op in self.walk() if op.name not in ("load", "vector_load", "dma_wait", "fence")
        )
        return {
            op.views[key].base for op in writers for key in ("target", "ref") if key in op.views
        }

    @functools.cached_property
    def has_peers(self) -> bool:
        """Whether it addresses another core."""
        return any(op.params.get("peer") for op in self.walk() if op.compute is None)

    def walk(self) -> Iterator[Op]:
        """Every operation of every body."""
        return itertools.chain.from_iterable(body.block.walk() for body in self.bodies)

    @property
    def passes_semaphores(self) -> bool:
        """Whether its DMAs may be started or awaited by another kernel."""
        return any(operand.ref.semaphore for operand in self.operands)


@dataclasses.dataclass(frozen=True)
class MeshLayout:
    """Named axes, and the topology's device at each position in row-major order."""

    axes: tuple[tuple[str, int], ...]
    devices: tuple[int, ...]

    def coordinates(self, position: int) -> dict[str, int]:
        found = []
        for axis, size in reversed(self.axes):
            position, index = divmod(position, size)
            found.append((axis, index))
        return dict(reversed(found))

    def index(self, axes: tuple[str, ...], coordinates: dict[str, int]) -> int:
        """The position of these coordinates along some of the axes, taken together."""
        sizes, index = dict(self.axes), 0
        for axis in axes:
            index = index * sizes[axis] + coordinates[axis]
        return index


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    main: Block
    mesh: MeshLayout

    def kernels(self) -> Iterator[Kernel]:
        return self.main.kernels()
