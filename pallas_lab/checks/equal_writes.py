"""Whether subcores that race to write an element all write the same value."""

from collections.abc import Hashable, Mapping
from typing import TypeVar

import numpy as np

from pallas_lab.checks.evidence import Evidence
from pallas_lab.checks.race_search import Race, may_write_equal_values
from pallas_lab.record import regions
from pallas_lab.record.regions import Region
from pallas_lab.simulator.capture import Stamp, capture

Key = TypeVar("Key", bound=Hashable)
_EQUAL = "Both write the same values in this run, so the order does not show."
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


def caveats(evidence: Evidence, groups: Mapping[Key, list[Race]]) -> dict[Key, str]:
    """A sentence for each group of races that is harmless for this reason, or may be."""
    record, rerun = evidence.record, evidence.rerun
    suspects = {key: g for key, g in groups.items() if may_write_equal_values(record, g[0])}
    if rerun is None or not suspects:
        return dict.fromkeys(suspects, _NOT_COMPARED)
    moments = {a.at for group in suspects.values() for r in group for a in (r.first, r.second)}
    values = capture(lambda listener: rerun(listener=listener), moments, _flat)
    return {
        key: _EQUAL
        for key, group in suspects.items()
        if all(_agree(race, record.buffers[race.buffer].var.shape, values) for race in group)
    }
