"""How arrays are cut into tiles in a TPU's memories and registers, from v4 to tpu7x.

A register is 8 sublanes by 128 lanes of 32-bit words, and a word packs rows of narrower types.
The figures are those of JAX's `tpu_info.py`, and agree with the layouts that libtpu reports.
"""

import math
from collections.abc import Sequence

LANES = 128
SUBLANES = 8


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def packing(bits: int) -> int:
    """The rows that share a word."""
    return max(1, 32 // bits)


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def tile_rows(rows: int, bits: int) -> int:
    """The rows of a compact tile: 8, or fewer for an array that is shorter."""
    return max(packing(bits), min(_power_of_two(rows), SUBLANES))


def array_tile(shape: Sequence[int], bits: int, *, tall_from_bits: int = 8) -> tuple[int, ...]:
    """The tile of an array in HBM: one size for each of its last one or two axes.

    Types of `tall_from_bits` or narrower get tiles of a whole register, where that adds no padding.
    """
    if len(shape) < 2:
        length = min(_power_of_two(math.prod(shape)), SUBLANES * LANES)
        return (max(LANES * packing(bits), length),)
    rows, tall = shape[-2], SUBLANES * packing(bits)
    is_tall = bits <= tall_from_bits and rows % tall == 0
    return (tall if is_tall else tile_rows(rows, bits), LANES)


def padded_in_vmem(shape: Sequence[int], bits: int) -> tuple[int, ...]:
    """The shape, rounded up to whole tiles."""
    if len(shape) < 2:
        return (round_up(math.prod(shape), LANES * packing(bits)),)
    *leading, rows, columns = shape
    return (*leading, round_up(rows, tile_rows(rows, bits)), round_up(columns, LANES))


def registers(shape: Sequence[int], bits: int) -> int:
    """The vector registers that hold a value. A scalar takes none."""
    if not shape:
        return 0
    *leading, rows, columns = (1, *shape)
    return math.prod(leading) * -(-rows // (SUBLANES * packing(bits))) * -(-columns // LANES)
