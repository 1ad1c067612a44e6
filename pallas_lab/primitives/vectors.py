"""The TPU's own vector operations, in plain JAX."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_lab.frontend.private_jax import CPU_EXTREMES_DROP_NAN
from pallas_lab.program.ir import Op, bits

RULES: dict[str, Callable[..., Any]] = {}
_MOST_CONCATENATED = 32


def vector_rule(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers `function(op, *operands)`, which gives a result or a list of them."""
    return lambda function: RULES.setdefault(name, function)


@vector_rule("reduce_max")
@vector_rule("reduce_min")
def _extreme(op: Op, x: Any) -> Any:
    assert op.compute is not None
    (result,) = op.compute(x)
    if CPU_EXTREMES_DROP_NAN and jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.where(jnp.isnan(x).any(op.params["axes"]), np.array(np.nan, x.dtype), result)
    return result


def _unsigned(width: int) -> Any:
    return jnp.dtype(f"uint{width}")


def _to_bits(x: Any) -> Any:
    return lax.bitcast_convert_type(x, _unsigned(bits(x.dtype))).astype(np.uint32)


def _from_bits(word: Any, dtype: Any) -> Any:
    width = bits(dtype)
    return lax.bitcast_convert_type(
        (word & np.uint32(2**width - 1)).astype(_unsigned(width)), dtype
    )


def _joined(parts: list[Any], width: int) -> Any:
    return sum(part << np.uint32(n * width) for n, part in enumerate(parts))


@vector_rule("bitcast")
def _bitcast(op: Op, x: Any) -> Any:
    """Neighbouring rows share a word, the first in its low bits."""
    dtype, axis = op.outputs[0].dtype, op.params.get("dim", -2) % x.ndim
    old, new, words = bits(x.dtype), bits(dtype), _to_bits(x)
    if old < new:
        count = new // old
        words = _joined([lax.slice_in_dim(words, n, None, count, axis) for n in range(count)], old)
    elif old > new:
        parts = [words >> np.uint32(shift) for shift in range(0, old, new)]
        words = jnp.stack(parts, axis + 1).reshape(op.outputs[0].shape)
    return _from_bits(words, dtype)


@vector_rule("pack_elementwise")
def _pack(op: Op, *xs: Any) -> Any:
    packed = jnp.dtype(op.params["packed_dtype"])
    return _joined([_to_bits(x.astype(packed)) for x in xs], bits(packed)).astype(
        op.outputs[0].dtype
    )


@vector_rule("unpack_elementwise")
def _unpack(op: Op, x: Any) -> Any:
    packed = jnp.dtype(op.params["packed_dtype"])
    part = _to_bits(x) >> np.uint32(op.params["index"] * bits(packed))
    return _from_bits(part, packed).astype(op.outputs[0].dtype)


@vector_rule("roll")
def _roll(op: Op, x: Any, shift: Any) -> Any:
    axis, stride = op.params["axis"], op.params["stride"]
    if stride is not None:
        shift = shift + stride * lax.broadcasted_iota(np.int32, x.shape, op.params["stride_axis"])
    origin = (lax.broadcasted_iota(np.int32, x.shape, axis) - shift) % x.shape[axis]
    return jnp.take_along_axis(jnp.asarray(x), origin, axis)


@vector_rule("reciprocal")
def _reciprocal(op: Op, x: Any) -> Any:
    """The chip's approximation is not published; this one is as coarse as bfloat16."""
    return lax.reduce_precision(1 / x, 8, 7) if op.params.get("approx") else 1 / x


@vector_rule("stochastic_round")
def _stochastic_round(op: Op, x: Any, random_bits: Any) -> Any:
    """Rounds away from zero with a chance equal to the part of a step that is cut off."""
    dtype = op.outputs[0].dtype
    chance = (_to_bits(random_bits) & np.uint32(0xFFFF)).astype(np.float32) / 65536
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.clip(jnp.floor(x + chance), jnp.iinfo(dtype).min, jnp.iinfo(dtype).max).astype(
            dtype
        )
    info, size = jnp.finfo(dtype), jnp.abs(x)
    exponent = jnp.maximum(jnp.frexp(size)[1] - 1, info.minexp) - info.nmant
    steps = jnp.ldexp(size, -exponent)
    whole = jnp.floor(steps)
    rounded = jnp.ldexp(whole + (steps - whole + chance >= 1), exponent)
    return jnp.where(jnp.isfinite(x), jnp.copysign(rounded, x), x).astype(dtype)


@vector_rule("conv")
def _convolution(op: Op, lhs: Any, rhs: Any, accumulator: Any = 0) -> Any:
    params = op.params
    spatial = params["dimension_numbers"].rhs_spec[2:]
    reversal = params.get("window_reversal") or ()
    rhs = lax.rev(rhs, [axis for axis, flip in zip(spatial, reversal, strict=False) if flip])
    names = "window_strides padding lhs_dilation rhs_dilation dimension_numbers"
    options = {k: params[k] for k in (*names.split(), "feature_group_count", "batch_group_count")}
    dtype = op.outputs[0].dtype
    return accumulator + lax.conv_general_dilated(lhs.astype(dtype), rhs.astype(dtype), **options)


@vector_rule("lane_bitcast")
def _lane_bitcast(op: Op, x: Any) -> Any:
    """Neighbouring lanes share a word."""
    return _bitcast(dataclasses.replace(op, params={"dim": -1}), x)


@vector_rule("tile")
def _tile(op: Op, x: Any) -> Any:
    """XLA fuses its own tile with what uses it, and then uses no vectors for any of that."""
    for axis, count in enumerate(op.params["reps"]):
        if 1 < count <= _MOST_CONCATENATED:
            x = lax.concatenate([x] * count, axis)
        else:
            x = jnp.tile(x, [count if n == axis else 1 for n in range(x.ndim)])
    return x
