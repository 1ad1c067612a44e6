"""The shapes that the examples accept: matrices made of whole tiles of TPU memory."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from pallas_lab.errors import PallasLabError

LANES = 128
_DTYPES = ("float32", "bfloat16", "int32")


def tile_rows(x: jax.Array) -> int:
    """A tile is 8 rows of 32-bit words, and narrower types pack several rows into a word."""
    return 32 // x.dtype.itemsize


def check_matrix(name: str, x: Any, *, pieces: int = 1) -> None:
    """Raises unless `x` can be cut by rows into `pieces` matrices of whole tiles."""
    if not hasattr(x, "shape") or not hasattr(x, "dtype"):
        raise PallasLabError(f"{name} must be an array, not a {type(x).__name__}.")
    if jnp.dtype(x.dtype).name not in _DTYPES:
        raise PallasLabError(f"{name} is {x.dtype}. The examples take {', '.join(_DTYPES)}.")
    rows = tile_rows(x) * pieces
    if len(x.shape) != 2 or 0 in x.shape or x.shape[0] % rows or x.shape[1] % LANES:
        raise PallasLabError(
            f"{name} has shape {x.shape} on each device. It must be a matrix with a multiple of "
            f"{rows} rows and of {LANES} columns: reshape or pad it."
        )


def fit(name: str, wanted: Any, size: int, multiple: int) -> int:
    """The largest block of at most `wanted` that is whole tiles and divides `size`."""
    if not isinstance(wanted, numbers.Integral) or int(wanted) < 1 or int(wanted) % multiple:
        raise PallasLabError(f"{name} must be a positive multiple of {multiple}, not {wanted!r}.")
    return next(n for n in range(min(int(wanted), size), 0, -multiple) if size % n == 0)


def inner_pipeline(body: Callable[..., None], **options: Any) -> Callable[..., None]:
    """`emit_pipeline`, with the grid indices as the body's first argument on every JAX."""

    def with_indices(step: Any, *refs: Any) -> None:
        body(step if isinstance(step, tuple) else step.index, *refs)  # JAX 0.10 gives a tuple.

    return pltpu.emit_pipeline(with_indices, _explicit_indices=True, **options)
