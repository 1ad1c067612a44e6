"""What the cores of one run share."""

from collections.abc import Hashable

from pallas_lab.record.faults import StopError, stop
from pallas_lab.record.run_record import Meeting, Record
from pallas_lab.simulator.background import Background
from pallas_lab.simulator.code import ProgramCode
from pallas_lab.simulator.conditions import Conditions
from pallas_lab.simulator.late_copies import LateCopies
from pallas_lab.simulator.memory import Memory
from pallas_lab.simulator.scheduler import Gathering, Scheduler
from pallas_lab.topology import Topology


class World:
    """Attributes:
    background: None if memory may be looked at in any moment, so must be up to date.
    groups: The cores along some axes of a mesh, which each of them asks for.
    noted: What has been reported already, since a loop would report it on every turn.
    """

    def __init__(self, code: ProgramCode, topology: Topology, conditions: Conditions) -> None:
        self.code, self.mode, self.conditions = code, code.mode, conditions
        self.limits, self.quiet = conditions.limits, conditions.quiet
        self.record = Record(topology, code.program.mesh, code.sites, code.branches)
        self.scheduler = Scheduler(self.record, conditions.seed)
        self.memory = Memory(code, conditions)
        self.late = LateCopies(self.scheduler, conditions.seed) if conditions.is_late else None
        looks_inside = conditions.listener or conditions.observer or conditions.is_late
        self.background = None if looks_inside else Background()
        self.gatherings: dict[Hashable, Gathering] = {}
        self.groups: dict[Hashable, tuple[int, ...]] = {}
        self.noted: set[Hashable] = set()
        self.steps_done = self.event_count = self._steps_expected = 0

    def is_new(self, what: Hashable) -> bool:
        new = what not in self.noted
        self.noted.add(what)
        return new

    def gathering(self, key: Hashable, cores: tuple[int, ...], size_bytes: int) -> Gathering:
        if key not in self.gatherings:
            self.gatherings[key] = Gathering(len(self.record.meetings), cores)
            self.record.meetings.append(Meeting(cores, size_bytes))
        return self.gatherings[key]

    def expect_steps(self, site: int, count: int) -> None:
        self._steps_expected += count
        if count > self.limits.max_events:
            raise self._too_long(site, f"a grid of {count:,} steps would make more than")

    def count_events(self, site: int, new_events: int) -> None:
        self.event_count += new_events
        if self.event_count > self.limits.max_events:
            raise self._too_long(site, "the run was stopped after")
        if self.conditions.progress:
            self.conditions.progress(self.steps_done, self._steps_expected, self.event_count)

    def _too_long(self, site: int, what: str) -> StopError:
        hint = "Use smaller shapes, or raise max_events=; an event takes about 200 bytes."
        return stop("limit", site, f"{what} {self.limits.max_events:,} events", hint)
