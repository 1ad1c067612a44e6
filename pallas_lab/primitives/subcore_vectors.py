"""A vector subcore's scans, sorts and packing, in plain JAX."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_lab.primitives.vectors import vector_rule
from pallas_lab.program.ir import Op


@vector_rule("masked_cumsum")
def _cumsum(op: Op, x: Array, mask: Array) -> Array:
    return jnp.cumsum(jnp.where(mask, x, 0), dtype=x.dtype)


def _extreme(scan: Any, is_max: bool, op: Op, x: Array, mask: Array) -> Array:
    """A masked lane repeats the result so far. Before the first live lane, `x` passes through."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        neutral = np.array(-np.inf if is_max else np.inf, x.dtype)
    else:
        neutral = np.array(jnp.iinfo(x.dtype).min if is_max else jnp.iinfo(x.dtype).max, x.dtype)
    return jnp.where(jnp.cumsum(mask) > 0, scan(jnp.where(mask, x, neutral)), x)


vector_rule("masked_cummax")(functools.partial(_extreme, lax.cummax, True))
vector_rule("masked_cummin")(functools.partial(_extreme, lax.cummin, False))


@vector_rule("scan_count")
def _scan_count(op: Op, x: Array, mask: Array) -> list[Array]:
    """Which occurrence of its value each live lane is, and whether it is the last."""
    same = (x[:, None] == x[None, :]) & mask[None, :]
    count = jnp.where(mask, jnp.tril(same).sum(1), 1).astype(op.outputs[0].dtype)
    return [count, mask & ~jnp.triu(same, 1).any(1)]


@vector_rule("masked_sort")
def _sort(op: Op, keys: Array, values: Array, *mask: Array) -> list[Array]:
    """Stable in both directions, with the masked lanes last and in their own order."""
    live = mask[0] if mask else jnp.ones(keys.shape, bool)
    ranked = keys
    if op.params["descending"]:
        ranked = -keys if jnp.issubdtype(keys.dtype, jnp.floating) else ~keys
    order = jnp.lexsort((jnp.where(live, ranked, 0), ~live))
    return [jnp.asarray(vector)[order] for vector in (keys, values, *mask)]


@vector_rule("all_reduce_population_count")
def _population_count(op: Op, mask: Array) -> Array:
    return jnp.full(op.outputs[0].shape, jnp.sum(mask), np.int32)


@vector_rule("all_reduce_ffs")
def _first_set(op: Op, mask: Array) -> Array:
    return jnp.full(
        op.outputs[0].shape, jnp.where(jnp.any(mask), jnp.argmax(mask), mask.size), np.int32
    )


def _is_interleaved(op: Op) -> bool:
    return op.params["format"].name == "INTERLEAVED"


@vector_rule("pack")
def _pack(op: Op, a: Array, b: Array) -> Array:
    (result,) = op.outputs
    return jnp.stack([a, b], int(_is_interleaved(op))).astype(result.dtype).reshape(result.shape)


@vector_rule("unpack")
def _unpack(op: Op, packed: Array) -> list[Array]:
    halves = packed.reshape(-1, 2).T if _is_interleaved(op) else packed.reshape(2, -1)
    return list(halves.astype(op.outputs[0].dtype))
