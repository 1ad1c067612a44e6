"""A few published measurements; benchmarks/timing.py has them all, with their sources."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from tests.building import DMA, SMEM, TILE, built, ring, shaped, sharded


def matmul(size, bm, bk, bn):
    def kernel(x, y, out, total):
        pl.when(pl.program_id(2) == 0)(lambda: total.__setitem__(..., jnp.zeros_like(total)))
        total[...] += jnp.dot(x[...], y[...], preferred_element_type=jnp.float32)

        @pl.when(pl.program_id(2) == size // bk - 1)
        def _():
            out[...] = total[...].astype(out.dtype)

    x = shaped(size, size, dtype=jnp.bfloat16)
    blocks = [
        pl.BlockSpec((bm, bk), lambda i, j, k: (i, k)),
        pl.BlockSpec((bk, bn), lambda i, j, k: (k, j)),
    ]
    result, scratch = (
        pl.BlockSpec((bm, bn), lambda i, j, k: (i, j)),
        [pltpu.VMEM((bm, bn), jnp.float32)],
    )
    grid = size // bm, size // bn, size // bk
    return (
        pl.pallas_call(
            kernel, x, grid=grid, in_specs=blocks, out_specs=result, scratch_shapes=scratch
        ),
        x,
        x,
    )


@pytest.mark.parametrize("compiler", [False, pytest.param(True, marks=pytest.mark.libtpu)])
@pytest.mark.parametrize(
    ("blocks", "measured", "bound"),
    [((128, 128, 128), 11.666e-3, None), ((512, 1024, 1024), 0.784e-3, "compute")],
)
def test_matmuls_on_v5e(blocks, measured, bound, compiler):
    run = lab.estimate(*matmul(4096, *blocks), compiler=compiler)
    assert run.estimated_seconds == pytest.approx(measured, rel=0.2) and run.outputs is None
    assert run.summary().flops == 2 * 4096**3 and bound in (None, run.summary().bound)


@pytest.mark.parametrize("chip", ["v6e", "tpu7x"])
def test_large_blocks_keep_every_mxu_busy(chip):
    run = lab.estimate(*matmul(8192, 1024, 1024, 1024), topology=chip).raise_on_error()
    assert 0.6 < run.summary().flops_fraction <= 1


def test_a_core_that_often_waits_for_its_blocks_is_not_bound_by_compute():
    summary = lab.estimate(*matmul(2048, 256, 256, 256), compiler=False).summary()
    assert summary.bound in ("latency", "memory")


def exchange(topology, order, offsets, rows=2048):
    """Each device sends 1 MiB, or so many rows, to the devices at these offsets in the ring."""
    tpu = lab.Topology(topology)

    def kernel(x, out, data, sems):
        peers = [((lax.axis_index("x") + offset) % len(order),) for offset in offsets]
        copies = [
            pltpu.async_remote_copy(data.at[0], data.at[n], sems.at[0, n], sems.at[1, n], peer)
            for n, peer in enumerate(peers, 1)
        ]
        for copy in copies:
            copy.wait()

    scratch = [pltpu.VMEM((4, rows, 128), jnp.float32), DMA((2, 4))]
    mesh = tpu.mesh({"x": len(order)}, devices=[tpu.devices[n] for n in order])
    fn = sharded(pl.pallas_call(kernel, TILE, scratch_shapes=scratch), mesh)
    return lab.estimate(fn, shaped(8 * len(order), 128), compiler=False)


@pytest.mark.parametrize(("offsets", "cycles"), [((1, 2, 3), 77994), ((1, 3, 2), 55030)])
def test_a_turning_flow_holds_its_first_link(offsets, cycles):
    run = exchange("v4:2x2x1", (0, 1, 3, 2), offsets)
    assert run.estimated_seconds == pytest.approx(cycles / 1.05e9, rel=0.1)


def test_flows_all_round_a_wrapping_axis_share_its_links():
    near, far = (exchange("v5e:16x16", range(16), [offset]) for offset in (-1, -3))
    assert 2.2 < far.estimated_seconds / near.estimated_seconds < 3.2


def test_a_ring_that_is_not_physical_gets_a_better_order():
    tangled, small = (exchange("v4:2x2x1", (0, 2, 1, 3), [1], rows) for rows in (2048, 8))
    (warning,) = small.summary().warnings
    order = eval(warning.hint.partition(" in ")[2].removesuffix("])."))
    better = exchange("v4:2x2x1", order, [1])
    gain = small.estimated_seconds - exchange("v4:2x2x1", order, [1], 8).estimated_seconds
    assert gain <= warning.details["gain_seconds"] < 2 * gain
    # One more hop is nothing beside 1 MiB on a link.
    assert (
        not tangled.summary().warnings
        and tangled.estimated_seconds < 1.05 * better.estimated_seconds
    )
    assert warning.kind == "ring-not-physical" and not better.summary().warnings
    assert (
        better.summary().bound == "network" and better.summary().busiest_link.size_bytes == 1 << 20
    )
    comparison = lab.compare(tangled, better)
    assert (
        comparison.speedup > 1 and "faster" in repr(comparison) and len(comparison.plot().axes) == 2
    )


@pytest.mark.parametrize("works", [False, True])
def test_a_remote_copy_awaited_at_once_is_warned_of_if_work_could_hide_it(works):
    def kernel(x, out, data, sems):
        right = ((lax.axis_index("x") + 1) % 4,)
        for _ in range(4):
            pltpu.async_remote_copy(x, out, sems.at[0], sems.at[1], right).wait()
            if works:
                data[...] = jnp.exp(data[...])

    scratch = [pltpu.VMEM((8192, 128), jnp.float32), DMA((2,))]
    fn = sharded(pl.pallas_call(kernel, TILE, scratch_shapes=scratch), ring())
    warnings = lab.estimate(fn, shaped(32, 128), compiler=False).summary().warnings
    assert ("copy-awaited-at-once" in [warning.kind for warning in warnings]) == works


def test_small_copies_awaited_at_once_are_warned_of():
    def kernel(x, out):
        @pl.loop(0, 8)
        def _(n):
            pltpu.sync_copy(x.at[n], out)

    fn = pl.pallas_call(kernel, TILE, in_specs=[pl.BlockSpec(memory_space=pl.ANY)])
    summary = lab.estimate(fn, shaped(8, 8, 128), compiler=False).summary()
    assert {w.kind for w in summary.warnings} == {"copy-awaited-at-once", "small-dma"}
    assert all("The model predicts a gain of up to" in w.message for w in summary.warnings)
    assert summary.bound == "latency" and summary.critical_path["kind"][0] == "dma wait"
    assert summary.critical_path["seconds"].sum() == pytest.approx(summary.total_seconds)
    assert summary.compute_seconds + summary.exposed_dma_seconds == pytest.approx(
        summary.total_seconds
    )


@pytest.mark.parametrize(
    "name",
    ["correct/block_sparse_matmul", "correct/allreduce_2d_mesh", "production/grouped_matmul"],
)
def test_an_estimate_is_close_to_the_simulations_own(name):
    fn, args, topology = built(name)
    simulated = lab.simulate(fn, *args, topology=topology)
    estimated = lab.estimate(fn, *args, topology=topology, compiler=False)
    assert estimated.estimated_seconds == pytest.approx(simulated.estimated_seconds, rel=0.02)
    assert len(estimated.trace.dmas) == len(simulated.trace.dmas)


def test_an_argument_that_steers_must_be_a_value():
    def kernel(turns, x, out):
        pl.loop(0, turns[0])(lambda _: out.__setitem__(..., jnp.exp(x[...])))

    def fn(turns, x):
        return pl.pallas_call(kernel, TILE, in_specs=[SMEM, pl.BlockSpec()])(turns, x)

    with pytest.raises(lab.PallasLabError, match="Argument turns steers"):
        lab.estimate(fn, shaped(1, dtype=jnp.int32), TILE)
    few, many = (lab.estimate(fn, np.int32([n]), TILE).estimated_seconds for n in (1, 10_000))
    assert many > 3 * few


def test_what_the_compiler_rejects_is_a_finding():
    run = lab.estimate(*matmul(8192, 4096, 4096, 4096))
    [finding] = run.findings
    assert finding.kind == "compile-error" and "needs 256 MiB of VMEM" in finding.message
    assert "No limit is enough" in run.findings[0].hint
