"""The values of chosen events, from running the program again."""

import contextlib
from collections.abc import Callable, Iterable

import numpy as np

from pallas_lab.record import regions
from pallas_lab.record.events import Add, Copy, Event, Load, Store
from pallas_lab.record.regions import Region
from pallas_lab.record.run_record import Moment
from pallas_lab.simulator.conditions import Listener

Stamp = tuple[int, int]
_MOST_BYTES = 1 << 28


class _CapturedError(BaseException):
    """Everything that was asked for has been seen, so the run need not go on."""


def in_bounds(data: np.ndarray, region: Region) -> np.ndarray:
    return data[regions.index(regions.bounds(region))].copy()


def capture(
    run: Callable[[Listener], object],
    wanted: Iterable[Stamp],
    take: Callable[[np.ndarray, Region], np.ndarray] = in_bounds,
) -> dict[Stamp, np.ndarray]:
    """What each event loaded, stored or copied. `(core, ~position)` asks for a DMA's source."""
    missing, found, size_bytes = set(wanted), {}, 0

    def listen(at: Moment, event: Event, data_of: Callable[[int], np.ndarray | None]) -> None:
        nonlocal size_bytes
        ends: dict[Stamp, tuple[int, Region] | None] = {at: None, (at.core, ~at.position): None}
        if missing.isdisjoint(ends):
            return
        if isinstance(event, Copy):
            sides = (event.target, event.target_region), (event.source, event.source_region)
            ends = dict(zip(ends, sides, strict=True))
        elif isinstance(event, Load | Store | Add):
            ends[at] = event.buffer, event.region
        for stamp in missing.intersection(ends):
            missing.remove(stamp)
            if (end := ends[stamp]) and (data := data_of(end[0])) is not None:
                found[tuple(stamp)] = taken = take(data, end[1])
                size_bytes += taken.nbytes
        if not missing or size_bytes > _MOST_BYTES:
            raise _CapturedError

    if missing:
        with contextlib.suppress(_CapturedError):
            run(listen)
    return found  # type: ignore[return-value]
