"""Everything that happened in one run, core by core."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from pallas_lab.program.ir import CoreKind, MeshLayout, Var
from pallas_lab.record.events import Copy, Credits, Enter, Event, Step
from pallas_lab.record.faults import Fault
from pallas_lab.record.regions import Region
from pallas_lab.record.sites import Branch, Site
from pallas_lab.record.storage import BufferInfo, CallId, SemaphoreInfo
from pallas_lab.topology import Topology


class Moment(NamedTuple):
    """A core's number, and a position among its events."""

    core: int
    position: int


class Place(NamedTuple):
    """A core within its device. `group` is the SparseCore of a subcore."""

    kind: CoreKind
    number: int = 0
    group: int = 0

    def __str__(self) -> str:
        if self.kind is CoreKind.TENSOR:
            return f"core {self.number}"
        own = f"subcore {self.number}" if self.kind is CoreKind.VECTOR else "scalar subcore"
        return f"SparseCore {self.group} {own}"


@dataclasses.dataclass(frozen=True, slots=True)
class CoreLog:
    """One core's events.

    Attributes:
      device: Its device's id in the topology.
      index: Its position among the cores of that device.
      ran: For each of the record's branches, whether this core entered it.
    """

    device: int
    index: int
    place: Place
    device_name: str
    name: str
    events: list[Event]
    ran: bytearray


class Meeting(NamedTuple):
    """Cores that wait for each other: at a barrier, or in a collective with such an operand."""

    cores: tuple[int, ...]
    size_bytes: int = 0


@dataclasses.dataclass(frozen=True)
class Blocked:
    """A core that never got past a wait.

    Attributes:
      absent: If it is in a meeting, the first few cores that never came.
      signaller: The core and site that would have signalled next, had every core gone on.
    """

    at: Moment
    site: int
    semaphore: int | None = None
    amount: int = 0
    absent: tuple[int, ...] = ()
    held: int = 0
    signaller: tuple[int, int] | None = None


@dataclasses.dataclass(frozen=True)
class Touch:
    """A use of unwritten memory, or of the lanes that a masked load leaves out.

    Attributes:
      is_inferred: No source says that this is garbage on a chip, or what else it is.
    """

    at: Moment
    site: int
    var: Var
    region: Region
    how: Literal["read", "copy", "output"]
    is_inferred: bool = False


class Move(NamedTuple):
    """The n-th late DMA has come this far, when all cores had recorded `after` events."""

    copy: int
    after: int
    read_bytes: int
    written_bytes: int


@dataclasses.dataclass
class Record:
    """Attributes:
    outputs: The flat results, with None for a semaphore; None if the program did not finish.
    replicas: The copies of replicated results that JAX does not read, by shard_map call.
    faults: What stopped a core, and what it reported and survived.
    strays: Loads of a scalar outside its ref, which were given garbage.
    open_calls: Kernel calls whose DMAs may outlive them.
    halted: A fault stopped a core.
    """

    topology: Topology
    mesh: MeshLayout
    sites: list[Site]
    branches: list[Branch]
    cores: list[CoreLog] = dataclasses.field(default_factory=list)
    buffers: list[BufferInfo] = dataclasses.field(default_factory=list)
    semaphores: list[SemaphoreInfo] = dataclasses.field(default_factory=list)
    meetings: list[Meeting] = dataclasses.field(default_factory=list)
    outputs: list[np.ndarray | None] | None = None
    replicas: list[np.ndarray] = dataclasses.field(default_factory=list)
    blocked: list[Blocked] = dataclasses.field(default_factory=list)
    faults: list[tuple[Moment, Fault]] = dataclasses.field(default_factory=list)
    touches: list[Touch] = dataclasses.field(default_factory=list)
    strays: list[tuple[Moment, Fault]] = dataclasses.field(default_factory=list)
    open_calls: set[CallId] = dataclasses.field(default_factory=set)
    moves: list[Move] = dataclasses.field(default_factory=list)
    halted: bool = False

    def event(self, at: Moment) -> Event:
        return self.cores[at.core].events[at.position]

    def events(self) -> Iterator[tuple[Moment, Event]]:
        """Core after core."""
        for core, log in enumerate(self.cores):
            for position, event in enumerate(log.events):
                yield Moment(core, position), event

    def credits(self, event: Event) -> Credits:
        return event.credits(self.semaphores)

    def receiver(self, copy: Copy) -> int:
        """The core at which a DMA arrives."""
        if copy.received is None:
            return self.buffers[copy.target].core
        return self.semaphores[copy.received].core

    def is_remote(self, core: int, copy: Copy) -> bool:
        return self.cores[self.buffers[copy.target].core].device != self.cores[core].device

    @functools.cached_property
    def active_cores(self) -> list[int]:
        return [core for core, log in enumerate(self.cores) if log.events]

    @functools.cached_property
    def uses_second_cores(self) -> bool:
        return any(self.cores[core].index for core in self.active_cores)

    def sites_run(self) -> dict[Site, bool]:
        """Whether each site recorded an event."""
        ran = {event.site for log in self.cores for event in log.events}
        return {site: n in ran for n, site in enumerate(self.sites)}

    def grid_step(self, at: Moment) -> tuple[int, ...]:
        """The grid indices at a moment; empty outside a grid."""
        happened = self.cores[at.core].events
        for position in range(min(at.position, len(happened) - 1), -1, -1):
            if isinstance(event := happened[position], Step):
                return event.index
            if isinstance(event, Enter):
                break
        return ()
