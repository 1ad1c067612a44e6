"""A matmul whose blocks the grid pipeline fetches while the MXU works."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_lab.errors import PallasLabError
from pallas_lab.examples.tiles import LANES, check_matrix, fit, tile_rows


@dataclasses.dataclass(frozen=True)
class Blocking:
    """How a matmul is cut up. The sum over `k` is the grid's last axis."""

    grid: tuple[int, int, int]
    in_specs: list[pl.BlockSpec]
    out_spec: pl.BlockSpec
    accumulator: Any

    @classmethod
    def of(cls, a: jax.Array, b: jax.Array, bm: int, bk: int, bn: int) -> "Blocking":
        check_matrix("a", a)
        check_matrix("b", b)
        if a.shape[1] != b.shape[0]:
            raise PallasLabError(f"a has {a.shape[1]} columns, but b has {b.shape[0]} rows.")
        if a.dtype != b.dtype or not jnp.issubdtype(a.dtype, jnp.floating):
            raise PallasLabError(
                f"a and b must both be float32 or both bfloat16, not {a.dtype} and {b.dtype}."
            )
        (m, k), n = a.shape, b.shape[1]
        bm, bk, bn = (
            fit("bm", bm, m, tile_rows(a)),
            fit("bk", bk, k, LANES),
            fit("bn", bn, n, LANES),
        )
        return cls(
            (m // bm, n // bn, k // bk),
            [
                pl.BlockSpec((bm, bk), lambda i, j, k: (i, k)),
                pl.BlockSpec((bk, bn), lambda i, j, k: (k, j)),
            ],
            pl.BlockSpec((bm, bn), lambda i, j, k: (i, j)),
            pltpu.VMEM((bm, bn), jnp.float32),
        )


def matmul_step(k: Any, k_count: Any, a_ref: Any, b_ref: Any, out_ref: Any, acc_ref: Any) -> None:
    @pl.when(k == 0)
    def _() -> None:
        acc_ref[...] = jnp.zeros_like(acc_ref)

    acc_ref[...] += jnp.dot(a_ref[...], b_ref[...], preferred_element_type=jnp.float32)

    @pl.when(k == k_count - 1)
    def _() -> None:
        out_ref[...] = acc_ref[...].astype(out_ref.dtype)


def matmul_kernel(a_ref: Any, b_ref: Any, out_ref: Any, acc_ref: Any) -> None:
    matmul_step(pl.program_id(2), pl.num_programs(2), a_ref, b_ref, out_ref, acc_ref)


def matmul(a: jax.Array, b: jax.Array, *, bm: int = 512, bk: int = 512, bn: int = 512) -> jax.Array:
    """`a @ b`, summed in float32.

    Args:
      a, b: `[m, k]` and `[k, n]`, both float32 or both bfloat16, which the result is too.
      bm, bk, bn: The largest block along each dimension. One that does not divide it is reduced.
    """
    blocking = Blocking.of(a, b, bm, bk, bn)
    return pl.pallas_call(
        matmul_kernel,
        out_shape=jax.ShapeDtypeStruct((a.shape[0], b.shape[1]), a.dtype),
        grid=blocking.grid,
        in_specs=blocking.in_specs,
        out_specs=blocking.out_spec,
        scratch_shapes=[blocking.accumulator],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
    )(a, b)
