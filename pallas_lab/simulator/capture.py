"""The values of chosen events, from running the program again."""

import contextlib
from collections.abc import Callable, Iterable

import numpy as np

from pallas_lab.record import regions
from pallas_lab.record.events import Add, Copy, Event, Load, Store
from pallas_lab.record.regions import Region
from pallas_lab.record.run_record import Moment

Stamp = tuple[int, int]
_DataOf = Callable[[int], np.ndarray | None]
_MOST_BYTES = 1 << 28


class _CapturedError(BaseException):
    """Everything that was asked for has been seen, so the run need not go on."""


def in_bounds(data: np.ndarray, region: Region) -> np.ndarray:
    return data[regions.index(regions.bounds(region))].copy()


def capture(
    run: Callable[..., object],
    wanted: Iterable[Stamp],
    take: Callable[[np.ndarray, Region], np.ndarray] = in_bounds,
    is_late: Callable[[Moment], bool] | None = None,
) -> dict[Stamp, np.ndarray]:
    """What each event loaded, stored or copied. `(core, ~position)` asks for a DMA's source.

    `run` takes changes to its `Conditions`, and `is_late` is theirs.
    """
    missing, found, size_bytes = set(wanted), dict[Stamp, np.ndarray](), 0

    def keep(stamp: Stamp, place: tuple[int, Region] | None, data_of: _DataOf) -> None:
        nonlocal size_bytes
        if stamp not in missing:
            return
        missing.remove(stamp)
        if place and (data := data_of(place[0])) is not None:
            found[stamp[0], stamp[1]] = taken = take(data, place[1])
            size_bytes += taken.nbytes
        if not missing or size_bytes > _MOST_BYTES:
            raise _CapturedError

    def on_landing(at: Moment, event: Event, data_of: _DataOf) -> None:
        assert isinstance(event, Copy)
        keep(at, (event.target, event.target_region), data_of)

    def listen(at: Moment, event: Event, data_of: _DataOf) -> None:
        if isinstance(event, Copy):
            keep((at.core, ~at.position), (event.source, event.source_region), data_of)
            if not (is_late and is_late(at)):
                on_landing(at, event, data_of)
        elif isinstance(event, (Load, Store, Add)):
            keep(at, (event.buffer, event.region), data_of)
        else:
            keep(at, None, data_of)

    if missing:
        with contextlib.suppress(_CapturedError):
            run(listener=listen, on_landing=on_landing)
    return found
