"""Cheaper forms in which NumPy can hold a kernel's arrays, with the same values.

A *compact* array has size 1 along axes where it only repeats, as most masks do. A *wide* one holds
bfloat16 values as float32, which saves two slow casts.
"""

import math
from collections.abc import Container
from typing import Any

import numpy as np

from pallas_lab.primitives.elementwise import BFLOAT16, FLOAT32, template
from pallas_lab.program.ir import Op, Var

_BITCASTS = ("bitcast", "bitcast_convert_type")
_MOVES = ("reshape", "squeeze", "transpose", "slice", "broadcast_in_dim", "concatenate", "tile")
_MAY_CLEAR = {"shift_left", "and", "select_n", "convert_element_type", *_BITCASTS, *_MOVES}
_LANES, _LOOKED_AT_ELEMENTS = 128, 1 << 13


def expanded(value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if value.shape == shape:
        return value
    result = np.empty(shape, value.dtype)
    result[...] = value
    return result


def stretched(value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A view of the whole shape, which a buffer can hold, and `shrunk` can undo."""
    return value if value.shape == shape else np.broadcast_to(value, shape)


def shrunk(value: np.ndarray) -> np.ndarray:
    if 0 not in value.strides:
        return value
    return value[tuple([slice(None if stride else 1) for stride in value.strides])]


def may_repeat_in_lanes(loaded: Var) -> bool:
    """Attention kernels keep each row's running maximum and sum in all of its lanes."""
    is_large = loaded.shape[-1:] == (_LANES,) and math.prod(loaded.shape) >= _LOOKED_AT_ELEMENTS
    return is_large and loaded.dtype == FLOAT32


def copied(value: np.ndarray) -> np.ndarray:
    """A copy, which is compact if the lanes of each row hold the same bits."""
    words = value.view(np.uint32)
    repeats = words.item(-1) == words.item(-2) and not np.count_nonzero(words != words[..., :1])
    return (value[..., :1] if repeats else value).copy()


def takes_compact(op: Op) -> bool:
    if op.name in ("iota", "broadcast_in_dim", "select_n"):
        return True
    if op.name == "tile":
        return op.inputs[0].shape == op.outputs[0].shape
    if op.name in _BITCASTS:
        return op.inputs[0].dtype.itemsize == op.outputs[0].dtype.itemsize
    return not op.name.startswith("reduce_") and template(op) is not None


def gives_compact(op: Op, compact: Container[Var]) -> bool:
    """Whether the result may be compact, if the operation takes these compact operands."""
    shape = op.outputs[0].shape
    if not shape or op.name in ("iota", "broadcast_in_dim"):
        return bool(shape)
    if op.name == "select_n":  # It may give one of its cases as it is.
        return any(var in compact for var in op.inputs[1:])
    return all(var in compact or var.shape != shape for var in op.inputs)


def is_cast(op: Op, source: Any, result: Any) -> bool:
    is_conversion = op.name == "convert_element_type"
    return is_conversion and op.inputs[0].dtype == source and op.outputs[0].dtype == result


def takes_wide(op: Op) -> bool:
    return op.name == "dot_general" or is_cast(op, BFLOAT16, FLOAT32)


def has_clear_low_half(constant: np.ndarray) -> bool:
    """Only a single number is looked at."""
    is_word = constant.size == 1 and constant.itemsize == 4
    return is_word and not constant.view(np.uint32).item() & 0xFFFF


def clears_low_half(op: Op, cleared: Container[Var]) -> bool:
    """Whether the result has 32 bits, of which the low 16 are zero, as in the `cleared` ones."""
    if op.name not in _MAY_CLEAR or op.outputs[0].dtype.itemsize != 4:
        return False

    def is_clear(var: Var) -> bool:
        return var in cleared if var.value is None else has_clear_low_half(var.value)

    if op.name == "shift_left":
        count = op.inputs[1].value
        return count is not None and not count.shape and 16 <= count < 32
    if op.name == "and":
        return any(map(is_clear, op.inputs))
    if op.name == "select_n":
        return all(map(is_clear, op.inputs[1:]))
    if op.name in (*_BITCASTS, *_MOVES) or is_cast(op, FLOAT32, FLOAT32):
        return all(map(is_clear, op.inputs))
    return is_cast(op, BFLOAT16, FLOAT32)
