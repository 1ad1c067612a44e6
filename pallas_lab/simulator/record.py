"""What a run leaves for the checks and the timing replay."""

import dataclasses
from collections.abc import Hashable
from typing import Any

from pallas_lab.primitives import events
from pallas_lab.primitives.events import Site
from pallas_lab.primitives.faults import Fault
from pallas_lab.program.ir import MeshLayout, Var
from pallas_lab.simulator.memory import Buffer, Semaphore
from pallas_lab.simulator.regions import Region
from pallas_lab.topology import Topology


@dataclasses.dataclass(frozen=True, order=True)
class Moment:
    """A core's number, and a position among its events."""

    core: int
    position: int


@dataclasses.dataclass(eq=False)
class Meeting:
    """Cores that wait for each other: at a barrier that the compiler adds, or in a collective."""

    cores: tuple[int, ...]
    size_bytes: int = 0
    arrivals: dict[int, Any] = dataclasses.field(default_factory=dict)
    waiters: list[Any] = dataclasses.field(default_factory=list)
    results: Any = None


@dataclasses.dataclass(frozen=True)
class Lane:
    """One core's events. `device` is its device's id in the topology."""

    device: int
    index: int
    device_name: str
    name: str
    events: list[tuple[Any, ...]]


@dataclasses.dataclass(frozen=True)
class Blocked:
    """A core that never got past a wait.

    Attributes:
      absent: If it is in a meeting, the cores that never came.
      signaller: The core and site that would have signalled next, had every core gone on.
    """

    at: Moment
    site: int
    semaphore: Semaphore | None = None
    amount: int = 0
    absent: tuple[int, ...] = ()
    held: int = 0
    signaller: tuple[int, int] | None = None


@dataclasses.dataclass(frozen=True)
class Touch:
    """A use of unwritten memory. `how` is `read`, `copy` or `output`."""

    at: Moment
    site: int
    var: Var
    buffer: Buffer | None
    region: Region
    how: str


@dataclasses.dataclass
class Record:
    """Everything that happened, core by core.

    Attributes:
      outputs: The flat results, or None if the program did not finish.
      faults: What stopped a core, and faults that did not: revisits and NaNs.
      strays: Loads of a scalar outside its ref, which were given garbage.
      polls: Where control flow read a semaphore.
      open_calls: Kernel calls whose DMAs may outlive them.
    """

    topology: Topology
    mesh: MeshLayout
    sites: list[Site]
    lanes: list[Lane]
    outputs: list[Any] | None = None
    semaphores: list[Semaphore] = dataclasses.field(default_factory=list)
    blocked: list[Blocked] = dataclasses.field(default_factory=list)
    faults: list[tuple[Moment, Fault]] = dataclasses.field(default_factory=list)
    touches: dict[Hashable, Touch] = dataclasses.field(default_factory=dict)
    strays: dict[Hashable, tuple[Moment, Fault]] = dataclasses.field(default_factory=dict)
    polls: dict[Hashable, tuple[Moment, int]] = dataclasses.field(default_factory=dict)
    open_calls: set[Hashable] = dataclasses.field(default_factory=set)
    halted: bool = False

    def event(self, at: Moment) -> tuple[Any, ...]:
        return self.lanes[at.core].events[at.position]

    def sites_run(self) -> dict[Site, bool]:
        """Whether each site recorded an event."""
        ran = {event[1] for lane in self.lanes for event in lane.events}
        return {site: n in ran for n, site in enumerate(self.sites)}

    def grid_step(self, at: Moment) -> tuple[int, ...]:
        """The grid indices at a moment; empty outside a grid."""
        happened = self.lanes[at.core].events
        for position in range(min(at.position, len(happened) - 1), -1, -1):
            if happened[position][0] == events.STEP:
                return happened[position][2]
            if happened[position][0] == events.ENTER:
                break
        return ()
