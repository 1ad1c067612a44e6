"""Hypothesis strategies for the arguments that steer kernels, to use with `lab.explore`.

Each gives int32 arrays. They favour the sizes at which kernels go wrong: empty, full, and on or one
past the edge of a block. They shrink towards zeros.
"""

import numbers

import numpy as np
from hypothesis import strategies as st

from pallas_lab.errors import PallasLabError

__all__ = ["group_sizes", "lengths", "offsets", "page_table"]

_MOST_ENTRIES = 4096
_MOST_VALUE = 2**31 - 1


def _check(name: str, value: object, least: int, most: int) -> None:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise PallasLabError(
            f"{name} must be an integer from {least:,} to {most:,}, not {value!r}."
        )


def _int32(values: object) -> np.ndarray:
    return np.array(values, np.int32)


def _length(least: int, most: int, block: int | None) -> st.SearchStrategy[int]:
    edges = [st.sampled_from([least, min(least + 1, most), most])]
    if block is not None:
        _check("block", block, 1, _MOST_VALUE)
        blocks, beyond = st.integers(0, most // block), st.sampled_from([0, 1, -1])
        edges.append(st.builds(lambda n, by: min(max(n * block + by, least), most), blocks, beyond))
    return st.one_of(st.integers(least, most), *edges)


def lengths(
    count: int, most: int, *, block: int | None = None, least: int = 0
) -> st.SearchStrategy[np.ndarray]:
    """`count` lengths from `least` to `most`, for a kernel that works in blocks of `block`."""
    _check("count", count, 1, _MOST_ENTRIES)
    _check("most", most, 0, _MOST_VALUE)
    _check("least", least, 0, most)
    return st.tuples(*[_length(least, most, block)] * count).map(_int32)


def offsets(
    count: int, total: int, *, block: int | None = None, full: bool = False
) -> st.SearchStrategy[np.ndarray]:
    """The `count + 1` bounds of `count` segments: from 0, never falling, and at most `total`.

    With `full`, the last is `total`.
    """

    def bounds(ends: np.ndarray) -> np.ndarray:
        ordered = _int32([0, *sorted(ends)])
        ordered[-1] = total if full else ordered[-1]
        return ordered

    _check("total", total, 0, _MOST_VALUE)
    return lengths(count, total, block=block).map(bounds)


def group_sizes(
    count: int, total: int, *, block: int | None = None, full: bool = True
) -> st.SearchStrategy[np.ndarray]:
    """The sizes of `count` groups. They sum to `total`; without `full`, to at most that."""
    return offsets(count, total, block=block, full=full).map(np.diff)


def page_table(
    sequences: int, pages_each: int, pages: int, *, shared: bool = False
) -> st.SearchStrategy[np.ndarray]:
    """A table `[sequences, pages_each]` of pages below `pages`. With `shared`, they may repeat."""
    _check("sequences", sequences, 1, _MOST_ENTRIES)
    _check("pages_each", pages_each, 1, _MOST_ENTRIES // sequences)
    count = sequences * pages_each
    _check("pages", pages, 1 if shared else count, _MOST_VALUE)

    def table(picks: tuple[int, ...]) -> np.ndarray:
        taken: dict[int, None] = {}
        for pick in () if shared else picks:
            while pick in taken:  # A page that is taken gives way to the next.
                pick = (pick + 1) % pages
            taken[pick] = None
        return _int32(picks if shared else list(taken)).reshape(sequences, pages_each)

    return st.tuples(*[_length(0, pages - 1, None)] * count).map(table)
