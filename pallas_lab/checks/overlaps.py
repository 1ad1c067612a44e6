"""Which of many boxes overlap, without trying every pair.

A table of boxes has a start and a stop for each axis, and time may be one of the axes.
"""

from collections.abc import Callable, Iterator

import numpy as np

_PAIRS_AT_ONCE = 1 << 20
_TRIED_ONCE_SETTLED = 16


def _apart(labels: np.ndarray, boxes: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Starts and stops along an axis, moved so that boxes with different labels never meet."""
    starts, stops = boxes[:, axis], boxes[:, axis + 1]
    offsets = labels * (stops.max() - starts.min() + 1)
    return starts + offsets, stops + offsets


def clusters(labels: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Finer labels: each group is split wherever a gap along an axis divides it."""
    for axis in range(0, boxes.shape[1], 2):
        starts, stops = _apart(labels, boxes, axis)
        order = np.argsort(starts, kind="stable")
        gaps = starts[order][1:] >= np.maximum.accumulate(stops[order])[:-1]
        labels = np.empty_like(labels)
        labels[order] = np.cumsum(np.append(False, gaps))
    return labels


def _reach(
    starts: np.ndarray, stops: np.ndarray, writes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A list of boxes, and for each box the first and the count of its partners in that list.

    A writer's are all that start within it, and a reader's are the writers that do.
    """
    order = np.argsort(starts, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    firsts, ends = ranks + 1, np.searchsorted(starts[order], stops)
    writers_before = len(order) + np.append(0, np.cumsum(writes[order]))
    firsts, ends = (np.where(writes, at, writers_before[at]) for at in (firsts, ends))
    return np.append(order, order[writes[order]]), firsts, ends - firsts


def overlapping(
    labels: np.ndarray, boxes: np.ndarray, writes: np.ndarray, settled: Callable[[], np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Batches of the pairs with one label that overlap, and of which at least one writes.

    `settled` marks the boxes whose verdict is in. Those are given only their nearest partners.
    """
    sweeps = (_reach(*_apart(labels, boxes, axis), writes) for axis in range(0, boxes.shape[1], 2))
    partners, firsts, counts = min(sweeps, key=lambda sweep: sweep[2].sum())
    tried, active = 0, np.flatnonzero(counts > 0)
    while active.size:
        width = max(min(3 * tried + 4, _PAIRS_AT_ONCE // active.size), 1)
        rows, offsets = np.nonzero(tried + np.arange(width) < counts[active, None])
        ones = active[rows]
        others = partners[firsts[ones] + tried + offsets]
        starts = np.maximum(boxes[ones, ::2], boxes[others, ::2])
        meet = (starts < np.minimum(boxes[ones, 1::2], boxes[others, 1::2])).all(1)
        yield ones[meet], others[meet]
        tried += width
        active = active[counts[active] > tried]
        if tried >= _TRIED_ONCE_SETTLED and active.size:
            active = active[~settled()[active]]
