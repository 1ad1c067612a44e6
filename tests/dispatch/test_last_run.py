"""A rerun may reuse the last run's analysis, but only if it recorded the same events."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from pallas_lab.checks import evidence
from tests.building import DMA, HBM, SMEM, TILE, kinds, normal, simulated


def kernel(slot, x, out, slots, done):
    slots[...] = jnp.zeros_like(slots)
    copy = pltpu.async_copy(x, slots.at[slot[0]], done)
    early = slots[0]
    copy.wait()
    out[...] = early + slots[slot[0]]


def fetch_into(slot, x):
    scratch = [pltpu.VMEM((3, 8, 128), jnp.float32), DMA]
    return pl.pallas_call(kernel, TILE, in_specs=[SMEM, HBM], scratch_shapes=scratch)(slot, x)


def run(slot, seed=0):
    return lab.simulate(fetch_into, np.int32([slot]), normal(8, 128, seed=seed))


def test_new_values_are_computed_without_a_new_analysis(monkeypatch):
    first = run(1)
    first.trace.dmas["size_bytes"] = 0
    monkeypatch.setattr(evidence, "Ordering", None)
    second = run(1, seed=1)
    np.testing.assert_array_equal(second.outputs, normal(8, 128, seed=1))
    assert second.ok and second.trace.dmas["size_bytes"].max() == 4096


def test_values_that_steer_get_their_own_verdict_and_timeline():
    runs = [run(slot) for slot in (1, 2, 0, 0, 1)]
    assert [kinds(each) for each in runs] == [[], [], ["race"], ["race"], []]
    assert "slots[1]" in set(runs[0].trace.dmas["target"]) - set(runs[1].trace.dmas["target"])


@pytest.mark.parametrize("name", ["correct/allreduce_2d_mesh", "correct/megacore_matmul"])
def test_a_rerun_has_the_same_trace(name):
    first, second = simulated(name), simulated(name)
    assert first.trace.dmas.equals(second.trace.dmas) and second.ok


def test_another_dma_order_is_checked_anew():
    name = "faulty/shared_semaphore_large_first"
    assert simulated(name, dma_order="fifo").ok and kinds(simulated(name)) == ["race"]
