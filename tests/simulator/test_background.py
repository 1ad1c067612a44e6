"""Blocks that other threads compute, which must never show."""

import random
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from pallas_lab.primitives import fusion, overlapping
from pallas_lab.record.events import Store
from pallas_lab.simulator import background
from tests.building import fast_and_plain, kinds, normal, ring, shaped, sharded


@pytest.fixture(autouse=True)
def tasks(monkeypatch):
    """Makes small kernels count as large, and fails a test in which no other thread worked."""
    monkeypatch.setattr(overlapping, "_STEP_PRODUCTS", range(1, 1 << 32))
    monkeypatch.setattr(overlapping, "_LEAST_PRODUCTS", 1)
    monkeypatch.setattr(background, "_MOST_DUE_TASKS", 4)
    started, start = [], background.Background.start

    def noting(self, *arguments):
        started.append(self)
        return start(self, *arguments)

    monkeypatch.setattr(background.Background, "start", noting)
    yield started
    assert started
    assert not [thread for thread in threading.enumerate() if "pallas-lab_" in thread.name]


def whole_numbers(*shape, seed=0):
    """Their products add up exactly, in any order."""
    return np.round(2 * normal(*shape, seed=seed))


def accumulating(x, y, out, total):
    @pl.when(pl.program_id(2) == 0)
    def _():
        total[...] = jnp.zeros_like(total)

    product = total[...] + x[...] @ y[...]
    total[...] = product

    @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
    def _():
        out[...] = total[...]


def in_the_output(x, y, out, total):
    before = lax.cond(pl.program_id(2) == 0, lambda: jnp.zeros_like(out), lambda: out[...])
    out[...] = before + x[...] @ y[...]


def carrying(x, y, out, total):
    def add(n, so_far):
        return so_far + jnp.where(n == 1, x[...] @ y[...], 0)

    first = jnp.where(pl.program_id(2) == 0, 0, total[...])
    total[...] = lax.fori_loop(0, 2 + pl.program_id(0) % 2, add, first)
    out[...] = jnp.concatenate([total[:4], total[4:]])


def never_zeroed(x, y, out, total):
    total[...] += x[...] @ y[...]
    out[...] = total[...]


def matmul(kernel, rows=32, semantics=None, place=lambda i, j, k: (i, j)):
    fn = pl.pallas_call(
        lambda *refs: kernel(*refs),
        shaped(rows, 256),
        grid=(pl.cdiv(rows, 8), 2, 3),
        in_specs=[
            pl.BlockSpec((8, 128), lambda i, j, k: (i, k)),
            pl.BlockSpec((128, 128), lambda i, j, k: (k, j)),
        ],
        out_specs=pl.BlockSpec((8, 128), place),
        scratch_shapes=[pltpu.VMEM((8, 128), jnp.float32)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
    )
    return fn, whole_numbers(rows, 384), whole_numbers(384, 256, seed=1)


def agreeing(fn, *args, **options):
    fast, plain = fast_and_plain(fn, *args, **options)
    assert str(fast.findings) == str(plain.findings)
    np.testing.assert_array_equal(fast.outputs, plain.outputs)
    assert fast.trace.dmas.equals(plain.trace.dmas)
    return fast


@pytest.mark.parametrize("kernel", [accumulating, in_the_output, carrying])
@pytest.mark.parametrize("rows", [32, 37])
@pytest.mark.parametrize("topology", ["v5e:1x1", "v5p:1x1x1"])
def test_a_matmul(kernel, rows, topology):
    fn, x, y = matmul(kernel, rows, ("parallel", "parallel", "arbitrary"))
    run = agreeing(fn, x, y, topology=topology)
    np.testing.assert_array_equal(run.raise_on_error().outputs, x @ y)


@pytest.mark.parametrize("seed", range(8))
def test_stores_and_loads_in_any_order(seed):
    def kernel(x, y, out, total):
        rng, refs = random.Random(seed), [out, total]
        total[...] = jnp.ones_like(total)
        out[...] = x[...] @ y[...]
        values = [x[...]]
        for _ in range(8):
            ref, value = rng.choice(refs), rng.choice(values)
            ref[...] = rng.choice([value, value + 1, ref[...] - value])
            ref = rng.choice(refs)
            values.append(ref[...] if rng.random() < 0.7 else value + ref[2:3])
        out[...] += total[...] + values[-1]

    assert agreeing(*matmul(kernel)).ok


def storing_twice(x, y, out, total):
    total[...] = x[...] @ y[...]
    total[...] *= 2
    out[...] = total[...] + 1


def test_a_step_is_one_task_however_often_it_stores(tasks):
    lab.simulate(*matmul(storing_twice)).raise_on_error()
    assert len(tasks) == 4 * 2 * 3


def test_the_debugger_sees_each_store():
    fn, x, y = matmul(storing_twice)
    run, product = lab.simulate(fn, x, y), x[:8, :128] @ y[:128, :128]
    events = run._inspector.record.cores[0].events
    stamps = [(0, n) for n, event in enumerate(events) if isinstance(event, Store)][:3]
    stored = run._inspector.event_values(stamps)
    expected = [product, 2 * product, 2 * product + 1]
    np.testing.assert_array_equal([stored[stamp] for stamp in stamps], expected)
    held = [value.array for value in run.values("total", step=(0, 0, 0))]
    np.testing.assert_array_equal(held, expected[:2])


def test_on_several_chips():
    fn, x, y = matmul(accumulating)
    run = agreeing(sharded(fn, ring(2)), np.concatenate([x, -x]), np.concatenate([y, 2 * y]))
    np.testing.assert_array_equal(run.outputs, np.concatenate([x @ y, -2 * x @ y]))


def test_with_64_bit_types():
    fn, x, y = matmul(accumulating)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(agreeing(fn, x, y).outputs, x @ y)


def test_a_read_of_unwritten_memory_is_found():
    assert "uninitialized-read" in kinds(agreeing(*matmul(never_zeroed)))


@pytest.mark.parametrize("place", [lambda i, j, k: (i % 2, j), lambda i, j, k: (i, k % 2)])
def test_an_output_block_that_is_visited_again_is_found(place):
    assert not agreeing(*matmul(in_the_output, place=place)).ok


def test_the_first_nan_is_found():
    fn, x, y = matmul(accumulating)
    x[20, 300], y[300] = np.inf, 0
    assert "nan" in kinds(agreeing(fn, x, y, check_nans=True))


def test_the_debugger_sees_every_value():
    fn, x, y = matmul(accumulating)
    (value,) = lab.simulate(fn, x, y).values("product", step=(2, 1, 1))
    np.testing.assert_array_equal(value.array, x[16:24, :256] @ y[:256, 128:])


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("where", [(fusion.Fused, "run"), (background.Background, "wait_until")])
def test_a_failure_ends_the_run_and_leaves_the_next_whole(where, failure, monkeypatch):
    def fail(*_):
        raise failure

    fn, x, y = matmul(accumulating)
    with monkeypatch.context() as patches, pytest.raises(failure):
        patches.setattr(*where, fail)
        lab.simulate(fn, x, y)
    np.testing.assert_array_equal(lab.simulate(fn, x, y).outputs, x @ y)
