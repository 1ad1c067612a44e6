"""Views whose elements lie at regular steps through a buffer, as most reshaped ones do.

NumPy can read and write these in place, however large the buffer is.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from pallas_lab.record import regions
from pallas_lab.record.regions import Region

Axis = tuple[int, int]  # A size, and a step in elements of the buffer.


class Strided(NamedTuple):
    """Attributes:
    offset: The flat position of the first element.
    word: The elements of the buffer that a bitcast has joined into one, low bits first.
    """

    offset: int
    axes: tuple[Axis, ...]
    word: Axis = (1, 1)

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def whole(shape: tuple[int, ...]) -> "Strided":
        return Strided(0, tuple((size, math.prod(shape[n + 1 :])) for n, size in enumerate(shape)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([size for size, _ in self.axes])

    def indexed(self, index: tuple[Any, ...]) -> "Strided":
        offset, axes = self.offset, []
        for dim, (size, step) in zip(index, self.axes, strict=False):
            if isinstance(dim, slice):
                taken = range(size)[dim]
                axes.append((len(taken), step * taken.step))
                dim = taken.start
            offset += int(dim) * step
        return Strided(offset, (*axes, *self.axes[len(index) :]), self.word)

    def transposed(self, order: tuple[int, ...]) -> "Strided":
        return Strided(self.offset, tuple(self.axes[n] for n in order), self.word)

    def reshaped(self, shape: tuple[int, ...]) -> "Strided | None":
        if 0 in shape:
            return Strided(0, Strided.whole(shape).axes, self.word)
        runs, axes = _merged(self.axes), []
        for size in reversed(shape):
            left, step = runs.pop() if runs else (1, 1)
            if left % size:
                return None
            axes.append((size, step))
            if left > size:
                runs.append((left // size, step * size))
        return None if runs else Strided(self.offset, tuple(axes[::-1]), self.word)

    def widened(self, count: int) -> "Strided | None":
        """With `count` elements of the buffer in each word. Neighbouring rows share one."""
        if count == self.word[0]:
            return self
        axes, rows = list(self.axes), max(len(self.axes) - 2, 0)
        if self.word[0] != 1 or not axes or axes[rows][0] % count:
            return None
        size, step = axes[rows]
        axes[rows] = size // count, step * count
        return Strided(self.offset, tuple(axes), (count, step))

    def region(self, shape: tuple[int, ...]) -> Region:
        if 0 in self.shape or not shape:
            return (0, 0) * len(shape)
        runs = _merged(sorted((*self.axes, self.word), key=lambda axis: -axis[1]))
        first, last = self.offset, self.offset + sum([(n - 1) * step for n, step in runs])
        box: list[int] = []
        axes: list[Axis] = []
        for size, step in Strided.whole(shape).axes:
            start, stop = first // step % size, last // step % size + 1
            box += start, stop
            axes.append((max(stop - start, 0), step))
        if _merged(axes) == runs:
            return tuple(box)
        return self._cells(np.array(self.offset), runs, shape)

    def region_of_rows(self, rows: np.ndarray, shape: tuple[int, ...]) -> Region:
        """Of these indices along the first axis."""
        runs = _merged(sorted((*self.axes[1:], self.word), key=lambda axis: -axis[1]))
        return self._cells(self.offset + rows.astype(np.int64) * self.axes[0][1], runs, shape)

    @staticmethod
    def _cells(positions: np.ndarray, runs: list[Axis], shape: tuple[int, ...]) -> Region:
        length = runs.pop()[0] if runs and runs[-1][1] == 1 else 1
        for size, step in runs:
            positions = np.add.outer(positions, np.arange(size) * step)
        return regions.of_runs(positions, length, shape)

    def _pieces(self, data: np.ndarray) -> np.ndarray:
        sizes, steps = zip(*self.axes, self.word, strict=True)
        width = data.itemsize
        raw = data.reshape(-1).view(f"u{width}")
        if 0 in sizes:
            return np.empty(sizes, raw.dtype)
        return np.ndarray(sizes, raw.dtype, raw, self.offset * width, [n * width for n in steps])

    def read(self, data: np.ndarray, dtype: Any, rows: Any = ...) -> np.ndarray:
        """`rows` picks indices along the first axis."""
        pieces = self._pieces(np.ascontiguousarray(data))
        words = np.array(pieces[..., 0][rows], f"u{dtype.itemsize}", order="C")
        for n in range(1, self.word[0]):  # NumPy is slow to copy along a short last axis.
            piece = np.array(pieces[..., n][rows], words.dtype)
            piece <<= 8 * n * data.itemsize
            words |= piece
        return words.view(dtype)

    def write(self, data: np.ndarray, words: np.ndarray, rows: Any = ...) -> None:
        whole = np.ascontiguousarray(data)
        pieces = self._pieces(whole)
        shape = pieces.shape if rows is ... else (len(rows), *pieces.shape[1:])
        given = np.ascontiguousarray(words).view(pieces.dtype).reshape(shape)
        for n in range(self.word[0]):
            pieces[..., n][rows] = given[..., n]
        if not data.flags.c_contiguous:
            data[...] = whole


def _merged(axes: Any) -> list[Axis]:
    """The fewest axes that pass through the same positions in the same order."""
    runs: list[Axis] = []
    for size, step in axes:
        if size != 1:
            joins = runs and runs[-1][1] == size * step
            runs.append((runs.pop()[0] * size if joins else size, step))
    return runs
