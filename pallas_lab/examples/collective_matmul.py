"""A matmul that hides an all-gather behind its arithmetic."""

from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_lab.examples.pipelined_matmul import Blocking, matmul, matmul_step
from pallas_lab.examples.ring import neighbor, position, ring_size
from pallas_lab.examples.tiles import inner_pipeline

_HBM = pl.BlockSpec(memory_space=pl.ANY)
_DMA = pltpu.SemaphoreType.DMA


def all_gather_matmul(
    a: jax.Array, b: jax.Array, axis_name: str, *, bm: int = 512, bk: int = 512, bn: int = 512
) -> jax.Array:
    """`matmul(all_gather(a, axis_name), b)`, multiplying each chunk of `a` while passing it on.

    Args:
      a, b: This device's `[m, k]` rows and `[k, n]` columns. The result is `[devices * m, n]`.
      axis_name: The mesh axis along which the rows of `a` are spread.
      bm, bk, bn: As for `matmul`.
    """
    blocking = Blocking.of(a, b, bm, bk, bn)
    if (n := ring_size(axis_name)) == 1:
        return matmul(a, b, bm=bm, bk=bk, bn=bn)

    def gather_matmul_kernel(
        a_ref: Any, b_ref: Any, out_ref: Any, inbox: Any, acc_ref: Any, send_sem: Any, recvs: Any
    ) -> None:
        right = neighbor(axis_name, 1)
        multiply = inner_pipeline(
            lambda step, *refs: matmul_step(step[2], blocking.grid[2], *refs),
            grid=blocking.grid,
            in_specs=blocking.in_specs,
            out_specs=blocking.out_spec,
        )
        for step in range(n):
            rows = inbox.at[step - 1] if step else a_ref
            if step < n - 1:
                copy = pltpu.async_remote_copy(
                    rows, inbox.at[step], send_sem, recvs.at[step], right
                )
            multiply(rows, b_ref, out_ref.at[position(axis_name, -step)], scratches=[acc_ref])
            if step < n - 1:
                copy.wait()

    # Scratch space in HBM has to be an output.
    shapes = (n, a.shape[0], b.shape[1]), (n - 1, *a.shape)
    product, _ = pl.pallas_call(
        gather_matmul_kernel,
        out_shape=[jax.ShapeDtypeStruct(shape, a.dtype) for shape in shapes],
        in_specs=[_HBM, _HBM],
        out_specs=[_HBM, _HBM],
        scratch_shapes=[blocking.accumulator, _DMA, _DMA((n - 1,))],
    )(a, b)
    return product.reshape(-1, b.shape[1])
