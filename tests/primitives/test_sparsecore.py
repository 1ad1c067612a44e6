"""The SparseCore's operations against NumPy, and the faults that are its own."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

import pallas_lab as lab
from tests.building import DMA, REGULAR, built, counting, needs, outputs, shaped

OPTIONS = pltpu.CompilerParams(use_tc_tiling_on_sc=False, needs_layout_passes=False)
X = np.int32([5, -3, 5, 9, -3, 5, 0, 7])
MASK = np.array([1, 1, 0, 1, 1, 1, 0, 1], bool)
VECTOR = pltpu.VMEM((8,), np.int32)


def subcore_call(kernel, out, scratch=(), count=1, cores=1):
    def fn(*args):
        mesh = plsc.VectorSubcoreMesh(
            core_axis_name="core", subcore_axis_name="sub", num_cores=cores, num_subcores=count
        )
        return pl.kernel(
            kernel, out, mesh=mesh, scratch_types=list(scratch), compiler_params=OPTIONS
        )(*args)

    return fn


def on_subcores(kernel, out, *args, scratch=(), count=1):
    return lab.simulate(subcore_call(kernel, out, scratch, count), *args, topology="v6e:1x1")


def verdict(run):
    return [(f.kind, f.severity) for f in run.findings if f.kind != "compile-error"]


def stored(store):
    def apply(x, mask, ref):
        ref[...] = jnp.full(8, 100, np.int32)
        store(ref.at[...], x, mask)
        return ref[...]

    return apply


OPERATIONS = {
    "cumsum": (lambda x, m, _: plsc.cumsum(x, mask=m), np.cumsum(X * MASK)),
    "cummax": (lambda x, m, _: plsc.cummax(x, mask=m), [5, 5, 5, 9, 9, 9, 9, 9]),
    "scan_count": (lambda x, m, _: plsc.scan_count(x, m)[0], [1, 1, 1, 1, 2, 2, 1, 1]),
    "last": (lambda x, m, _: plsc.scan_count(x, m)[1], [0, 0, 0, 1, 1, 1, 0, 1]),
    "sort": (
        lambda x, m, _: plsc.sort_key_val(x, jnp.arange(8), mask=m)[1],
        [1, 4, 0, 5, 7, 3, 2, 6],
    ),
    "population": (lambda x, m, _: plsc.all_reduce_population_count(m), [6] * 8),
    "first set": (lambda x, m, _: plsc.all_reduce_ffs(~m), [2] * 8),
    "none set": (lambda x, m, _: plsc.all_reduce_ffs(x > 9), [8] * 8),
    "pack": (
        lambda x, m, _: plsc.unpack(
            plsc.pack(x, -x, format=(f := plsc.PackFormat.INTERLEAVED)), format=f
        )[1],
        -X,
    ),
    "bitcast": (lambda x, m, _: plsc.bitcast(x, jnp.int16)[8:], X.view(np.int16)[8:]),
    "compress": (stored(lambda r, x, m: plsc.store_compressed(r, x, mask=m)), [*X[MASK], 100, 100]),
    "add": (stored(lambda r, x, m: plsc.addupdate(r, x)), X + 100),
    "add compressed": (
        stored(lambda r, x, m: plsc.addupdate_compressed(r, x, mask=m)),
        [*X[MASK] + 100, 100, 100],
    ),
    "scatter": (
        stored(lambda r, x, m: plsc.store_scatter(r, [jnp.arange(8) // 4], x, mask=m)),
        [9, 7, *[100] * 6],
    ),
    "expand": (
        lambda x, m, r: jnp.where(m, plsc.load_expanded(r.at[...], mask=m), 0),
        [5, -3, 0, 5, 9, -3, 0, 5],
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation(name):
    operation, expected = OPERATIONS[name]

    def kernel(x_hbm, mask_hbm, out, x, mask):
        pltpu.sync_copy((x_hbm, mask_hbm), (x, mask))
        x[...] = operation(x[...], mask[...] != 0, x).astype(np.int32)
        pltpu.sync_copy(x, out)

    run = on_subcores(kernel, X, X, MASK.astype(np.int32), scratch=[VECTOR, VECTOR])
    np.testing.assert_array_equal(run.raise_on_error().outputs, expected)


MASKED_LOADS = {
    "warning": lambda ref, mask: plsc.load_gather(ref, [jnp.arange(8)], mask=mask),
    "error": lambda ref, mask: plsc.load_expanded(ref.at[...], mask=mask),
}


def keeping_masked_lanes(load, dtype, adds_unwritten=False):
    def kernel(x_hbm, out, x, unwritten):
        pltpu.sync_copy(x_hbm, x)
        loaded = load(x, jnp.arange(8) < 6)
        x[...] = loaded + jnp.where(jnp.arange(8) < 8 - adds_unwritten, 0, unwritten[...])
        pltpu.sync_copy(x, out)

    return kernel, X.astype(dtype), X.astype(dtype)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
@pytest.mark.parametrize("severity", MASKED_LOADS)
def test_masked_lanes_that_reach_an_output(severity, dtype):
    case = keeping_masked_lanes(MASKED_LOADS[severity], dtype)
    run = on_subcores(*case, scratch=[pltpu.VMEM((8,), dtype)] * 2)
    assert verdict(run) == [("uninitialized-read", severity)]
    assert run.findings[0].message.startswith("a masked-out lane")
    assert run.findings[0].locations[0].note == "loaded here"
    assert "plsc.load_" in run.findings[0].locations[0].source
    np.testing.assert_array_equal(run.outputs[:6], X[:6])


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_a_gathers_masked_lanes_hide_no_unwritten_memory(dtype):
    case = keeping_masked_lanes(MASKED_LOADS["warning"], dtype, adds_unwritten=True)
    run = on_subcores(*case, scratch=[pltpu.VMEM((8,), dtype)] * 2)
    assert verdict(run) == [("uninitialized-read", "error")]
    assert run.findings[0].message.startswith("unwritten ")


@pytest.mark.parametrize(("kept", "expected"), [(6, []), (7, [("uninitialized-read", "warning")])])
def test_masked_lanes_that_the_jitted_function_drops(kept, expected):
    kernel, out, x = keeping_masked_lanes(MASKED_LOADS["warning"], np.int32)
    with lab.simulating("v6e:1x1") as runs:
        jax.jit(lambda x: subcore_call(kernel, out, [VECTOR] * 2)(x)[:kept])(x)
    assert verdict(runs[0]) == expected


@pytest.mark.parametrize(
    ("use", "is_garbage"),
    [
        (lambda v: v[2] + v[3], False),
        (lambda v: v[1] + v[2], True),
        (lambda v: v[3] + v[4], True),
        (lambda v: v[2] + v.max(), True),
        (lambda v: v[2] + lax.fori_loop(0, 2, lambda _, w: w + 1, v)[4], True),
        (lambda v: v[2] + lax.cond(v[2] != 0, lambda: v, lambda: v)[4], True),
    ],
)
def test_lanes_of_a_vector_that_is_partly_written(use, is_garbage):
    def kernel(x_hbm, out, table, result):
        row, first = lax.axis_index("sub") + 1, lax.axis_index("sub") + 8
        pltpu.sync_copy(x_hbm.at[:2], table.at[row, 10:12])
        result[...] = jnp.full(8, use(table[row, pl.ds(first, 8)]))
        pltpu.sync_copy(result, out)

    run = on_subcores(kernel, X, X, scratch=[pltpu.VMEM((2, 16), np.int32), VECTOR])
    assert verdict(run) == [("uninitialized-read", "error")] * is_garbage
    assert bool(run._inspector.record.touches) == is_garbage


@pytest.mark.parametrize(
    ("cores", "count", "words"), [(1, 2, "put plsc.subcore_barrier"), (2, 1, "signal a semaphore")]
)
def test_a_barrier_is_suggested_only_within_a_sparsecore(cores, count, words):
    def kernel(x, out, row):
        me = lax.axis_index(("core", "sub"))
        pltpu.sync_copy(x, out.at[me])
        pltpu.sync_copy(out.at[1 - me], row)

    fn = subcore_call(kernel, shaped(2, 8, dtype=np.int32), [VECTOR], count, cores)
    assert words in lab.simulate(fn, X, topology="v6e:1x1").findings[0].hint


def test_a_counter_that_is_zeroed_while_others_add_needs_a_barrier():
    def kernel(x, out, counter):
        counter[0] = 0
        plsc.fetch_and_add(counter.at[0], 1, subcore_id=0)
        pltpu.sync_copy(x, out.at[lax.axis_index("sub")])

    scratch = [pltpu.SMEM((1,), np.int32)]
    run = on_subcores(kernel, shaped(2, 8, dtype=np.int32), X, scratch=scratch, count=2)
    assert verdict(run) == [("race", "error")] and "subcore_barrier" in run.findings[0].hint


def test_an_unwritten_output_is_blamed_on_no_core():
    def kernel(out, row):
        row[...] = jnp.zeros(8, np.int32)
        pltpu.sync_copy(row, out.at[lax.axis_index("sub")])

    run = on_subcores(kernel, shaped(4, 8, dtype=np.int32), scratch=[VECTOR], count=2)
    assert run.findings[0].message.startswith("out[2:4] is never written")


def test_a_pipelines_whole_block_is_named_for_its_array():
    def half(block):
        block[:8] = jnp.zeros(8, np.int32)

    def kernel(out):
        pltpu.emit_pipeline(half, grid=(1,), out_specs=pl.BlockSpec())(out)

    run = on_subcores(kernel, shaped(16, dtype=np.int32))
    assert run.findings[0].message.startswith("out block[8:16] ")


@pytest.mark.parametrize(("equal", "severity"), [(True, "warning"), (False, "error")])
def test_subcores_that_write_the_same_rows(equal, severity):
    def kernel(out, row):
        row[...] = jnp.full(8, (lax.axis_index("sub") == 3) * (not equal), np.int32)
        pltpu.sync_copy(row, out)

    assert verdict(on_subcores(kernel, X, scratch=[VECTOR], count=4)) == [("race", severity)]


@pytest.mark.parametrize(("kept", "severity"), [(1, "warning"), (2, "error")])
def test_a_spare_row_that_nothing_uses(kept, severity):
    def kernel(out, row):
        for n in range(2):
            row[...] = jnp.full(8, n * lax.axis_index("sub"), np.int32)
            pltpu.sync_copy(row, out.at[n])

    mesh = plsc.VectorSubcoreMesh(
        core_axis_name="core", subcore_axis_name="sub", num_cores=1, num_subcores=4
    )
    rows = jax.ShapeDtypeStruct((2, 8), np.int32)
    call = pl.kernel(kernel, out_type=rows, mesh=mesh, scratch_types=[VECTOR])
    run = lab.simulate(lambda: call()[:kept], topology="v6e:1x1")
    assert verdict(run) == [("race", severity)]
    assert run.findings[0].message.startswith("out[1] ")


@pytest.mark.parametrize("fault", [None, "other values", "no copy of its own", "no wait"])
def test_subcores_that_each_fill_shared_memory_and_read_it(fault):
    def kernel(x, out, shared, row, done):
        me = lax.axis_index("sub")
        copy = pltpu.make_async_copy(x.at[me * (fault == "other values")], shared, done)

        @pl.when((me == 0) | (fault != "no copy of its own"))
        def _():
            copy.start()
            if fault != "no wait":
                copy.wait()

        pltpu.sync_copy(shared, row)
        if fault == "no wait":
            copy.wait()
        pltpu.sync_copy(row, out.at[me])

    x, scratch = np.stack([X, -X]), [pltpu.VMEM_SHARED((8,), np.int32), VECTOR, DMA]
    run = on_subcores(kernel, x, x, scratch=scratch, count=2)
    assert {kind for kind, _ in verdict(run)} == {"race"} and run.ok == (fault is None)


@pytest.mark.parametrize(("step", "severity"), [(0, "warning"), (1, "error")])
def test_turns_of_a_parallel_loop_that_store_to_one_place(step, severity):
    def kernel(out, row):
        @plsc.parallel_loop(0, 4)
        def _(n):
            row[...] = jnp.full(8, n * step, np.int32)

        pltpu.sync_copy(row, out)

    assert verdict(on_subcores(kernel, X, scratch=[VECTOR])) == [("race", severity)]


def test_copies_that_are_taken_to_finish_in_order_are_a_warning():
    def kernel(x, out, first, second, done):
        copies = [pltpu.async_copy(x, row, done) for row in (first, second)]
        copies[0].wait()
        pltpu.sync_copy(first, out)
        copies[1].wait()

    run = on_subcores(kernel, X, X, scratch=[VECTOR, VECTOR, DMA])
    assert verdict(run) == [("race", "warning")] and "in order" in run.findings[0].message


@pytest.mark.parametrize("barrier", [True, False])
def test_a_scatter_is_taken_to_have_landed_by_the_next_barrier(barrier):
    def kernel(x, out, rows, shared):
        pltpu.sync_copy(x, rows)
        pltpu.sync_copy(rows, shared.at[7 - jnp.arange(8)])
        if barrier:
            plsc.subcore_barrier()
        pltpu.sync_copy(shared, out)

    x = counting(8, 8)
    run = on_subcores(
        kernel, x, x, scratch=[pltpu.VMEM(x.shape, x.dtype), pltpu.VMEM_SHARED(x.shape, x.dtype)]
    )
    assert verdict(run) == [("race", "warning")] * (not barrier) and (run.outputs == x[::-1]).all()


@needs(plsc, "SparseCorePushStreamWarning")
@pytest.mark.parametrize("fenced", [True, False])
def test_one_wait_fences_every_push_stream(fenced):
    def kernel(out, row):
        row[...] = jnp.arange(8)
        copies = [pltpu.async_copy(row, out.at[n], None) for n in range(3)]
        if fenced:
            copies[0].wait()

    run = on_subcores(kernel, shaped(3, 8, dtype=np.int32), scratch=[VECTOR])
    assert verdict(run) == [("unwaited-dma", "error")] * (not fenced)


def test_two_bodies_that_signal_each_other():
    def fn(x):
        vector = plsc.VectorSubcoreMesh(
            core_axis_name="core", subcore_axis_name="sub", num_cores=1, num_subcores=1
        )
        scalar = plsc.ScalarSubcoreMesh(axis_name="core", num_cores=1)

        def fetch(x, out, shared, ready):
            pltpu.sync_copy(x, shared)
            pl.semaphore_signal(ready, device_id={"sub": 0})

        def forward(x, out, shared, ready):
            pl.semaphore_wait(ready)
            pltpu.sync_copy(shared, out)

        scratch = [pltpu.VMEM_SHARED((8,), np.int32), REGULAR(()) @ vector]
        return pl.kernel([forward, fetch], x, mesh=[vector, scalar], scratch_types=scratch)(x)

    run = lab.simulate(fn, X, topology="tpu7x:1x1x1")
    assert run.findings == [] and (run.outputs == X).all()


def test_a_sparsecore_kernel_runs_beside_the_tensorcore():
    fn, args, topology = built("sparsecore/sc_beside_tensorcore")
    kernels = lab.simulate(fn, *args, topology=topology).trace.spans.query("kind == 'kernel'")
    start, end = (kernels.groupby("name")[column].max() for column in ("start_ns", "end_ns"))
    assert end["rectify"] < end["lookup"] <= start["multiply"]
    assert start["rectify"] > 20_000  # The launch holds up the TensorCore too.


@pytest.mark.parametrize("jax_first", [True, False])
def test_a_mesh_at_module_level(jax_first):
    imports = ["import pallas_lab as lab", "from jax.experimental.pallas import tpu_sc as plsc"]
    script = (
        "\n".join(imports[:: -1 if jax_first else 1])
        + """
assert plsc.VectorSubcoreMesh(core_axis_name="c", subcore_axis_name="s").size == 32
lab.Topology("v5p:2x2x1")
assert plsc.ScalarSubcoreMesh(axis_name="c").size == 4
"""
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_ref_that_names_no_memory_space_is_in_hbm():
    def fn(x):
        source, target = jax.new_ref(x), jax.new_ref(-x)
        mesh = plsc.ScalarSubcoreMesh(axis_name="core", num_cores=1)
        pl.kernel(lambda: pltpu.sync_copy(source, target), mesh=mesh)()
        return jax.freeze(target)

    assert lab.lint(fn, X, topology="v6e:1x1").findings == []
    np.testing.assert_array_equal(outputs(fn, X, topology="v6e:1x1"), X)


@pytest.mark.parametrize("awaited_first", [True, False])
def test_a_subcore_prefetches_into_the_tensorcores_vmem(awaited_first):
    def send(x, block, arrived, sent):
        pltpu.async_remote_copy(x, block, sent, arrived, device_id={"tc": 0}).wait_send()

    def use(x, block, arrived):
        copy = pltpu.make_async_copy(x, block, arrived)
        if awaited_first:
            copy.wait()
        block[...] += 1
        if not awaited_first:
            copy.wait()

    def fn(x):
        tensor = getattr(pltpu, "create_tensorcore_mesh", None) or pltpu.TensorCoreMesh
        tensor, x = tensor(axis_name="tc", num_cores=1), jax.new_ref(x)
        scalar = plsc.ScalarSubcoreMesh(axis_name="core", num_cores=1)
        results = pltpu.VMEM(x.shape, x.dtype) @ tensor, DMA(()) @ tensor
        block, arrived = pl.kernel(send, results, mesh=scalar, scratch_types=[DMA(())])(x)
        block = jax.new_ref(block, memory_space=pltpu.VMEM @ tensor)
        arrived = jax.new_ref(arrived, memory_space=pltpu.SEMAPHORE @ tensor)
        pl.kernel(use, mesh=tensor)(x, block, arrived)
        return jax.freeze(block)

    run = lab.simulate(fn, x := counting(8, 128), topology="v6e:1x1")
    assert set(verdict(run)) == (set() if awaited_first else {("race", "error")})
    assert not awaited_first or (run.outputs == x + 1).all()
