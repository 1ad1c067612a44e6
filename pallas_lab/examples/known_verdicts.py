"""Small kernels for the self-test, each faulty or correct as its argument says."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_lab.examples.tiles import inner_pipeline

ROWS = np.arange(16 * 128, dtype=np.float32).reshape(16, 128)
"""The argument of each function here. A correct one gives it back."""

_HBM, _DMA = pl.BlockSpec(memory_space=pl.ANY), pltpu.SemaphoreType.DMA
Function = Callable[..., Any]


def awaited_copy(faulty: bool) -> Function:
    def kernel(x: Any, out: Any, buffer: Any, done: Any) -> None:
        copy = pltpu.async_copy(x, buffer, done)
        if not faulty:
            copy.wait()
        out[...] = buffer[...]
        if faulty:
            copy.wait()

    scratch = [pltpu.VMEM(ROWS.shape, ROWS.dtype), _DMA]
    return pl.pallas_call(kernel, ROWS, in_specs=[_HBM], scratch_shapes=scratch)


def exchange(faulty: bool) -> Function:
    """Two devices swap their rows, and swap them back."""

    def kernel(x: Any, out: Any, inbox: Any, ready: Any, sent: Any, received: Any) -> None:
        peer = (1 - lax.axis_index("x"),)
        pl.semaphore_signal(ready, device_id=peer)
        pl.semaphore_wait(ready, 2 if faulty else 1)
        pltpu.async_remote_copy(x, inbox, sent, received.at[0], peer).wait()
        pltpu.async_remote_copy(inbox, out, sent, received.at[1], peer).wait()

    half = ROWS[:8]
    scratch = [pltpu.VMEM(half.shape, half.dtype), pltpu.SemaphoreType.REGULAR, _DMA, _DMA((2,))]
    call = pl.pallas_call(kernel, half, scratch_shapes=scratch)
    mesh, rows = jax.sharding.AbstractMesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x")
    return jax.shard_map(call, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)


def _pipelined(body: Callable[..., None], **options: Any) -> Function:
    def kernel(x: Any, out: Any) -> None:
        inner_pipeline(body, **options)(x, out)

    return pl.pallas_call(kernel, ROWS, in_specs=[_HBM], out_specs=_HBM)


def pipeline_order(faulty: bool) -> Function:
    """The faulty order returns to an output block that it has left."""

    def body(_: Any, x: Any, out: Any) -> None:
        out[...] = x[...]

    spec = pl.BlockSpec((8, 128), lambda i, j: (j if faulty else i, 0))
    return _pipelined(body, grid=(2, 2), in_specs=[spec], out_specs=spec)


def pipeline_edge(faulty: bool) -> Function:
    """The faulty one adds up the rows of a block that lie past the array's end."""

    def body(_: Any, x: Any, out: Any) -> None:
        out[...] = x[:16] + (jnp.sum(x[16:]) if faulty else 0)

    tall, whole = (pl.BlockSpec((rows, 128), lambda _: (0, 0)) for rows in (24, 16))
    return _pipelined(body, grid=(2,), in_specs=[tall], out_specs=whole)


FAULTS: dict[Callable[[bool], Function], str] = {
    awaited_copy: "race",
    exchange: "deadlock",
    pipeline_order: "output-revisit",
    pipeline_edge: "uninitialized-read",
}
