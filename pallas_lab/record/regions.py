"""Parts of a buffer."""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Box = tuple[int, ...]
"""A start and a stop for each dimension."""


class Cells:
    """Elements that form no box: runs of one length in the flattened buffer, by ascending start."""

    __slots__ = ("bounds", "length", "shape", "starts")

    def __init__(self, starts: np.ndarray, length: int, shape: tuple[int, ...]) -> None:
        self.starts, self.length, self.shape = starts, length, shape
        firsts, lasts = (np.unravel_index(at, shape) for at in (starts, starts + (length - 1)))
        box: list[int] = []
        crosses = False  # A run that crosses rows may hold any column.
        for first, last, size in zip(firsts, lasts, shape, strict=True):
            box += (0, size) if crosses else (int(first.min()), int(last.max()) + 1)
            crosses = crosses or (length > 1 and bool((first != last).any()))
        self.bounds = tuple(box)

    def __hash__(self) -> int:
        return hash((self.bounds, self.length, self.starts.size))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Cells)
            and self.length == other.length
            and np.array_equal(self.starts, other.starts)
        )


Region = Box | Cells


@functools.lru_cache(maxsize=1024)
def whole(shape: tuple[int, ...]) -> Box:
    return tuple(n for size in shape for n in (0, size))


def bounds(region: Region) -> Box:
    return region.bounds if isinstance(region, Cells) else region


def sizes(box: Box) -> list[int]:
    return [stop - start for start, stop in zip(box[::2], box[1::2], strict=True)]


def of_runs(starts: np.ndarray, length: int, shape: tuple[int, ...]) -> Region:
    """The box that these runs fill, if they fill one. Two runs are the same or apart."""
    if starts.size == 0 or length == 0:
        return (0, 0) * len(shape)
    if not shape:
        return ()
    ordered = np.sort(starts, axis=None)  # np.unique hashes, which is several times slower.
    cells = Cells(ordered[np.append(True, ordered[1:] != ordered[:-1])], length, shape)
    fills_box = math.prod(sizes(cells.bounds)) == cells.starts.size * length
    return cells.bounds if fills_box else cells


def index(box: Box) -> tuple[Any, ...]:
    """The NumPy index."""
    return (*map(slice, box[::2], box[1::2]), ...)


def within(array: np.ndarray, region: Region) -> tuple[np.ndarray, Any]:
    """A view of a contiguous array, and the quickest index of the region in that view."""
    if isinstance(region, Cells):
        flat = array.reshape(-1)
        runs = sliding_window_view(flat, region.length, writeable=flat.flags.writeable)
        return runs, region.starts
    return array, index(region)


def _runs(region: Region, shape: tuple[int, ...]) -> tuple[np.ndarray, int]:
    if isinstance(region, Cells):
        return region.starts, region.length
    rows = np.zeros(1, np.int64)
    for start, stop, size in zip(region[:-2:2], region[1:-2:2], shape, strict=False):
        rows = np.add.outer(rows * size, np.arange(start, stop)).ravel()
    return (rows * shape[-1] + region[-2], region[-1] - region[-2]) if shape else (rows, 1)


def positions(region: Region, shape: tuple[int, ...]) -> np.ndarray:
    """Where its elements lie in the flattened buffer, in ascending order."""
    starts, length = _runs(region, shape)
    return np.add.outer(starts, np.arange(length)).ravel()


def intersection(a: Region, b: Region) -> Box | None:
    """A box around the elements that both have, or None if there are none."""
    first, second = bounds(a), bounds(b)
    starts, stops = map(max, first[::2], second[::2]), map(min, first[1::2], second[1::2])
    box = tuple(n for pair in zip(starts, stops, strict=True) for n in pair)
    if min(sizes(box), default=1) <= 0:
        return None
    cells, other = (a, b) if isinstance(a, Cells) else (b, a)
    if not isinstance(cells, Cells):
        return box
    others, length = _runs(other if isinstance(other, Cells) else box, cells.shape)
    begun = np.searchsorted(others, cells.starts + cells.length)
    ended = np.searchsorted(others, cells.starts - length, "right")
    return box if (begun > ended).any() else None
