"""The pairs of overlapping accesses, one a write, that nothing orders."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pallas_lab.checks.completion import Completion
from pallas_lab.checks.ordering import Stamp
from pallas_lab.checks.overlaps import clusters, overlapping
from pallas_lab.program.ir import CoreKind, Var
from pallas_lab.record import regions
from pallas_lab.record.events import ATOMIC, BY_DMA, WRITES, Use
from pallas_lab.record.regions import Box, Region
from pallas_lab.record.run_record import Moment, Record

_NEVER = 1 << 31


class Access(NamedTuple):
    core: int
    position: int
    use: Use
    site: int
    buffer: int
    region: Region

    @property
    def at(self) -> Moment:
        return Moment(self.core, self.position)

    @property
    def writes(self) -> bool:
        return self.use in WRITES


class Race(NamedTuple):
    """`first` is the write; of two writes, the DMA. `region` is around what they share."""

    first: Access
    second: Access
    region: Box

    @property
    def buffer(self) -> int:
        return self.first.buffer


def shared_accesses(record: Record) -> list[list[Access]]:
    """For each variable that can race, the accesses to its buffers."""
    by_var: dict[Var, list[Access]] = collections.defaultdict(list)
    lists = [by_var[buffer.var] if buffer.shared else None for buffer in record.buffers]
    for core, log in enumerate(record.cores if by_var else ()):
        for position, event in enumerate(log.events):
            for buffer, region, use in event.uses():
                if (listed := lists[buffer]) is not None:
                    listed.append(Access(core, position, use, event.site, buffer, region))
    return [found for found in by_var.values() if any(access.use in WRITES for access in found)]


def may_write_equal_values(record: Record, race: Race) -> bool:
    """Working SparseCore kernels write the same bytes from several subcores."""
    return all(
        access.use is Use.DMA_WRITE and record.cores[access.core].place.kind is not CoreKind.TENSOR
        for access in (race.first, race.second)
    )


def _table(rows: Sequence[Sequence[int]]) -> np.ndarray:
    """Several times quicker than `np.array`, which looks at every row's type and length."""
    flat = np.fromiter(itertools.chain.from_iterable(rows), np.int64)
    return flat.reshape(len(rows), len(rows[0]))


class _Search:
    def __init__(self, completion: Completion) -> None:
        self._completion, self._ordering = completion, completion.ordering
        self._record = completion.ordering.record
        self._settled = np.zeros(len(self._record.buffers), bool)

    def _ends(self, access: Access) -> tuple[Stamp, ...]:
        """The events after any of which it is over."""
        start = access[:2]
        if access.use not in BY_DMA:
            return (start,)
        arrived = self._completion.arrived.get(start, ())
        return (
            arrived if access.use in WRITES else self._completion.departed.get(start, ()) + arrived
        )

    def _conflict(self, one: Access, other: Access) -> bool:
        """Whether the two may not overlap in time. Some such pairs are for other checks."""
        uses = {one.use, other.use}
        if one.buffer != other.buffer or uses.isdisjoint(WRITES) or uses <= ATOMIC:
            return False
        if one.core != other.core:
            return Use.FREE not in uses
        sites = self._record.sites[one.site], self._record.sites[other.site]
        is_revisit = all(site.name == "block_copy" for site in sites)
        is_onto_itself = one.position == other.position
        is_harmless = (is_revisit or is_onto_itself) and one.region == other.region
        return not uses.isdisjoint(BY_DMA) and not is_harmless

    def race(self, one: Access, other: Access) -> Race | None:
        before = self._ordering.before
        if (
            not self._conflict(one, other)
            or before(self._ends(one), other.core, other.position)
            or before(self._ends(other), one.core, one.position)
            or (shared := regions.intersection(one.region, other.region)) is None
        ):
            return None
        first, second = sorted((one, other), key=lambda a: (not a.writes, -a.use, a[:2]))
        race = Race(first, second, shared)
        self._settled[one.buffer] |= not may_write_equal_values(self._record, race)
        return race

    def _lifetime(self, access: Access, core: int) -> tuple[int, int]:
        """When it may be under way by one core's clock, in half events."""
        if access.core == core:
            start = 2 * access.position
        else:
            start = 2 * self._ordering.clock(access.core, access.position)[core] + 1
        stop = _NEVER
        for stamp in self._ends(access):
            end = stamp[1] if stamp[0] == core else self._ordering.first_after(stamp, core)
            if end is not None and 2 * end < stop:
                stop = 2 * end + 1
        return start, stop

    def candidates(self, accesses: list[Access]) -> Iterator[tuple[Access, Access]]:
        """The pairs that overlap in space, and in time as their busiest core sees it."""
        boxes = _table([regions.bounds(access.region) for access in accesses])
        cores, writes, buffers = _table([(a.core, a.use in WRITES, a.buffer) for a in accesses]).T
        writes = writes.astype(bool)
        labels = clusters(buffers, boxes)
        is_contested = (np.bincount(labels) > 1) & (np.bincount(labels, writes) > 0)
        kept = np.flatnonzero(is_contested[labels] & (boxes[:, ::2] < boxes[:, 1::2]).all(1))
        if not kept.size:
            return
        kept = kept[np.argsort(labels[kept], kind="stable")]
        labels, accesses = labels[kept], [accesses[n] for n in kept.tolist()]
        middles = (np.searchsorted(labels, labels) + np.searchsorted(labels, labels, "right")) // 2
        times = _table(list(map(self._lifetime, accesses, cores[kept][middles].tolist())))
        boxes, labels = np.hstack([boxes[kept], times]), clusters(labels, times)
        batches = overlapping(labels, boxes, writes[kept], lambda: self._settled[buffers[kept]])
        for ones, others in batches:
            for one, other in zip(ones.tolist(), others.tolist(), strict=True):
                yield accesses[one], accesses[other]


def _every_pair(accesses: list[Access]) -> Iterator[tuple[Access, Access]]:
    by_buffer = itertools.groupby(sorted(accesses, key=lambda a: a.buffer), lambda a: a.buffer)
    for _, own in by_buffer:
        yield from itertools.combinations(own, 2)


def find_races(
    completion: Completion, by_var: Iterable[list[Access]], *, plain: bool = False
) -> Iterator[Race]:
    """At least one race for each buffer that has any. If `plain`, all, by trying every pair."""
    search = _Search(completion)
    for accesses in by_var:
        pairs = _every_pair(accesses) if plain else search.candidates(accesses)
        yield from filter(None, itertools.starmap(search.race, pairs))
