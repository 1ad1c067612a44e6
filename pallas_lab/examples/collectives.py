"""Collectives on a ring.

None sets a `collective_id`, so each starts with the compiler's barrier across all devices. Each
step has a receive semaphore of its own, because a semaphore counts bytes and cannot tell one
step's from the next one's.
"""

from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_lab.examples.ring import neighbor, position, ring_size
from pallas_lab.examples.tiles import LANES, check_matrix, fit, inner_pipeline, tile_rows

_HBM = pl.BlockSpec(memory_space=pl.ANY)
_DMA = pltpu.SemaphoreType.DMA


def ring_shift(x: jax.Array, axis_name: str) -> jax.Array:
    """Sends the matrix `x` to the next device along the axis, and returns the previous one's."""
    check_matrix("x", x)
    if ring_size(axis_name) == 1:
        return x

    def shift_kernel(x_ref: Any, out_ref: Any, send_sem: Any, recv_sem: Any) -> None:
        pltpu.async_remote_copy(x_ref, out_ref, send_sem, recv_sem, neighbor(axis_name, 1)).wait()

    return pl.pallas_call(
        shift_kernel,
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        in_specs=[_HBM],
        out_specs=_HBM,
        scratch_shapes=[_DMA, _DMA],
    )(x)


def all_gather(x: jax.Array, axis_name: str) -> jax.Array:
    """Joins the `[rows, columns]` matrices of `n` devices into `[n * rows, columns]` on each."""
    check_matrix("x", x)
    if (n := ring_size(axis_name)) == 1:
        return x

    def gather_kernel(x_ref: Any, out_ref: Any, own_sem: Any, send_sem: Any, recvs: Any) -> None:
        right = neighbor(axis_name, 1)
        own = pltpu.async_copy(x_ref, out_ref.at[position(axis_name, 0)], own_sem)
        for step in range(n - 1):
            chunk = out_ref.at[position(axis_name, -step)]
            source = chunk if step else x_ref
            pltpu.async_remote_copy(source, chunk, send_sem, recvs.at[step], right).wait()
        own.wait()

    gathered = pl.pallas_call(
        gather_kernel,
        out_shape=jax.ShapeDtypeStruct((n, *x.shape), x.dtype),
        in_specs=[_HBM],
        out_specs=_HBM,
        scratch_shapes=[_DMA, _DMA, _DMA((n - 1,))],
    )(x)
    return gathered.reshape(-1, x.shape[1])


def all_reduce(x: jax.Array, axis_name: str) -> jax.Array:
    """The sum of every device's matrix, on each. Devices add in different orders.

    This is for small matrices: it keeps four copies of `x` in VMEM, and sends all of `x` at every
    step. For large ones, use `all_gather(reduce_scatter(x, axis_name), axis_name)`.
    """
    check_matrix("x", x)
    if (n := ring_size(axis_name)) == 1:
        return x

    def reduce_kernel(
        x_ref: Any, out_ref: Any, slots: Any, send_sem: Any, recvs: Any, credit: Any
    ) -> None:
        left, right = neighbor(axis_name, -1), neighbor(axis_name, 1)
        slots[0] = x_ref[...]
        out_ref[...] = x_ref[...]
        for step in range(n - 1):
            full, free = slots.at[step % 2], slots.at[1 - step % 2]
            if step > 0:
                pl.semaphore_wait(credit)
            pltpu.async_remote_copy(full, free, send_sem, recvs.at[step], right).wait()
            if step < n - 2:
                pl.semaphore_signal(credit, device_id=left)
            out_ref[...] += free[...]

    return pl.pallas_call(
        reduce_kernel,
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        scratch_shapes=[
            pltpu.VMEM((2, *x.shape), x.dtype),
            _DMA,
            _DMA((n - 1,)),
            pltpu.SemaphoreType.REGULAR,
        ],
    )(x)


def reduce_scatter(x: jax.Array, axis_name: str) -> jax.Array:
    """Sums `n` devices' `[n * rows, columns]` matrices, and leaves the `i`th rows on device `i`."""
    n = ring_size(axis_name)
    check_matrix("x", x, pieces=n)
    if n == 1:
        return x
    rows, columns = x.shape[0] // n, x.shape[1]
    block = fit("rows", 256, rows, tile_rows(x)), fit("columns", 1024, columns, LANES)
    spec = pl.BlockSpec(block, lambda i, j: (i, j))

    def add_block(_: Any, a_ref: Any, b_ref: Any, sum_ref: Any) -> None:
        sum_ref[...] = a_ref[...] + b_ref[...]

    def scatter_kernel(x_ref: Any, out_ref: Any, inbox: Any, send_sem: Any, recvs: Any) -> None:
        right = neighbor(axis_name, 1)
        add = inner_pipeline(
            add_block,
            grid=(rows // block[0], columns // block[1]),
            in_specs=[spec, spec],
            out_specs=spec,
        )
        # A chunk's sum starts to the right of its owner, and grows on its way round.
        for step in range(n - 1):
            source = out_ref if step else x_ref.at[position(axis_name, -1)]
            pltpu.async_remote_copy(source, inbox.at[step], send_sem, recvs.at[step], right).wait()
            add(inbox.at[step], x_ref.at[position(axis_name, -step - 2)], out_ref)

    # Scratch space in HBM has to be an output.
    shapes = (rows, columns), (n - 1, rows, columns)
    total, _ = pl.pallas_call(
        scatter_kernel,
        out_shape=[jax.ShapeDtypeStruct(shape, x.dtype) for shape in shapes],
        in_specs=[_HBM],
        out_specs=[_HBM, _HBM],
        scratch_shapes=[_DMA, _DMA((n - 1,))],
    )(x.reshape(n, rows, columns))
    return total
