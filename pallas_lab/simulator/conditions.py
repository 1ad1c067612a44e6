"""How a program is run: what is fixed in its code, and what may differ from run to run."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from pallas_lab.program.ir import Op, Var
from pallas_lab.record.events import Event
from pallas_lab.record.run_record import Moment

Value = Any
"""What generated code holds: a NumPy value, a Python integer, a buffer, or None if not computed."""

# Takes the moment, an operation, its operands and its results. It may give other results.
Observer = Callable[[Moment, Op, Sequence[Value], Sequence[Value]], Sequence[Value] | None]
# Takes an event as it is recorded, and a way to get a buffer's present data by its id.
Listener = Callable[[Moment, Event, Callable[[int], np.ndarray | None]], None]


@dataclasses.dataclass(frozen=True)
class Mode:
    """What the generated code does.

    Attributes:
      arithmetic: Compute every value, not only those that steer the program.
      accesses: Record loads and stores.
      observed: Compute one operation at a time, and show each to the run's observer.
      pauses: A core can be held before any load, store or DMA.
      watched: Memory is looked at between events, so each store takes effect at once.
      plain: Take no fast path. This is the reference for them.
    """

    arithmetic: bool = True
    accesses: bool = True
    matmul_precision: str = "exact"
    observed: bool = False
    pauses: bool = False
    watched: bool = False
    plain: bool = False


@dataclasses.dataclass(frozen=True)
class Limits:
    """Attributes:
    max_steps: Iterations of one `while` loop, or of a loop with run-time bounds.
    max_events: Events of all cores together.
    """

    max_steps: int = 200_000
    max_events: int = 5_000_000


@dataclasses.dataclass(frozen=True)
class Conditions:
    """What can differ between two runs of one program on the same arguments.

    Attributes:
      garbage: What unwritten memory holds; `garbage_in` overrides it by a variable's number.
      garbage_at: These sites alone see that other garbage in this variable.
      replicas: Those of an earlier run. Where a replica now differs, it is the one that is read.
      stray: The garbage that a scalar load outside its ref gives; None makes it a fault.
      quiet: Print nothing, and skip callbacks that return nothing.
      seed: Run the cores in a random order.
      is_late: Picks the DMAs that move only once no core can go on without them.
      on_landing: Hears of each of those once all its data has arrived.
      hold: That core stops before that event for as long as anything else can run.
      progress: Called now and then with the grid steps done and expected, and the events so far.
    """

    limits: Limits = dataclasses.field(default_factory=Limits)
    garbage: str = "nan"
    garbage_in: Mapping[int, str] = dataclasses.field(default_factory=dict)
    garbage_at: tuple[Collection[int], Var, str] | None = None
    replicas: Sequence[np.ndarray] = ()
    stray: str | None = "zero"
    quiet: bool = False
    seed: int | None = None
    is_late: Callable[[Moment], bool] | None = None
    on_landing: Listener | None = None
    hold: Moment | None = None
    progress: Callable[[int, int, int], None] | None = None
    observer: Observer | None = None
    listener: Listener | None = None
