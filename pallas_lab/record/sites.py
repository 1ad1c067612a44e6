"""The places in a program at which things are recorded."""

import dataclasses

from pallas_lab.program.ir import CoreKind, Frame, Op


@dataclasses.dataclass(eq=False, slots=True)
class Site:
    """A place in the program at which events are recorded.

    Attributes:
      name: The operation.
      role: `fetch` or `write-back` in a pipeline; the kind of a collective.
      kernel: The kernel call that it is in, or None in the program around them.
      refs: The names of the refs that it touches.
      ops: The operations whose time passes just before each of its events.
      segment: Equal for sites in one run of straight-line code.
      unroll: How many copies of this code the compiler makes.
      share: The part of `ops` that each device does.
      core_kind: The kind of core that runs it.
    """

    name: str
    frames: tuple[Frame, ...]
    scopes: tuple[str, ...] = ()
    role: str = ""
    kernel: Op | None = None
    refs: tuple[str, ...] = ()
    ops: tuple[Op, ...] = ()
    segment: int = -1
    unroll: int = 1
    share: float = 1.0
    core_kind: CoreKind = CoreKind.TENSOR


@dataclasses.dataclass(frozen=True)
class Branch:
    """A block that may or may not run: one side of a condition, or the body of a loop or kernel."""

    op: Op
    index: int
