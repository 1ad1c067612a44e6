"""The events that a core records. Each is a tuple that begins with its kind and its site.

A region is a flat tuple of a start and a stop for each dimension of the buffer, or `Cells`.
"""

import dataclasses

from pallas_lab.program.ir import Frame, Op

READ = 0  # buffer, region
WRITE = 1  # buffer, region
WORK = 2  # nothing more: it carries the time of the arithmetic before it
CLEAR = 3  # buffer, region: a pipeline slot holds garbage again, or a scope has ended
STEP = 4  # grid indices
COPY = 5  # source, its region, target, its region, bytes, send and receive semaphores
WAIT = 6  # semaphore, amount, amount taken off
SIGNAL = 7  # semaphore, amount
MEET = 8  # meeting, the cores that this one waited for (None: all of them)
ENTER = 9  # call
EXIT = 10  # call
NOTE = 11  # text
DELAY = 12  # nanoseconds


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
