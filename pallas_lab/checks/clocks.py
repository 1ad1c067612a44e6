"""Vector clocks that cost what they hold.

A clock is a dense floor, which many clocks share, and the few entries that lie above it. So a
barrier of thousands of cores makes one array, and an exchange with a neighbour makes none.
"""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

_MOST_ABOVE = 32
_serials = itertools.count()


class Floor:
    """`covers` has the serial numbers of floors that are nowhere higher, its own included."""

    __slots__ = ("covers", "serial", "values")

    def __init__(self, values: np.ndarray, lower: Iterable["Floor"] = (), origin: int = -1) -> None:
        self.values, self.serial = values, next(_serials)
        self.covers = {self.serial, origin, *(floor.serial for floor in lower)}


class Clock:
    """For each core, the position of its last event that is known to be done, or -1."""

    __slots__ = ("above", "floor", "origin")

    def __init__(self, floor: Floor, above: dict[int, int], origin: int) -> None:
        self.floor, self.above, self.origin = floor, above, origin

    @classmethod
    def start(cls, core_count: int) -> "Clock":
        floor = Floor(np.full(core_count, -1, np.int32))
        return cls(floor, {}, floor.serial)

    def __getitem__(self, core: int) -> int:
        known = self.above.get(core)
        return self.floor.values.item(core) if known is None else known

    def dense(self) -> np.ndarray:
        values = self.floor.values.copy()
        if self.above:
            values[list(self.above)] = list(self.above.values())
        return values

    def equals(self, other: "Clock") -> bool:
        if self.floor is other.floor:
            return self.above == other.above
        return np.array_equal(self.dense(), other.dense())

    def _on(self, values: np.ndarray, lower: Iterable[Floor]) -> "Clock":
        return Clock(Floor(values, lower, self.origin), {}, self.origin)

    def raised(self, entries: Iterable[tuple[int, int]]) -> "Clock":
        """With each core at that position or later."""
        gained: dict[int, int] = {}
        for core, position in entries:
            if position > self[core] and position > gained.get(core, -1):
                gained[core] = position
        if not gained:
            return self
        clock = Clock(self.floor, self.above | gained, self.origin)
        return clock if len(clock.above) <= _MOST_ABOVE else self._on(clock.dense(), [self.floor])

    def joined(self, other: "Clock", *stamps: tuple[int, int]) -> "Clock":
        """With all that another clock knows, and these events too."""
        if other.floor.serial in self.floor.covers:
            return self.raised([*other.above.items(), *stamps])
        if self.floor.serial in other.floor.covers:
            return other.raised([*self.above.items(), *stamps])
        merged = np.maximum(self.dense(), other.dense())
        return self._on(merged, [self.floor, other.floor]).raised(stamps)


Stamped = tuple[Clock, int, int]
"""A core's clock at one of its events, the core, and the event's position."""


def latest(events: Sequence[Stamped]) -> Clock:
    """What is known once all of these events are done."""
    first = events[0][0]
    floors = {clock.floor.serial: clock.floor for clock, _, _ in events}
    entries = [entry for clock, *stamp in events for entry in (*clock.above.items(), stamp)]
    if len(floors) == 1 and len(entries) <= _MOST_ABOVE:
        return first.raised(entries)  # type: ignore[arg-type]
    values = first.floor.values.copy()
    for floor in floors.values():
        np.maximum(values, floor.values, out=values)
    np.maximum.at(values, *np.array(entries, np.int32).T)
    return first._on(values, floors.values())


class OrderStatistics:
    """What a wait learns from credits of which it can do without some.

    It is after a core's event only if the credits that know of it outweigh what it can spare.

    Attributes:
      common: What all the credits know.
    """

    def __init__(self, credits: Sequence[Stamped], amounts: Sequence[int]) -> None:
        first = credits[0][0]
        if all(clock.floor is first.floor for clock, _, _ in credits):
            self.common = Clock(first.floor, {}, first.origin)
            known = [clock.above | {core: position} for clock, core, position in credits]
            rows = np.repeat(np.arange(len(known)), list(map(len, known)))
            cores, positions = np.array([entry for each in known for entry in each.items()]).T
        else:
            table = np.array([clock.dense() for clock, _, _ in credits])
            for row, (_, core, position) in zip(table, credits, strict=True):
                row[core] = position
            self.common = first._on(lowest := table.min(0), [])
            rows, cores = np.nonzero(table > lowest)
            positions = table[rows, cores]
        order = np.lexsort((-positions, cores))
        cores, positions, weights = cores[order], positions[order], np.array(amounts)[rows[order]]
        totals = np.cumsum(weights)
        knowing = totals - (totals - weights)[np.searchsorted(cores, cores)]
        order = np.argsort(-knowing, kind="stable")
        self._negated, self._cores, self._positions = (
            -knowing[order],
            cores[order],
            positions[order],
        )
        self._given = 0

    def further(self, spare: int) -> Iterable[tuple[int, int]]:
        """The entries that a wait with this much to spare learns, and no earlier call gave."""
        if self._given == len(self._negated) or -self._negated[self._given] <= spare:
            return ()
        part = slice(self._given, int(np.searchsorted(self._negated, -spare)))
        self._given = part.stop
        return zip(self._cores[part].tolist(), self._positions[part].tolist(), strict=True)
