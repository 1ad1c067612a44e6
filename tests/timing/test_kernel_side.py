"""Whose time it is, what a summary claims, and when it gives advice."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from tests.building import DMA, TILE, ring, shaped, sharded
from tests.compiler.samples import blocked, double, line_of


def estimate(*args, **options):
    return lab.estimate(*args, compiler=False, **options)


@pytest.mark.parametrize("tool", [estimate, lab.simulate])
def test_each_line_is_charged_its_own_time(tool):
    def kernel(x, out, flag):
        product = jnp.dot(x[...], x[...])
        out[...] = product
        flag[0] = 1

    x = np.ones((1024, 1024), np.float32)
    run = tool(pl.pallas_call(kernel, x, scratch_shapes=[pltpu.SMEM((1,), jnp.int32)]), x)
    path = run.summary().critical_path
    by_line = path[path["kind"] == "compute"].groupby("line")["seconds"].sum()
    assert by_line[line_of(kernel, "jnp.dot")] > 0.75 * by_line.sum()
    assert path["seconds"].sum() == pytest.approx(run.estimated_seconds)


def compute_seconds(function, dtype, topology="v5e"):
    def kernel(x, out):
        pl.loop(0, 100)(lambda _: out.__setitem__(..., function(x[...]).astype(out.dtype)))

    x = shaped(1024, 1024, dtype=dtype)
    return estimate(pl.pallas_call(kernel, x), x, topology=topology).summary().compute_seconds


def test_int4_runs_at_twice_the_rate_of_int8():
    def product(x):
        return lax.dot(x, x, preferred_element_type=jnp.int32)

    ratio = compute_seconds(product, jnp.int8) / compute_seconds(product, jnp.int4)
    assert ratio == pytest.approx(2, rel=0.15)


def test_bfloat16_is_quicker_only_where_it_stays_packed():
    def polynomial(x):
        return (((x * x + x) * x + x) * x + x) * x + x

    for chip, is_packed in (("v5e", False), ("v6e", True)):
        narrow, wide = (compute_seconds(polynomial, t, chip) for t in (jnp.bfloat16, jnp.float32))
        assert (narrow < 0.6 * wide) == is_packed


def test_a_light_unit_hides_behind_a_busy_one():
    def product(x):
        return jnp.dot(x, x)

    alone = compute_seconds(product, jnp.float32)
    assert alone <= compute_seconds(lambda x: jnp.exp(product(x)), jnp.float32) < 1.02 * alone


def test_a_time_says_where_it_came_from():
    summary = estimate(*blocked(double, 8), topology="v6e").summary()
    assert summary.model == "counts" and "from counts" in dict(summary.rows())["Estimated time"]
    assert "On published v6e timings" in repr(summary)


def test_a_run_that_stopped_has_no_bound_and_no_total():
    def kernel(x, out, sem):
        out[...] = x[...]
        pl.semaphore_wait(sem)

    call = pl.pallas_call(kernel, TILE, scratch_shapes=[pltpu.SemaphoreType.REGULAR])
    for run in (estimate(call, TILE), estimate(*blocked(double, 8, steps=64), max_events=10)):
        summary = run.summary()
        assert (summary.bound, summary.total_seconds, summary.rows()) == ("", None, [])
        assert repr(summary) == "The run did not finish, so it has no estimated time."


def test_small_copies_that_saturate_hbm_get_no_advice():
    def kernel(x, out, buffer, sems):
        def each(step, action):
            for row in range(0, 2048, 256):
                rows, slot = pl.ds(row, 256), step % 2
                copy = pltpu.make_async_copy(x.at[step, rows], buffer.at[slot, rows], sems.at[slot])
                getattr(copy, action)()

        each(0, "start")

        @pl.loop(0, 16)
        def _(step):
            pl.when(step < 15)(lambda: each(step + 1, "start"))
            each(step, "wait")
            out[...] = buffer[step % 2, :8]

    scratch = [pltpu.VMEM((2, 2048, 128), jnp.float32), DMA((2,))]
    specs = [pl.BlockSpec(memory_space=pl.ANY)]
    call = pl.pallas_call(kernel, TILE, in_specs=specs, scratch_shapes=scratch)
    summary = estimate(call, shaped(16, 2048, 128), topology="v6e").summary()
    assert summary.bound == "memory" and not summary.warnings


def test_the_gain_that_advice_predicts_bounds_the_real_one():
    small, large = (estimate(*blocked(double, rows, steps=2**14 // rows)) for rows in (8, 2048))
    [advice] = small.summary().warnings
    gain = small.estimated_seconds - large.estimated_seconds
    assert advice.kind == "small-dma" and 0.7 < gain / advice.details["gain_seconds"] < 1.3


def test_lints_errors_are_warnings_of_an_estimate():
    def kernel(x, out):
        out[...] = jnp.sort(x[...])

    run = estimate(*blocked(kernel, 12))
    assert run.ok and [finding.kind for finding in run.findings] == ["compile-error"] * 2


def test_the_timeline_covers_a_last_signal():
    def kernel(x, out, sem):
        pl.semaphore_signal(sem, device_id=((lax.axis_index("x") + 2) % 4,))

    specs = {"in_specs": [pl.BlockSpec(memory_space=pl.ANY)]}
    specs["out_specs"] = specs["in_specs"][0]
    call = pl.pallas_call(kernel, TILE, scratch_shapes=[pltpu.SemaphoreType.REGULAR], **specs)
    trace = estimate(sharded(call, ring()), shaped(32, 128)).trace
    assert trace.semaphores["end_ns"].max() == trace._catalog["totals"]["end_ns"]
