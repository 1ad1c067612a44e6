"""Moves through a finished run by source line, in either direction, and reads its values."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pallas_lab.errors import PallasLabError
from pallas_lab.program.ir import CoreKind, Var
from pallas_lab.record import regions
from pallas_lab.record.events import WRITES, Use
from pallas_lab.record.run_record import Moment, Record
from pallas_lab.stepping.breakpoints import Breakpoint, Condition, OnlyIndex
from pallas_lab.stepping.points import Point, variables
from pallas_lab.stepping.stepped_code import Recorder, SteppedCode
from pallas_lab.stepping.tape import Path, Tape, Window


class Position(NamedTuple):
    """A core, and how many points it has passed."""

    core: int
    time: int


class Reading(NamedTuple):
    """A variable as it is at a position."""

    name: str
    var: Var
    at: Position


class Stepper:
    """Each way of moving gives None if there is nowhere to go."""

    def __init__(
        self,
        code: SteppedCode,
        record: Record,
        run_with: Callable[[Recorder], None],
        *,
        has_late_copies: bool,
    ) -> None:
        self.code, self.record, self._run_with = code, record, run_with
        self._has_late_copies = has_late_copies
        self._window: Window | None = None

    @functools.cached_property
    def paths(self) -> list[Path]:
        self._run_with(tape := Tape(self.code, [len(log.events) for log in self.record.cores]))
        return tape.paths

    def point(self, at: Position) -> Point:
        return self.code.points[self.paths[at.core].points[at.time]]

    def event(self, at: Position) -> Moment:
        """The next that the core records."""
        return Moment(at.core, self.paths[at.core].events[at.time])

    def grid_step(self, at: Position) -> tuple[int, ...]:
        return (self.paths[at.core].steps.at(at.time) or (0, ()))[1]

    # Moving

    def _stops(self, core: int, start: int, direction: int) -> Iterator[Position]:
        """From `start` on, itself included."""
        taken, points = self.paths[core].points, self.code.points
        end = len(taken) if direction > 0 else -1
        times = range(start if direction > 0 else min(start, len(taken) - 1), end, direction)
        return (Position(core, time) for time in times if points[taken[time]].kind)

    def stop_before(self, at: Position) -> Position | None:
        """The line that is running there, or else the first to come."""
        around = self._stops(at.core, at.time, -1), self._stops(at.core, max(at.time, 0), 1)
        return next(itertools.chain(*around), None)

    def at_event(self, at: Moment) -> Position | None:
        time = bisect.bisect_right(self.paths[at.core].events, at.position) - 1
        found = self.stop_before(Position(at.core, time))
        is_between = found is not None and self.point(found).kind == "end"
        return (found and is_between and self.step(found, "into", 1)) or found

    def at_line(self, near: Position, file: str, line: int) -> Position | None:
        """Its turn in the same grid step, or else the latest, or else the next."""
        earlier, later = (
            next((at for at in self._stops(*near, way) if self._is_at(at, file, line)), None)
            for way in (-1, 1)
        )
        steps = self.paths[near.core].steps
        alike = (at for at in (earlier, later) if at and steps.at(at.time) == steps.at(near.time))
        return next(alike, earlier or later)

    def _is_at(self, at: Position, file: str, line: int) -> bool:
        point = self.point(at)
        return point.kind == "line" and point.stack[-1][1:3] == (file, line)

    def step(self, at: Position, how: str, direction: int) -> Position | None:
        """`how` is `into`, `over` or `out` of helpers."""
        depth = self.point(at).depth
        deepest = {"into": np.inf, "over": depth, "out": depth - 1}[how]
        for stop in self._stops(at.core, at.time + direction, direction):
            point = self.point(stop)
            is_same_line = how == "over" and point.kind == "resume" and point.depth == depth
            if (point.depth <= deepest and not is_same_line) or (
                how == "out" and point.kind == "end"
            ):
                return stop
        return None

    def _scalars(self, at: Position, condition: Condition) -> dict[str, object]:
        log, step = self.record.cores[at.core], self.grid_step(at)
        mesh, path = self.record.mesh, self.paths[at.core]
        known: dict[str, object] = {
            "device": log.device_name,
            "core": log.place.number if log.place.kind is CoreKind.TENSOR else log.place.group,
            "subcore": log.place.number,
            "step": OnlyIndex(step[0]) if len(step) == 1 else step,
        }
        if log.device in mesh.devices:
            known |= mesh.coordinates(mesh.devices.index(log.device)).items()
        for name, var in reversed(self.point(at).variables()):
            if not (var.space or var.shape):
                held = path.known[var].at(at.time) if var.value is None else (0, var.value[()])
                known |= {name: held[1]} if held else {}
        if unknown := sorted(condition.names - known.keys()):
            line = self.point(at).stack[-1].line
            raise condition.error(
                f"names {unknown[0]}, which is no scalar at line {line}. It can use "
                f"{', '.join(sorted(filter(str.isidentifier, known)))}"
            )
        return known

    def run(
        self, at: Position, direction: int, breakpoints: Sequence[Breakpoint], *, leaves: bool
    ) -> Position | None:
        """To a breakpoint on this core, or failing that on the cores that follow it in turn.

        Unless it `leaves`, one at this very position counts.
        """
        conditions = {(one.file, one.line): one.condition for one in breakpoints}
        marked = {
            point: conditions[place]
            for point in self.code.points
            if point.kind == "line" and (place := point.stack[-1][1:3]) in conditions
        }
        count = len(self.paths)
        others = ((at.core + direction * n) % count for n in range(1, count))
        starts = [(at.core, at.time + direction * leaves)]
        starts += [(core, 0 if direction > 0 else len(self.paths[core].points)) for core in others]
        for core, start in starts if marked else ():
            for stop in self._stops(core, start, direction):
                condition = marked.get(self.point(stop))
                if condition and condition.holds(
                    self._scalars(stop, condition) if condition.names else {}
                ):
                    return stop
        return None

    def to_write(
        self, reading: Reading, index: Sequence[int], start: Position, direction: int
    ) -> tuple[Position, Moment] | None:
        """The line, on any core, that next writes an element of a ref, and the write itself."""
        held = self.paths[reading.at.core].known[reading.var].at(reading.at.time)
        element = tuple(end for n in index for end in (n, n + 1))
        now = self._tick(self.event(start))
        writes = (
            at
            for at, event in self.record.events()
            for buffer, region, use in event.uses()
            if held and buffer == held[1] and use in WRITES and use is not Use.FREE
            if regions.intersection(region, element) is not None
        )
        ahead = (at for at in writes if (self._tick(at) >= now) == (direction > 0))
        for at in sorted(ahead, key=self._tick, reverse=direction < 0):
            if (stop := self.at_event(at)) and (stop != start or direction < 0):
                return stop, at
        return None

    def _tick(self, at: Moment) -> float:
        ticks = self.paths[at.core].ticks
        return ticks[at.position] if at.position < len(ticks) else np.inf

    # Values

    def _replay_around(self, at: Position) -> Window:
        self._window = None  # Its memory is free for the next, and an interrupt leaves none.
        window = Window(self.code, *at, has_late_copies=self._has_late_copies)
        if not (self._has_late_copies or self.code.code.mode.pauses):  # These count events.
            window.take_shortcut(self.record, self.paths[at.core])
        self._run_with(window)
        self._window = window
        return window

    def read(
        self, var: Var, at: Position, *, insists: bool = False
    ) -> tuple[int, np.ndarray] | None:
        """When it got its value, and the value. Only if it `insists` is a large ref replayed."""
        if var.value is not None:
            return 0, var.value
        if var.dtype is None:
            return None
        window = self._window
        window = window if window and window.covers(*at) else self._replay_around(at)
        held = window.value(var, at.time)
        if held and held[1] is None and insists:
            held = self._replay_around(at).value(var, at.time)
        return (held[0], np.asarray(held[1], var.dtype)) if held and held[1] is not None else None

    def made_by_line(self, at: Position) -> list[Reading]:
        """What the line that is about to run assigns or writes."""
        place, taken = self.point(at).stack[-1][1:3], self.paths[at.core].points
        depth, made = len(self.point(at).stack), {}
        for time in range(at.time + 1, min(at.time + 200, len(taken))):
            point = self.code.points[taken[time]]
            for one in point.assigned:
                for name, var in variables(one.name, one.meaning) if one[2:] == place else ():
                    made[name] = Reading(name, var, Position(at.core, time))
            if point.kind in ("line", "end") and len(point.stack) <= depth:
                break
        return [reading for reading in made.values() if reading.var.dtype]

    def checked(self, core: int, time: int) -> Position:
        """A position that a page has sent. It may lie just past a core's last point."""
        if not (0 <= core < len(self.paths) and 0 <= time <= len(self.paths[core].points)):
            raise PallasLabError("This run has no such position.")
        return Position(core, time)
