"""Whether it matters which of the subcores that race to write an element comes last."""

import collections
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

import numpy as np

from pallas_lab.checks.evidence import Evidence, Outcome, Rerun
from pallas_lab.checks.race_search import Access, Race, may_write_equal_values
from pallas_lab.program.ir import CoreKind
from pallas_lab.record import regions
from pallas_lab.record.events import Event, Use
from pallas_lab.record.regions import Box, Region
from pallas_lab.record.run_record import Moment, Record
from pallas_lab.simulator.capture import Stamp, capture
from pallas_lab.simulator.garbage import garbage

Key = TypeVar("Key", bound=Hashable)
_EQUAL = "Both write the same values in this run, so the order does not show."
_REWRITTEN = "Each reader has first written the same values itself, so the order does not show."
_UNUSED = "Where the values differ, nothing in this run uses them, as on a spare row for padding."
_NOT_COMPARED = "That is harmless if both write the same values, which were not computed."


def _flat(data: np.ndarray, region: Region) -> np.ndarray:
    array, index = regions.within(np.ascontiguousarray(data), region)
    return np.array(array[index]).reshape(-1)


def _agree(race: Race, shape: tuple[int, ...], values: Mapping[Stamp, np.ndarray]) -> bool:
    first, second = values.get(race.first.at), values.get(race.second.at)
    if first is None or second is None:
        return False
    if race.first.region != race.second.region:
        ones, others = (regions.positions(access.region, shape) for access in race[:2])
        _, own, other = np.intersect1d(ones, others, assume_unique=True, return_indices=True)
        first, second = first[own], second[other]
    return first.tobytes() == second.tobytes()


def are_repeats(evidence: Evidence, groups: Iterable[list[Access]]) -> bool:
    """Whether the writes of each group put the same bytes in the same place."""
    rerun, listed = evidence.rerun, list(groups)
    if rerun is None or any(len({(a.buffer, a.region) for a in group}) > 1 for group in listed):
        return False
    moments = {access.at for group in listed for access in group}
    values = capture(rerun, moments, _flat)
    return len(values) == len(moments) and all(
        len({values[access.at].tobytes() for access in group}) == 1 for group in listed
    )


def _are_rewritten(evidence: Evidence, buffers: set[int]) -> bool:
    """Whether subcores only copy the same bytes to each, and read it after their own copy."""
    logs, arrived, before = (
        evidence.record.cores,
        evidence.completion.arrived,
        evidence.ordering.before,
    )
    writes: dict[int, list[Access]] = collections.defaultdict(list)
    first: dict[tuple[int, int], Access] = {}
    for access in (a for listed in evidence.accesses for a in listed if a.buffer in buffers):
        if logs[access.core].place.kind is CoreKind.TENSOR:
            return False
        if access.use is Use.DMA_WRITE:
            writes[access.buffer].append(access)
            first.setdefault((access.buffer, access.core), access)
            continue
        own = first.get((access.buffer, access.core))
        if access.writes or own is None or not before(arrived.get(own.at, ()), *access.at):
            return False
    return are_repeats(evidence, writes.values())


def _are_unused(record: Record, rerun: Rerun, races: list[Race]) -> bool:
    """Whether the run ends the same if each of these writes leaves garbage where they meet."""
    spoiled: dict[Moment, set[tuple[int, Box]]] = collections.defaultdict(set)
    for race in races:
        for access in (race.first, race.second):
            spoiled[access.at].add((race.buffer, race.region))

    def outcome(kind: str) -> Outcome:
        def spoil(at: Moment, _: Event, data_of: Callable[[int], np.ndarray | None]) -> None:
            for buffer, box in spoiled.get(at, ()):
                if (data := data_of(buffer)) is not None:
                    part = data[regions.index(box)]
                    part[...] = garbage(part.shape, part.dtype, kind)

        return Outcome.of(rerun(listener=spoil, replicas=record.replicas))

    expected = Outcome.of(record)
    return record.outputs is not None and all(outcome(k) == expected for k in ("nan", "high"))


def judge(
    evidence: Evidence, groups: Mapping[Key, list[Race]]
) -> tuple[dict[Key, str], dict[Key, list[Race]]]:
    """A sentence for each group that is harmless, or may be; and the races whose values differ."""
    record, rerun = evidence.record, evidence.rerun
    suspects = {key: g for key, g in groups.items() if may_write_equal_values(record, g[0])}
    caveats = {
        key: _REWRITTEN
        for key, group in groups.items()
        if key not in suspects and _are_rewritten(evidence, {race.buffer for race in group})
    }
    if rerun is None or not suspects:
        return caveats | dict.fromkeys(suspects, _NOT_COMPARED), {}
    moments = {a.at for group in suspects.values() for r in group for a in (r.first, r.second)}
    values = capture(rerun, moments, _flat)
    differing = {}
    for key, group in suspects.items():
        races = [r for r in group if not _agree(r, record.buffers[r.buffer].var.shape, values)]
        if not races:
            caveats[key] = _EQUAL
            continue
        differing[key] = races
        if _are_unused(record, rerun, races):
            caveats[key] = _UNUSED
    return caveats, differing
