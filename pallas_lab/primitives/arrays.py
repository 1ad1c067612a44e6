"""Operations on arrays that NumPy computes, which spares a compilation and a call into XLA."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_lab.primitives import elementwise, mxu
from pallas_lab.primitives.elementwise import BFLOAT16, FLOAT32
from pallas_lab.program.ir import Op

_LAYOUT = {
    "reshape": "{0}.reshape({shape})",
    "squeeze": "{0}.reshape({shape})",
    "transpose": "{0}.transpose({permutation})",
    "tile": "np.tile({0}, {reps})",
}
_MOVES = ("slice", "concatenate", *_LAYOUT)
_LISTS = {"axes", "permutation", "reps"}
_SHORT_ROW, _MANY_ROWS = 512, 32


def is_float(dtype: Any) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating)


def covers(op: Op, matmul_precision: str) -> bool:
    """Whether `expression` can write this operation."""
    if len(op.outputs) != 1 or any(0 in var.shape for var in op.inputs):
        return False
    result = op.outputs[0].dtype
    if op.name == "broadcast_in_dim":  # Dimensions out of order transpose.
        return list(op.params["broadcast_dimensions"]) == sorted(op.params["broadcast_dimensions"])
    if op.name in _MOVES:
        return op.params.get("dimensions") is None or op.name == "squeeze"
    if op.name == "select_n":
        return op.inputs[0].dtype.kind == "b" and len(op.inputs) == 3
    if op.name == "iota":
        return result.kind in "iuf"
    if op.name == "roll":
        return op.params["stride"] is None
    if op.name == "dot_general":
        given = {var.dtype for var in op.inputs}
        exact = matmul_precision == "exact" or FLOAT32 not in given
        return exact and not mxu.has_algorithm(op) and {*given, result} <= {FLOAT32, BFLOAT16}
    return elementwise.template(op) is not None


def _dot(op: Op, a: Any, b: Any) -> np.ndarray:
    dimensions, (result,) = op.params["dimension_numbers"], op.outputs
    (sum_a, sum_b), (batch_a, batch_b) = dimensions
    free_a = [n for n in range(a.ndim) if n not in (*sum_a, *batch_a)]
    free_b = [n for n in range(b.ndim) if n not in (*sum_b, *batch_b)]
    batch, depth = math.prod(a.shape[n] for n in batch_a), math.prod(a.shape[n] for n in sum_a)
    a = elementwise.widened(a).transpose(*batch_a, *free_a, *sum_a)
    b = elementwise.widened(b).transpose(*batch_b, *sum_b, *free_b)
    product = a.reshape(batch, -1, depth) @ b.reshape(batch, depth, -1)
    return product.reshape(result.shape).astype(result.dtype, copy=False)


def _matmul(op: Op, a: str, b: str, hold: Callable[[Any], str]) -> str:
    dimensions, (result,) = op.params["dimension_numbers"], op.outputs
    (sum_a, sum_b), (batch, _) = dimensions
    plain = result.dtype == FLOAT32 and all(len(var.shape) == 2 for var in (*op.inputs, result))
    if plain and not batch and len(sum_a) == 1:
        types = [var.dtype for var in op.inputs]
        a, b = (x if t == FLOAT32 else f"widened({x})" for x, t in zip((a, b), types, strict=True))
        return f"{a}{'' if sum_a[0] else '.T'} @ {b}{'.T' if sum_b[0] else ''}"
    return f"{hold(functools.partial(_dot, op))}({a}, {b})"


def _select(condition: np.ndarray, chosen: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Most masks of a kernel are all true or all false, which is far quicker to see."""
    count = np.count_nonzero(condition)
    if count in (0, condition.size):
        return chosen if count else other
    return np.where(condition, chosen, other)


def _row_extremes(x: np.ndarray, find: Callable[..., np.ndarray]) -> np.ndarray:
    """`find` stops at the first NaN."""
    rows = x.reshape(-1, x.shape[-1])
    return rows[np.arange(len(rows)), find(rows, 1)].reshape(x.shape[:-1])


def _is_of_short_rows(op: Op) -> bool:
    """NumPy's own reductions start again for each row, which then takes most of their time."""
    (x,), axes = op.inputs, tuple(op.params["axes"])
    is_by_row = x.dtype == FLOAT32 and axes == (len(x.shape) - 1,)
    return is_by_row and x.shape[-1] <= _SHORT_ROW and math.prod(x.shape[:-1]) >= _MANY_ROWS


def _by_row(op: Op, x: str, hold: Callable[[Any], str]) -> str:
    if op.name == "reduce_sum":
        return f"np.einsum('...i->...', {x})"
    return f"{hold(_row_extremes)}({x}, np.ndarray.arg{op.name.removeprefix('reduce_')})"


def _repeating(op: Op, operands: list[str], hold: Callable[[Any], str]) -> str:
    """An iota or a broadcast, with size 1 along each axis where it repeats."""
    (result,) = op.outputs
    if op.name == "iota":
        axes = (op.params["dimension"],)
        source = f"np.arange({result.shape[axes[0]]}).astype({hold(result.dtype)})"
    else:
        axes, (source,) = op.params["broadcast_dimensions"], operands
    if len(axes) == len(result.shape) > 0:
        return source
    index = "".join(":, " if axis in axes else "None, " for axis in range(len(result.shape)))
    return f"{source}[{index or '()'}]"


def expression(op: Op, operands: list[str], hold: Callable[[Any], str]) -> str:
    """That of an iota or a broadcast is compact."""
    params, (result,) = op.params, op.outputs
    shape = result.shape
    if op.name == "dot_general":
        return _matmul(op, operands[0], operands[1], hold)
    if op.name == "select_n":
        condition, other, chosen = operands
        if not op.inputs[0].shape:
            return f"({chosen} if {condition} else {other})"
        return f"{hold(_select)}({condition}, {chosen}, {other})"
    if op.name in ("reduce_sum", "reduce_max", "reduce_min") and _is_of_short_rows(op):
        return _by_row(op, operands[0], hold)
    if op.name == "roll":
        return f"np.roll({operands[0]}, int({operands[1]}), {params['axis']})"
    if op.name == "concatenate":
        return f"np.concatenate(({', '.join(operands)},), {params['dimension']})"
    if op.name == "tile" and shape == op.inputs[0].shape:
        return operands[0]
    if op.name == "slice":
        strides = params["strides"] or [1] * len(shape)
        index = tuple(map(slice, params["start_indices"], params["limit_indices"], strides))
        return f"{operands[0]}[{hold(index)}]"
    if op.name in ("iota", "broadcast_in_dim"):
        return _repeating(op, operands, hold)
    template = _LAYOUT.get(op.name) or elementwise.template(op)
    assert template is not None
    dtype = hold(result.dtype) if "{dtype}" in template else None
    listed = {k: tuple(map(int, params[k])) for k in _LISTS.intersection(params)}
    return template.format(*operands, shape=shape, dtype=dtype, **listed)
