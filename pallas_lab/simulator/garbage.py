"""What unwritten memory holds."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

_PERIOD = 61  # A prime, so that elements a row or a tile apart differ too.
_ROWS_AT_ONCE = 64


@functools.cache
def _pattern(dtype: Any, kind: str) -> np.ndarray:
    """`high` and `low` vary in opposite ways, so each difference of two is positive in one."""
    noise = np.arange(_PERIOD) * 37 % _PERIOD
    if kind == "zero":
        return np.zeros(1, dtype)
    if dtype.kind == "b":
        return np.ones(1, dtype) if kind == "nan" else noise % 2 == (kind == "high")
    if jnp.issubdtype(dtype, jnp.integer):
        low, high = int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
        noise %= max((high - low) // 4, 1)
        values = {
            "nan": np.array([low or high]),
            "high": high // 2 + noise,
            "low": (low // 2 or high // 4) - noise,
        }
        return values[kind].astype(dtype)
    large = min(float(jnp.finfo(dtype).max) / 2, 2.0**40) * (1 + noise / 64)
    return {"nan": np.array([np.nan]), "high": large, "low": -large}[kind].astype(dtype)


def garbage(shape: tuple[int, ...], dtype: Any, kind: str, salt: int = 0) -> np.ndarray:
    """`kind` is `nan`, `zero`, `high` or `low`.

    Under `nan`, signed integers hold their minimum, as in the buffers that a chip poisons.
    The last two differ from element to element, and with the salt.
    """
    pattern = _pattern(dtype, kind)
    if pattern.size == 1:
        filled = np.empty(shape, dtype)
        word = np.uint16 if pattern.itemsize == 2 else dtype  # Seven times quicker for bfloat16.
        filled.view(word).fill(pattern.view(word)[0])
        return filled
    run = np.tile(np.roll(pattern, salt), _ROWS_AT_ONCE)
    size = math.prod(shape)
    return np.tile(run, -(-size // run.size))[:size].reshape(shape)
