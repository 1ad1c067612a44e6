"""Every value that chosen names were given in a run."""

import collections
import dataclasses
import difflib
from collections.abc import Callable, Collection, Sequence

import numpy as np

from pallas_lab.errors import PallasLabError
from pallas_lab.program.ir import Var
from pallas_lab.record.run_record import CoreLog, Record
from pallas_lab.results.named_value import NamedValue
from pallas_lab.simulator.conditions import Value
from pallas_lab.simulator.core import Core
from pallas_lab.stepping.points import Assignment, Point, variables
from pallas_lab.stepping.stepped_code import Made, Recorder
from pallas_lab.text import size_text

MOST_BYTES = 1 << 30
Wanted = dict[int, list[tuple[Assignment, Var]]]
"""For each point, what is to be noted there."""


def names_in(points: Sequence[Point]) -> set[str]:
    assigned = (one for point in points for one in point.assigned)
    names = {name for one in assigned for name, _ in variables(one.name, one.meaning)}
    return names | {name for p in points for name, var in p.variables() if var.space and var.dtype}


def _is_called(name: str, names: Collection[str]) -> bool:
    """`carry` stands for `carry[0]` too."""
    return name in names or name.partition("[")[0] in names


def assignments(points: Sequence[Point], names: Collection[str]) -> Wanted:
    refs = {
        var: name
        for point in points
        for name, var in point.variables()
        if var.space and var.dtype and _is_called(name, names)
    }
    wanted: Wanted = collections.defaultdict(list)
    for n, point in enumerate(points):
        for one in dict.fromkeys(point.assigned):
            for name, var in variables(one.name, one.meaning):
                if var.dtype and (var in refs or _is_called(name, names)):
                    wanted[n].append((one._replace(name=refs.get(var, name)), var))
    unwritten = refs.keys() - {var for listed in wanted.values() for _, var in listed}
    for n, point in enumerate(points):  # Those that nothing writes, as soon as they can be seen.
        for _, var in point.variables() if unwritten and point.stack else ():
            if var in unwritten:
                unwritten.remove(var)
                _, file, line, _ = point.stack[-1]
                wanted[n].insert(0, (Assignment(refs[var], var, file, line), var))
    return wanted


def at_line(points: Sequence[Point], name: str, line: int) -> Wanted:
    """Where that line gives the name a value; failing that, wherever the line runs."""
    wanted = {
        n: kept
        for n, listed in assignments(points, [name]).items()
        if (kept := [pair for pair in listed if pair[0].line == line])
    }
    if wanted:
        return wanted
    for n, point in enumerate(points):
        if point.kind == "line" and point.stack[-1].line == line:
            var = next((var for known, var in point.variables() if known == name), None)
            if var is not None and var.dtype:
                wanted[n] = [(Assignment(name, var, point.stack[-1].file, line), var)]
    return wanted


def unknown_name(name: str, known: Collection[str]) -> PallasLabError:
    close = difflib.get_close_matches(name, known, 1)
    listed = ", ".join(sorted(known)[:40]) + ", ..." * (len(known) > 40)
    return PallasLabError(
        f"No kernel of this run has a value called {name!r}."
        f"{f' Did you mean {close[0]!r}?' if close else ''} JAX keeps neither Python's own values "
        f"nor those that nothing uses. The names are: {listed or 'none'}."
    )


@dataclasses.dataclass
class _Sighting:
    core: int
    point: int
    step: tuple[int, ...]
    assignment: Assignment
    var: Var
    value: Value


@dataclasses.dataclass
class _Progress:
    reached: int = 0
    step: tuple[int, ...] = ()
    latest: dict[Var, Value] = dataclasses.field(default_factory=dict)
    unsettled: list[_Sighting] = dataclasses.field(default_factory=list)


class Collector(Recorder):
    def __init__(
        self, record: Record, wanted: Wanted, accepts: Callable[[int, tuple[int, ...]], bool]
    ) -> None:
        self._logs: list[CoreLog] = record.cores
        self._wanted, self._accepts = wanted, accepts
        self._variables = {var for listed in wanted.values() for _, var in listed}
        self._cores = collections.defaultdict[int, _Progress](_Progress)
        self._sightings: list[_Sighting] = []
        self._size_bytes = 0

    def begin(self, core: Core, step: tuple[int, ...]) -> None:
        self._cores[core.number].step = step

    def keep(self, core: Core, made: Made, values: Sequence[Value]) -> None:
        progress = self._cores[core.number]
        for (var, ago), value in zip(made, values, strict=True):
            if var in self._variables:
                progress.latest[var] = value
                for one in progress.unsettled:
                    if one.var is var and one.point >= progress.reached - ago:
                        one.value = value

    def reach(self, core: Core, point: int, pending: Collection[Var]) -> None:
        progress = self._cores[core.number]
        if not pending:
            progress.unsettled.clear()
        # After a deadlock the simulator lets the cores go on, to see who would have signalled.
        is_real = len(core.events) <= len(self._logs[core.number].events)
        if point in self._wanted and is_real and self._accepts(core.number, progress.step):
            for assignment, var in self._wanted[point]:
                value = None if var in pending else progress.latest.get(var, var.value)
                if var.space and value is not None:
                    value = None if value.data is None else value.data.copy()
                where = core.number, progress.reached, progress.step
                self._sightings.append(_Sighting(*where, assignment, var, value))
                progress.unsettled += self._sightings[-1:] * (var in pending)
                self._count(var)
        progress.reached += 1

    def _count(self, var: Var) -> None:
        self._size_bytes += int(np.prod(var.shape)) * var.dtype.itemsize + 200
        if self._size_bytes > MOST_BYTES:
            raise PallasLabError(
                f"These values take more than {size_text(MOST_BYTES)}. Ask for one step, device "
                "or line, or use smaller shapes."
            )

    def values(self) -> list[tuple[int, NamedValue]]:
        """Each with its core, in the order in which they ran."""
        found = []
        for one in self._sightings:
            if one.value is not None:
                name, _, file, line = one.assignment
                log = self._logs[one.core]
                array = np.array(one.value, one.var.dtype, copy=not one.var.space or None)
                place = file, line, log.device_name, str(log.place), one.step
                found.append((one.core, NamedValue(array, name, *place)))
        return found
