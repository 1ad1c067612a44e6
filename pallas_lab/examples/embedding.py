"""A lookup of rows by id, on the SparseCore."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

from pallas_lab.errors import PallasLabError
from pallas_lab.examples.tiles import check_matrix, fit

_ID_ALIGNMENT = 8


def embedding_lookup(table: jax.Array, ids: jax.Array, *, rows: int = 16) -> jax.Array:
    """`table[ids]`. Each vector subcore gathers its next rows while it writes out the last.

    Args:
      table: A matrix of a 32-bit type, which stays in HBM.
      ids: A vector of int32, each from 0 to below the table's number of rows.
      rows: The most rows in one gather. A subcore's VMEM must hold twice as many.
    """
    check_matrix("table", table)
    if table.dtype.itemsize != 4:
        raise PallasLabError(f"table is {table.dtype}. An indirect copy needs 32-bit elements.")
    if getattr(ids, "dtype", None) != jnp.int32 or ids.ndim != 1 or not ids.size:
        raise PallasLabError("ids must be an int32 vector with at least one id.")
    if pltpu.get_tpu_info().sparse_core is None:
        raise PallasLabError("This TPU has no SparseCore for Pallas. Use v5p, v6e or tpu7x.")
    mesh = plsc.VectorSubcoreMesh(core_axis_name="core", subcore_axis_name="subcore")
    subcores = mesh.num_cores * mesh.num_subcores
    share = pl.cdiv(ids.size, subcores * _ID_ALIGNMENT) * _ID_ALIGNMENT
    rows = fit("rows", rows, share, _ID_ALIGNMENT)
    steps = share // rows

    def lookup_kernel(
        table_ref: Any, ids_ref: Any, out_ref: Any, own_ids: Any, slots: Any, sems: Any
    ) -> None:
        first = lax.axis_index(("core", "subcore")) * share
        pltpu.sync_copy(ids_ref.at[pl.ds(first, share)], own_ids)

        def gather(i: Any) -> Any:
            chosen = table_ref.at[own_ids.at[pl.ds(i * rows, rows)]]
            return pltpu.make_async_copy(chosen, slots.at[i % 2], sems.at[i % 2])

        gather(0).start()

        @pl.loop(0, steps)
        def _(i: Any) -> None:
            pl.when(i + 1 < steps)(lambda: gather(i + 1).start())
            gather(i).wait()
            pltpu.sync_copy(slots.at[i % 2], out_ref.at[pl.ds(first + i * rows, rows)])

    call = pl.kernel(
        lookup_kernel,
        jax.ShapeDtypeStruct((subcores * share, table.shape[1]), table.dtype),
        mesh=mesh,
        scratch_types=[
            pltpu.VMEM((share,), jnp.int32),
            pltpu.VMEM((2, rows, table.shape[1]), table.dtype),
            pltpu.SemaphoreType.DMA((2,)),
        ],
        compiler_params=pltpu.CompilerParams(use_tc_tiling_on_sc=False),
    )
    return call(table, jnp.pad(ids, (0, subcores * share - ids.size)))[: ids.size]
