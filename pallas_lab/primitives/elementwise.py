"""NumPy for arithmetic, with XLA's answers at the edges. Each is a template of its operands."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_lab.program.ir import Op, bits

FLOAT32, BFLOAT16 = np.dtype(np.float32), np.dtype(jnp.bfloat16)
_SHIFTED_ELEMENTS = 1 << 12
_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMPARISONS = {name: f"{{0}} {sign} {{1}}" for name, sign in _SIGNS.items()}
_ORDERED = {
    "max": "np.maximum({0}, {1})",
    "min": "np.minimum({0}, {1})",
    "clamp": "np.minimum(np.maximum({0}, {1}), {2})",
    "reduce_max": "{0}.max({axes})",
    "reduce_min": "{0}.min({axes})",
    **_COMPARISONS,
}
_NUMERIC = {
    "add": "{0} + {1}",
    "add_any": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "abs": "abs({0})",
    "square": "{0} * {0}",
    **_ORDERED,
}
_SUM = {"reduce_sum": "{0}.sum({axes}, {0}.dtype)"}
# XLA computes these of bfloat16 in float32, and rounds once.
_ROUNDED_ONCE = {
    **_NUMERIC,
    "div": "{0} / {1}",
    "rsqrt": "1 / np.sqrt({0})",
    "is_finite": "np.isfinite({0})",
    **{name: f"np.{name}({{0}})" for name in ("exp", "sqrt", "log", "tanh", "floor", "ceil")},
}
_FLOAT = {
    **_ROUNDED_ONCE,
    **_SUM,
    "logistic": "1 / (1 + np.exp(-{0}))",
    **{name: f"np.{name}({{0}})" for name in ("exp2", "log1p", "expm1", "sin", "cos")},
}
_BITWISE = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}"}
_INTEGER = {
    **_NUMERIC,
    **_SUM,
    **_BITWISE,
    "sign": "np.sign({0})",
    "div": "quotient({0}, {1})",
    "rem": "left_over({0}, {1})",
    "shift_left": "{0} << {1}",
    "shift_right_logical": "shifted_right({0}, {1}, 'u')",
    "shift_right_arithmetic": "shifted_right({0}, {1}, 'i')",
}
_OWN_SHIFTS = {"u": "shift_right_logical", "i": "shift_right_arithmetic"}
_BOOLEAN = {
    **_BITWISE,
    **_COMPARISONS,
    "reduce_and": "{0}.all({axes})",
    "reduce_or": "{0}.any({axes})",
}


def left_over(a: Any, b: Any) -> Any:
    return np.where(b == 0, a, np.fmod(a, b))[()]


def quotient(a: Any, b: Any) -> Any:
    """Rounded towards zero. Every bit of `a / 0` is set."""
    return np.where(b == 0, ~a.dtype.type(0), (a - np.fmod(a, b)) // b)[()]


def shifted_right(a: Any, b: Any, kind: str) -> Any:
    seen = f"{kind}{a.dtype.itemsize}"
    return (a.view(seen) >> b.view(seen)).view(a.dtype)


def saturated(a: Any, dtype: Any) -> Any:
    """A float as an integer of at most 32 bits. NaN gives 0."""
    limits, wide = np.iinfo(dtype), a.astype(np.float64)
    return np.where(wide == wide, np.clip(wide, limits.min, limits.max), 0).astype(dtype)[()]


def regrouped(a: Any, dtype: Any) -> Any:
    """`pltpu.bitcast`: neighbouring rows share a word, the first in its low bits."""
    old, new = a.dtype.itemsize, dtype.itemsize
    words, kind = a.view(f"u{old}"), f"u{new}"
    if old < new:
        rows = (words[..., n :: new // old, :].astype(kind) for n in range(new // old))
        words = sum(row << 8 * old * n for n, row in enumerate(rows))
    elif old > new:
        parts = [(words >> 8 * n).astype(kind) for n in range(0, old, new)]
        words = np.stack(parts, -2).reshape(*a.shape[:-2], -1, a.shape[-1])
    return words.view(dtype)


def widened(a: Any) -> Any:
    """As float32. A shift widens a large bfloat16 array twice as fast as its own cast."""
    if a.dtype == BFLOAT16 and a.size >= _SHIFTED_ELEMENTS:
        words = a.view(np.uint16).astype(np.uint32, order="C")
        words <<= 16
        return words.view(np.float32)
    return np.asarray(a, np.float32, order="C")[()]


HELPERS = {
    f.__name__: f for f in (left_over, quotient, shifted_right, saturated, regrouped, widened)
}


def _conversion(source: Any, result: Any) -> str | None:
    if (source, result) == (BFLOAT16, FLOAT32):
        return "widened({0})"
    is_float = jnp.issubdtype(source, jnp.floating)
    if is_float and result.kind in "iu" and result.itemsize <= 4 and bits(source) <= 32:
        return "saturated({0}, {dtype})"
    if source.kind in "iub":
        is_plain = result.kind in "iub" or result == FLOAT32
        is_plain |= result == BFLOAT16 and source.itemsize <= 2
    else:
        is_plain = result in (FLOAT32, BFLOAT16) and (source == FLOAT32 or bits(source) <= 16)
        if is_plain and FLOAT32 not in (source, result):
            return "{0}.astype(np.float32).astype({dtype})"
    return "{0}.astype({dtype}, copy=False)" if is_plain else None


def _bitcast(op: Op, source: Any, result: Any) -> str | None:
    if min(bits(source), bits(result)) < 8 or "b" in (source.kind, result.kind):
        return None
    if bits(source) == bits(result):
        return "{0}.view({dtype})"
    rank = len(op.inputs[0].shape)
    joins_rows = op.name == "bitcast" and rank > 1 and op.params.get("dim", -2) % rank == rank - 2
    return "regrouped({0}, {dtype})" if joins_rows else None


@functools.cache
def _without_parameters(name: str, source: Any, result: Any) -> str | None:
    if name == "convert_element_type":
        return _conversion(source, result)
    if result != source and name not in (*_COMPARISONS, "is_finite"):
        return None
    if source == FLOAT32:
        return _FLOAT.get(name)
    if source == BFLOAT16:
        if (inner := _ROUNDED_ONCE.get(name)) is None:
            return None
        wide = (f"widened({{{n}}})" for n in range(3))
        return f"({inner.format(*wide, axes='{axes}')}).astype({{dtype}})"
    if _OWN_SHIFTS.get(source.kind) == name:
        return "{0} >> {1}"
    return {"i": _INTEGER, "u": _INTEGER, "b": _BOOLEAN}.get(source.kind, {}).get(name)


def template(op: Op) -> str | None:
    """Its fields are the operands, `axes` and the result's `dtype`. None leaves it to XLA."""
    result, given = op.outputs[0].dtype, {var.dtype for var in op.inputs}
    if len(given) != 1:
        return None
    (source,) = given
    if op.name in ("bitcast", "bitcast_convert_type"):
        return _bitcast(op, source, result)
    if op.name == "reciprocal" and source == result == FLOAT32:
        return None if op.params.get("approx") else "1 / {0}"
    if op.name == "integer_pow" and source == result == FLOAT32:
        return {2: "{0} * {0}", 3: "{0} * {0} * {0}"}.get(op.params["y"])
    return _without_parameters(op.name, source, result)
