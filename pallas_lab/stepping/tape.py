"""The path that each core took through its kernels, and the values along a part of it."""

import array
import bisect
import collections
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Generic, TypeVar

import numpy as np

from pallas_lab.errors import PallasLabError
from pallas_lab.program.ir import Var
from pallas_lab.record.events import WRITES, Clear, Event, Exit
from pallas_lab.record.run_record import Moment, Record
from pallas_lab.simulator.conditions import Value
from pallas_lab.simulator.core import Core
from pallas_lab.stepping.shortcuts import shortcut_to
from pallas_lab.stepping.stepped_code import Made, Recorder, SeenEnough, SteppedCode

T = TypeVar("T")
MOST_POINTS = 20_000_000
_WINDOW_POINTS = 600  # On each side of the one that is asked for.
_WINDOW_BYTES = 192 << 20
_LARGE_REF_BYTES = 8 << 20


class History(Generic[T]):
    """What something held, by how many points the core had passed when it got that."""

    def __init__(self) -> None:
        self.times, self.values = array.array("q"), list[T]()

    def add(self, time: int, value: T) -> None:
        self.times.append(time)
        self.values.append(value)

    def at(self, time: int) -> tuple[int, T] | None:
        n = bisect.bisect_right(self.times, time) - 1
        return None if n < 0 else (self.times[n], self.values[n])


@dataclasses.dataclass
class Path:
    """One core's. A time on it is a position in `points`.

    Attributes:
      events: How many events the core had recorded at each point.
      ticks: For each event, how many all the cores had recorded before it.
      known: Each named scalar, and the id of each ref's buffer.
    """

    points: array.array = dataclasses.field(default_factory=lambda: array.array("i"))
    events: array.array = dataclasses.field(default_factory=lambda: array.array("i"))
    ticks: array.array = dataclasses.field(default_factory=lambda: array.array("i"))
    steps: History[tuple[int, ...]] = dataclasses.field(default_factory=History)
    known: dict[Var, History[Value]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(History)
    )


class Tape(Recorder):
    def __init__(self, code: SteppedCode, event_counts: Sequence[int]) -> None:
        self.paths = [Path() for _ in event_counts]
        self._event_counts, self._ticks, self._points = event_counts, 0, 0
        self._followed = {var for var in code.names if var.space or not var.shape}

    def __call__(self, at: Moment, event: Event, data_of: object) -> None:
        ticks = self.paths[at.core].ticks
        ticks.extend([self._ticks] * (at.position + 1 - len(ticks)))  # A witness's delay is silent.
        self._ticks += 1

    def begin(self, core: Core, step: tuple[int, ...]) -> None:
        path = self.paths[core.number]
        path.steps.add(len(path.points), step)

    def reach(self, core: Core, point: int, pending: Collection[Var]) -> None:
        if len(core.events) > self._event_counts[core.number]:  # It went on after a deadlock.
            return
        path = self.paths[core.number]
        path.points.append(point)
        path.events.append(len(core.events))
        self._points += 1
        if self._points > MOST_POINTS:
            raise PallasLabError(
                f"This run passes more than {MOST_POINTS:,} lines, which is too many to step "
                "through. Use smaller shapes."
            )

    def keep(self, core: Core, made: Made, values: Sequence[Value]) -> None:
        path = self.paths[core.number]
        for (var, ago), value in zip(made, values, strict=True):
            if var in self._followed and len(core.events) <= self._event_counts[core.number]:
                path.known[var].add(len(path.points) - ago, value.id if var.space else value)


class Window(Recorder):
    """Every value and ref of one core, for as many points around one as a budget allows.

    Attributes:
      first, last: The times that it covers.
    """

    def __init__(self, code: SteppedCode, core: int, time: int, *, has_late_copies: bool) -> None:
        self.core, self.first, self.last = (
            core,
            max(time - _WINDOW_POINTS, 0),
            time + _WINDOW_POINTS,
        )
        self._code, self._asked, self._has_late_copies = code, time, has_late_copies
        self._now = self._size_bytes = 0
        self._latest: dict[Var, tuple[int, Value]] = {}
        self._values = collections.defaultdict[Var, History[Value]](History)
        self._contents = collections.defaultdict[Var, History[np.ndarray | None]](History)
        self._copies: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._is_open = False
        self._skipped_from: int | None = None  # An event's position.
        self._skips_left = self._resumes_at = 0
        self._has_skipped = False

    def take_shortcut(self, record: Record, path: Path) -> None:
        """Leaves out the earlier grid steps of this kernel call that no longer matter."""
        if self.first >= len(path.events):
            return
        if (found := shortcut_to(record, self.core, path.events[self.first])) is not None:
            ends_at = bisect.bisect_right(path.events, found.end)
            if self._asked < ends_at:
                self._skipped_from, self._skips_left = found.steps[0], len(found.steps)
                self._resumes_at = bisect.bisect_right(path.events, found.resume)
                self.last = min(self.last, ends_at - 1)

    def skips(self, core: Core) -> bool:
        if core.number != self.core or self._skipped_from is None or not self._skips_left:
            return False
        if len(core.events) <= self._skipped_from:
            return False
        self._skips_left -= 1
        self._now, self._has_skipped = self._resumes_at, True
        return True

    def __call__(
        self, at: Moment, event: Event, data_of: Callable[[int], np.ndarray | None]
    ) -> None:
        if self._has_skipped and at.core == self.core and isinstance(event, Exit):
            raise SeenEnough
        if self._copies:
            written = [buffer for buffer, _, use in event.uses() if use in WRITES]
            for buffer in [event.buffer] if isinstance(event, Clear) else written:
                self._copies.pop(buffer, None)

    def keep(self, core: Core, made: Made, values: Sequence[Value]) -> None:
        for (var, ago), value in zip(made, values, strict=True) if core.number == self.core else ():
            self._latest[var] = self._now - ago, value
            if self._is_open:
                self._values[var].add(self._now - ago, value)
                self._size_bytes += getattr(value, "nbytes", 0)

    def _open(self) -> None:
        self.first, self._is_open, self._size_bytes = self._now, True, 0
        self._values.clear()
        self._contents.clear()
        for var, (time, value) in self._latest.items():
            self._values[var].add(time, value)

    def _copy_of(self, buffer: Value) -> np.ndarray | None:
        data = buffer.data
        if data is None or not data.flags.writeable:
            return data
        source, copy = self._copies.get(buffer.id, (None, None))
        if source is not data or self._has_late_copies:
            if data.nbytes > _LARGE_REF_BYTES and self._now != self._asked:
                return None
            self._copies[buffer.id] = data, (copy := data.copy())
            self._size_bytes += data.nbytes
        return copy

    def reach(self, core: Core, point: int, pending: Collection[Var]) -> None:
        if core.number != self.core:
            return
        now = self._now
        if now <= self._asked:
            if now == self.first or self._size_bytes > _WINDOW_BYTES // 2:
                self._open()
        elif self._size_bytes > _WINDOW_BYTES:
            self.last = min(self.last, now - 1)
        if now > self.last and not pending:
            raise SeenEnough
        for ref in self._code.refs_at[point] if self._is_open and now <= self.last else ():
            if ref in self._latest:
                self._contents[ref].add(now, self._copy_of(self._latest[ref][1]))
        self._now += 1

    def covers(self, core: int, time: int) -> bool:
        return core == self.core and self.first <= time <= self.last

    def value(self, var: Var, time: int) -> tuple[int, Value] | None:
        """When a variable got its value, and the value. A large ref's may be None."""
        return (self._contents if var.space else self._values)[var].at(time)
