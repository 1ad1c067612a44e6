"""How one device's part of an array lies in a TPU's memory."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pallas_lab.errors import PallasLabError
from pallas_lab.topology.tiling import LANES, array_tile, packing, round_up

_XLA_NAMES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "s", "complex": "c", "bool": "pred"}


def bits_of(dtype: np.dtype) -> int:
    return 8 if dtype == np.bool_ else jax.dtypes.itemsize_bits(dtype)


def shape_text(dtype: np.dtype, shape: Sequence[int]) -> str:
    """As XLA writes it: `bf16[8,128]`."""
    long = next(prefix for prefix in _XLA_NAMES if dtype.name.startswith(prefix))
    name = _XLA_NAMES[long] + dtype.name.removeprefix(long).replace("_", "")
    return f"{name}[{','.join(map(str, shape))}]"


@dataclasses.dataclass(frozen=True)
class MemoryLayout:
    """An order of dimensions, and the tiles that the last of them are padded to."""

    major_to_minor: tuple[int, ...]
    tiling: tuple[tuple[int, ...], ...]
    bits: int

    def padded(self, shape: Sequence[int]) -> tuple[int, ...]:
        sizes = list(shape)
        tile = self.tiling[0] if self.tiling else ()
        for axis, step in zip(self.major_to_minor[::-1], tile[::-1], strict=False):
            sizes[axis] = round_up(sizes[axis], step)
        # A tile with more dimensions than the array, as a scalar's has, adds them.
        return (*tile[: max(len(tile) - len(shape), 0)], *sizes)

    def size_bytes(self, shape: Sequence[int]) -> int:
        return -(-math.prod(self.padded(shape)) * self.bits // 8)

    def __str__(self) -> str:
        tiles = "".join(f"({','.join(map(str, tile))})" for tile in self.tiling)
        tail = (f"T{tiles}" if tiles else "") + (f"E({self.bits})" if self.bits < 8 else "")
        return f"{{{','.join(map(str, self.major_to_minor[::-1]))}{':' if tail else ''}{tail}}}"


def _tiled(shape: Sequence[int], order: tuple[int, ...], bits: int) -> MemoryLayout:
    packed = ((packing(bits), 1),) if packing(bits) > 1 else ()
    tile = array_tile([shape[axis] for axis in order], bits)
    if len(shape) == 1 and packed:
        return MemoryLayout(order, (tile, (LANES,), *packed), bits)
    return MemoryLayout(order, (tile, *packed) if len(shape) > 1 else (tile,), bits)


def layout_of(shape: Sequence[int], dtype: np.dtype, asked: Any = None) -> MemoryLayout:
    """`asked` is a JAX `Layout`. What it leaves open is chosen as libtpu chooses it.

    libtpu makes minor the two dimensions that need the least padding.
    """
    bits, axes = bits_of(dtype), tuple(range(len(shape)))
    if asked is not None:
        order = tuple(asked.major_to_minor)
        if tuple(sorted(order)) != axes:
            raise PallasLabError(
                f"The layout's major_to_minor, {order}, does not order {len(shape)} dimensions."
            )
        if asked.tiling is None:
            return _tiled(shape, order, bits)
        if any(size < 1 for tile in asked.tiling for size in tile):
            raise PallasLabError(f"The layout's tiling, {asked.tiling}, needs sizes of 1 or more.")
        return MemoryLayout(order, tuple(asked.tiling), bits)
    orders = [
        (*(axis for axis in axes if axis not in pair), *pair[::-1])
        for pair in itertools.permutations(axes[::-1], 2)
    ]
    candidates = (_tiled(shape, order, bits) for order in orders or [axes])
    return min(candidates, key=lambda layout: layout.size_bytes(shape))
