"""Runs each coroutine until it blocks. A deadlock is the state in which none can run.

A coroutine yields one of the reasons below to block, or None to let the others run.
"""

import collections
import dataclasses
import itertools
import random
from collections.abc import Callable

import msgspec

from pallas_lab.record.events import Delay
from pallas_lab.record.faults import Fault
from pallas_lab.record.run_record import Blocked, Moment, Record
from pallas_lab.simulator.buffers import Semaphore
from pallas_lab.simulator.code import Coroutine, as_fault
from pallas_lab.simulator.conditions import Value

_ABSENT_NAMED = 16


@dataclasses.dataclass(eq=False, slots=True)
class Task:
    core: int
    coroutine: Coroutine
    gate: "Gate | None" = None
    result: Value = None


@dataclasses.dataclass(eq=False)
class Gate:
    """Opens when this many tasks have finished."""

    remaining: int
    waiters: list[Task] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class Gathering:
    """A meeting that is under way: what each core has brought, and what they take away."""

    id: int
    cores: tuple[int, ...]
    arrivals: dict[int, Value] = dataclasses.field(default_factory=dict)
    waiters: list[Task] = dataclasses.field(default_factory=list)
    results: Value = None


class ForCount(msgspec.Struct, gc=False):
    site: int
    semaphore: Semaphore
    amount: int


class ForMeeting(msgspec.Struct, gc=False):
    site: int
    gathering: Gathering


class ForEntry(msgspec.Struct, gc=False):
    """Until that core enters a kernel, or nothing else can run."""

    core: int


class ForIdleness:
    """Until nothing else can run."""


class Scheduler:
    """Attributes:
    on_idle: Called when no task is ready. It says whether it did anything.
    """

    def __init__(self, record: Record, seed: int | None = None) -> None:
        """With a seed, the next task is drawn at random instead of taken in turn."""
        self.record = record
        self._ready: collections.deque[Task] = collections.deque()
        self._awaiting_entry: dict[int, list[Task]] = {}
        self._held: list[Task] = []
        self.waiting: dict[Task, ForCount | ForMeeting] = {}
        self.on_idle: Callable[[], bool] = bool
        self._random = None if seed is None else random.Random(seed)

    def spawn(self, core: int, coroutine: Coroutine, gate: Gate | None = None) -> Task:
        self._ready.append(Task(core, coroutine, gate))
        return self._ready[-1]

    def wake(self, semaphore: Semaphore) -> None:
        """For a semaphore that has a waiter, and has been credited."""
        task = semaphore.waiter
        assert isinstance(task, Task)
        reason = self.waiting[task]
        if isinstance(reason, ForCount) and semaphore.value >= reason.amount:
            semaphore.waiter = None
            self.release([task])

    def release(self, tasks: list[Task]) -> None:
        for task in tasks:
            self.waiting.pop(task, None)
        self._ready += tasks
        tasks.clear()

    def announce_entry(self, core: int) -> None:
        self.release(self._awaiting_entry.pop(core, []))

    def _find_work(self) -> bool:
        while not self._ready:
            if self._awaiting_entry:
                self.announce_entry(next(iter(self._awaiting_entry)))
            elif self._held:
                for task in self._held:  # So the timeline can show it.
                    self.record.cores[task.core].events.append(Delay(0, 0))
                self.release(self._held)
            elif not self.on_idle():
                return False
        return True

    def run(self) -> None:
        ready = self._ready
        while ready or self._find_work():
            if self._random:
                ready.rotate(self._random.randrange(len(ready)))
            task = ready.popleft()
            try:
                self._park(task, next(task.coroutine))
            except StopIteration as finished:
                self._finish(task, finished.value)
            except Exception as error:
                if self._halt(task, as_fault(error)):
                    return

    def _now(self, task: Task) -> Moment:
        return Moment(task.core, len(self.record.cores[task.core].events))

    def _halt(self, task: Task, fault: Fault) -> bool:
        """Whether the whole run ends."""
        self.record.faults.append((self._now(task), fault))
        self.record.halted = True
        if fault.kind == "limit":
            self.waiting.clear()
        return fault.kind == "limit"

    def blocked(self) -> list[Blocked]:
        found = []
        absent: dict[Gathering, tuple[int, ...]] = {}
        for task, reason in self.waiting.items():
            at, site = self._now(task), reason.site
            if isinstance(reason, ForCount):
                semaphore = reason.semaphore
                found.append(Blocked(at, site, semaphore.id, reason.amount, held=semaphore.value))
                continue
            if (gathering := reason.gathering) not in absent:
                missing = (core for core in gathering.cores if core not in gathering.arrivals)
                absent[gathering] = tuple(itertools.islice(missing, _ABSENT_NAMED))
            found.append(Blocked(at, site, absent=absent[gathering]))
        return sorted(found, key=lambda blocked: blocked.at)

    def force(self) -> None:
        """Gives every core that waits on a semaphore the count that it lacks."""
        for reason in list(self.waiting.values()):
            if isinstance(reason, ForCount):
                reason.semaphore.value = reason.amount
                self.wake(reason.semaphore)

    def _park(self, task: Task, reason: object) -> None:
        if isinstance(reason, ForCount):
            self.waiting[task], reason.semaphore.waiter = reason, task
        elif isinstance(reason, ForMeeting):
            self.waiting[task] = reason
            reason.gathering.waiters.append(task)
        elif isinstance(reason, ForEntry):
            self._awaiting_entry.setdefault(reason.core, []).append(task)
        elif isinstance(reason, Gate):
            reason.waiters.append(task)
        elif isinstance(reason, ForIdleness):
            self._held.append(task)
        else:
            self._ready.append(task)

    def _finish(self, task: Task, result: Value) -> None:
        task.result = result
        if task.gate is not None:
            task.gate.remaining -= 1
            if not task.gate.remaining:
                self.release(task.gate.waiters)
