"""The SparseCore: how fast a large gather is simulated, and how true its estimate is.

    python benchmarks/sparsecore.py [speed | estimates]

The estimates are of tokamax's gathers, which this installs. Their times are from
SJTU-IFS/pallas-kernel-corpus, commit 628b161, on one v6e chip. Exits 1 if the simulation takes over
30 times NumPy's `take`, or if an estimate of the first gather is off by over 25%.
"""

import os
import runpy
import sys
import time
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc
from measured.production import download

import pallas_lab as lab
from pallas_lab.dispatch.last_run import last_run
from pallas_lab.text import time_text

TOPOLOGY = lab.Topology("v6e:1x1")
ROWS, WIDTH, AT_ONCE = 32_768, 1024, 32
# The kernel, the dtype, the rows, the size of a matmul beside it, and the measured microseconds.
MEASURED = [
    ("", "float32", 2048, 0, 42.06),
    ("", "float32", 8192, 0, 103.3),
    ("", "float32", 32_768, 0, 347.4),
    ("", "bfloat16", 2048, 0, 42.72),
    ("", "bfloat16", 8192, 0, 109.3),
    ("", "float32", 2048, 2048, 47.93),
    ("", "float32", 2048, 4096, 208.6),
    ("", "float32", 2048, 8192, 1532.3),
    ("", "float32", 32_768, 8192, 1621.2),
    ("_v2", "float32", 2048, 0, 68.64),
]


def gather(table: Any, ids: Any) -> Any:
    axes = {"core_axis_name": "core", "subcore_axis_name": "subcore"}
    mesh = plsc.VectorSubcoreMesh(num_cores=2, num_subcores=16, **axes)

    def kernel(table: Any, ids: Any, out: Any, own_ids: Any, rows: Any) -> None:
        @pl.loop(0, ROWS // 32, step=AT_ONCE)
        def _(start: Any) -> None:
            part = pl.ds(lax.axis_index(("core", "subcore")) * (ROWS // 32) + start, AT_ONCE)
            pltpu.sync_copy(ids.at[part], own_ids)
            pltpu.sync_copy(table.at[own_ids], rows)
            pltpu.sync_copy(rows, out.at[part])

    scratch = [pltpu.VMEM((AT_ONCE,), np.int32), pltpu.VMEM((AT_ONCE, WIDTH), table.dtype)]
    out = jax.ShapeDtypeStruct((ROWS, WIDTH), table.dtype)
    return pl.kernel(kernel, out_type=out, mesh=mesh, scratch_types=scratch)(table, ids)


def speed() -> bool:
    rng = np.random.default_rng(0)
    table = rng.random((2**28 // WIDTH, WIDTH), np.float32)
    ids, ours, theirs = rng.integers(len(table), size=ROWS, dtype=np.int32), [], []
    for _ in range(3):
        last_run.held, start = None, time.perf_counter()
        outputs = lab.simulate(gather, table, ids, topology=TOPOLOGY).raise_on_error().outputs
        middle = time.perf_counter()
        expected = np.take(table, ids, 0)
        ours.append(middle - start)
        theirs.append(time.perf_counter() - middle)
        assert np.array_equal(outputs, expected)
    ratio = min(ours) / min(theirs)
    print(f"{ROWS:,} rows of a 1 GiB table: {time_text(min(ours))}, {ratio:.1f}x NumPy's take")
    return ratio <= 30


def held_out_error() -> float:
    """JAX's SparseCore guide gives 4.05 ms of wall time, with both cores gathering every row."""
    rows, width, at_once, topology = 1 << 22, 128, 128, lab.Topology("tpu7x:1x1x1")

    def kernel(table: Any, ids: Any, out: Any) -> None:
        pltpu.emit_pipeline(
            lambda own, block: pltpu.sync_copy(table.at[own.at[0]], block),
            grid=(rows // at_once,),
            in_specs=[pl.BlockSpec((1, at_once), lambda n: (0, n))],
            out_specs=[pl.BlockSpec((at_once, width), lambda n: (n, 0))],
            core_axis_name="subcore",
            dimension_semantics=(pltpu.PARALLEL,),
        )(ids, out)

    mesh = plsc.VectorSubcoreMesh(core_axis_name="core", subcore_axis_name="subcore")
    table, out = (jax.ShapeDtypeStruct((count, width), np.int32) for count in (4096, rows))
    ids = np.random.default_rng(0).integers(4096, size=(1, rows), dtype=np.int32)
    fn = pl.kernel(kernel, out_type=out, mesh=mesh)
    run = lab.estimate(fn, table, ids, topology=topology, compiler=False)
    return run.raise_on_error().estimated_seconds / 4.05e-3 - 1


def estimates() -> bool:
    folder = download("tokamax==0.0.13", "--no-deps") / "tokamax/_src/ops/ragged_gather"
    is_met = True
    for version, dtype, rows, side, measured_us in MEASURED:
        module = runpy.run_path(str(folder / f"pallas_mosaic{version}_tpu_kernel.py"))

        def fn(square: Any, *args: Any, kernel: Any = module["ragged_gather_pallas"]) -> Any:
            return kernel(*args), square @ square if square.size else None

        ids = np.random.default_rng(0).integers(4096, size=rows, dtype=np.int32)
        table, square = map(
            jax.ShapeDtypeStruct, [(4096, 1024), (side, side)], [dtype, jnp.bfloat16]
        )
        bounds = np.int32([0]), np.int32([rows])
        run = lab.estimate(fn, square, table, ids, *bounds, topology=TOPOLOGY, compiler=False)
        error = run.raise_on_error().estimated_seconds * 1e6 / measured_us - 1
        is_met &= bool(version) or abs(error) <= 0.25
        print(f"gather{version} of {rows:,} {dtype} rows, matmul {side}: {error:+.0%}", flush=True)
    print(f"JAX's guide's gather, on tpu7x: {held_out_error():+.0%}")
    return is_met


if __name__ == "__main__":
    parts = [
        part for part in (speed, estimates) if part.__name__ in (sys.argv[1:] or [part.__name__])
    ]
    sys.exit(not all([part() for part in parts]))
