"""Where a function's outputs differ from a reference's."""

import dataclasses
import functools
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from pallas_lab.errors import PallasLabError
from pallas_lab.results.display import Viewed
from pallas_lab.results.run import Run
from pallas_lab.text import plural, slice_text, table_text

_TILE = (8, 128)
_MOST_CELLS = 1 << 14
_SHOWN = 6


@dataclasses.dataclass(frozen=True)
class Layout:
    """An output's block and shard shapes, and the mesh axes along which each dimension is split."""

    block: tuple[int, ...] | None = None
    shard: tuple[int, ...] | None = None
    spec: tuple[tuple[str, ...], ...] = ()
    axes: tuple[tuple[str, int], ...] = ()

    def device(self, starts: tuple[int, ...]) -> str:
        found, sizes = {}, dict(self.axes)
        for start, size, names in zip(starts, self.shard or (), self.spec, strict=False):
            index = start // max(size, 1)
            for name in reversed(names):
                index, found[name] = divmod(index, sizes[name])
        return ",".join(f"{name}={found[name]}" for name in sizes if name in found)

    def shards(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """How many shards there are along each axis."""
        pairs = zip(shape, self.shard or shape, strict=True)
        return tuple(size // part if part else 1 for size, part in pairs)

    def edges(self, shape: tuple[int, ...]) -> list[np.ndarray]:
        """Where each block starts along each axis. Blocks are joined if there are too many."""
        shard = self.shard or shape
        if not shape:
            return []
        block = [max(size, 1) for size in self.block or (*[1] * len(shape), *_TILE)[-len(shape) :]]
        while True:
            edges = [
                np.add.outer(np.arange(0, size, max(part, 1)), np.arange(0, part, step)).ravel()
                for size, part, step in zip(shape, shard, block, strict=True)
            ]
            inner = [-(-part // step) for part, step in zip(shard, block, strict=True)]
            if math.prod(map(len, edges)) <= _MOST_CELLS or max(inner) <= 1:
                return edges
            block[inner.index(max(inner))] *= 2


@dataclasses.dataclass(frozen=True, eq=False)
class Difference:
    """One output at one matmul precision.

    Attributes:
      wrong: How many elements are outside the tolerance.
      worst_error: The largest absolute error; infinite if only one side has a NaN.
      edges: Where each block starts, along each axis.
      wrong_by_block, error_by_block: `wrong` and `worst_error` for each block.
    """

    name: str
    precision: str
    shape: tuple[int, ...]
    dtype: str
    rtol: float
    atol: float
    wrong: int
    worst_error: float
    layout: Layout
    edges: list[np.ndarray]
    wrong_by_block: np.ndarray
    error_by_block: np.ndarray

    def block(self, position: tuple[int, ...]) -> tuple[str, str]:
        """A block's slice, and the device that holds it."""
        spans = [
            (*edges, size)[n : n + 2]
            for edges, size, n in zip(self.edges, self.shape, position, strict=True)
        ]
        text = slice_text([int(end) for span in spans for end in span], self.shape)
        return self.name + text, self.layout.device(tuple(int(span[0]) for span in spans))

    def owners(self) -> tuple[list[str], np.ndarray]:
        """The device of each shard, and for each block the position of its shard among them."""
        shard, counts = self.layout.shard or self.shape, self.layout.shards(self.shape)
        names = [self.layout.device(tuple(np.multiply(at, shard))) for at in np.ndindex(counts)]
        places = (edges // max(size, 1) for edges, size in zip(self.edges, shard, strict=True))
        return names, np.arange(len(names)).reshape(counts)[np.ix_(*places)]

    @property
    def wrong_blocks(self) -> list[tuple[str, str]]:
        """The slice and device of each block that has a wrong element."""
        return [self.block(tuple(position)) for position in np.argwhere(self.wrong_by_block)]


def _default_rtol(dtype: np.dtype, floor: float) -> float:
    if "float" not in dtype.name and dtype.kind != "c":
        return 0
    # Four steps of an 8-bit float would be as large as the value itself.
    steps = 4 if dtype.itemsize > 1 else 1
    return max(steps * float(ml_dtypes.finfo(dtype).eps), 2e-5, floor)


class Mismatch(NamedTuple):
    """For each element, whether it is outside the tolerance, and its absolute error."""

    wrong: np.ndarray
    error: np.ndarray
    rtol: float
    atol: float


def mismatch(
    got: np.ndarray, want: np.ndarray, rtol: float | None, atol: float | None, floor: float = 0
) -> Mismatch:
    """`floor` is the least default `rtol` of a float."""
    rtol = _default_rtol(got.dtype, floor) if rtol is None else rtol
    wide = np.complex128 if "c" in (got.dtype.kind, want.dtype.kind) else np.float64
    a, b = got.astype(wide), want.astype(wide)
    finite = np.isfinite(b)
    if atol is None:
        atol = rtol * math.sqrt(np.square(np.abs(b[finite])).sum() / max(finite.sum(), 1))
    with np.errstate(invalid="ignore"):
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        error = np.where(same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))
    return Mismatch(error > atol + rtol * np.abs(np.where(finite, b, 0)), error, rtol, atol)


def compare_arrays(
    name: str,
    precision: str,
    got: np.ndarray,
    want: np.ndarray,
    layout: Layout,
    rtol: float | None,
    atol: float | None,
    floor: float,
) -> Difference:
    wrong, error, rtol, atol = mismatch(got, want, rtol, atol, floor)
    edges = layout.edges(got.shape)

    def by_block(operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        if not values.size:
            return np.zeros(tuple(map(len, edges)), values.dtype)
        return functools.reduce(
            lambda v, axis: operation.reduceat(v, edges[axis], axis), range(got.ndim), values
        )

    blocks = by_block(np.add, wrong.astype(np.int64)), by_block(np.maximum, error)
    return Difference(
        name,
        precision,
        got.shape,
        got.dtype.name,
        rtol,
        atol,
        int(wrong.sum()),
        float(error.max(initial=0)),
        layout,
        edges,
        *blocks,
    )


class Verification(Viewed):
    """At the end of a cell it displays as a map of the differences.

    Attributes:
      run: The run at exact precision, with its findings.
      differences: One for each output at each precision. Empty if the run did not finish.
    """

    def __init__(self, run: Run, differences: list[Difference]) -> None:
        self.run, self.differences = run, differences

    @property
    def ok(self) -> bool:
        """Whether the run has no error finding, and every output matches at both precisions."""
        return self.run.ok and not any(difference.wrong for difference in self.differences)

    def raise_on_error(self) -> "Verification":
        self.run.raise_on_error()
        if not self.ok:
            raise PallasLabError(repr(self))
        return self

    def headline(self) -> str:
        failed = {difference.precision for difference in self.differences if difference.wrong}
        if not self.run._finished:
            verdict = "did not finish, so nothing was compared"
        elif failed == {"tpu"}:
            verdict = "matches the reference at exact matmul precision, but not at the TPU's"
        else:
            verdict = "differs from the reference" if failed else "matches the reference"
        return f"{self.run.name} {verdict}{'' if self.run.ok else '; its run has errors'}"

    def __repr__(self) -> str:
        rows = [("", "precision", "wrong", "worst error", "rtol", "atol")]
        places = {}
        for one in self.differences:
            count = f"{one.wrong:,} of {math.prod(one.shape):,}"
            rows.append(
                (
                    one.name,
                    one.precision,
                    count,
                    f"{one.worst_error:.3g}",
                    f"{one.rtol:.3g}",
                    f"{one.atol:.3g}",
                )
            )
            if (blocks := one.wrong_blocks) and one.name not in places:
                named = [
                    f"{part} on {device}" if device else part for part, device in blocks[:_SHOWN]
                ]
                more = ", ..." if len(blocks) > _SHOWN else ""
                places[one.name] = (
                    f"Wrong in {plural(len(blocks), 'block')}: {', '.join(named)}{more}"
                )
        table = [table_text(rows)] if self.differences else []
        return "\n\n".join(
            [self.headline(), *table, *places.values(), *map(str, self.run.findings)]
        )
