"""Every known race can be shown going the other way."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from tests.building import DMA, HBM, TILE, case, case_names, normal, simulated

RACY = [name for name in case_names("faulty") if "race" in str(case(name).EXPECT)]


def times_of(run, moment):
    """When an access happens, or a DMA starts and ends."""
    tables = run.trace._everything()[1]
    for table in (tables["dmas"], tables["accesses"]):
        rows = (table["lane"] == moment["lane"]) & (table["event"] == moment["event"])
        if rows.any():
            return table["start_ns"][rows][0], table.get("end_ns", table["start_ns"])[rows][0]


@pytest.mark.parametrize("name", RACY)
def test_a_witness_changes_the_outputs(name):
    run = simulated(name)
    races = [finding for finding in run.findings if finding.kind == "race"]
    assert races
    changes = []
    for race in races:
        witness = run.witness(race)
        assert not witness.ok and witness.estimated_seconds is None
        assert witness.findings[0].locations == race.locations
        assert all(times_of(witness, one) for one in witness.findings[0].details["moments"])
        pairs = zip(*map(jax.tree.leaves, (run.outputs, witness.outputs)), strict=True)
        changes.append(any(not np.array_equal(a, b, equal_nan=True) for a, b in pairs))
        assert changes[-1] == ("elements of output" in witness.findings[0].message)
    assert changes[0] or run.outputs is None


def test_a_slow_core_is_overwritten_and_the_timeline_shows_it():
    run = simulated("faulty/allreduce_run_ahead")
    witness = run.witness(run.findings[0])
    (delay,) = witness.trace.spans.query("kind == 'delay'").itertuples()
    first, second = sorted(times_of(witness, m) for m in witness.findings[0].details["moments"])
    assert first[1] < delay.end_ns <= second[0]


def early_read(x, rows):
    def kernel(x_ref, o_ref, large, small, sem):
        large[...] = jnp.zeros_like(large)
        copies = [pltpu.async_copy(x_ref, large, sem), pltpu.async_copy(x_ref.at[0], small, sem)]
        copies[0].wait()
        seen = large[rows]
        copies[1].wait()
        o_ref[...] = seen

    scratch = [pltpu.VMEM(x.shape, x.dtype), pltpu.VMEM(x.shape[1:], x.dtype), DMA]
    return lab.simulate(pl.pallas_call(kernel, TILE, in_specs=[HBM], scratch_shapes=scratch), x)


@pytest.mark.parametrize("rows", range(3))
def test_whichever_part_of_a_copy_is_read_may_be_the_part_that_is_missing(rows):
    x = normal(3, 8, 128)
    run = early_read(x, rows)
    np.testing.assert_array_equal(run.outputs, x[rows])
    witness = run.witness(run.findings[0])
    assert (witness.outputs == 0).any()
    np.testing.assert_array_equal(witness.values("seen")[0].array, witness.outputs)
    assert witness.trace.semaphores.value.min() >= 0


def test_equal_values_leave_the_outputs_and_it_says_so():
    run = early_read(np.zeros((3, 8, 128), np.float32), 0)
    witness = run.witness(run.findings[0])
    assert "outputs stay the same" in witness.findings[0].message
    with pytest.raises(lab.PallasLabError, match="witness already"):
        witness.witness(witness.findings[0])
    with pytest.raises(lab.PallasLabError, match="no estimated time"):
        witness.summary()


def test_what_has_no_witness_says_why(tmp_path):
    run = simulated("faulty/receive_before_send")
    with pytest.raises(lab.PallasLabError, match="Only a race"):
        run.witness(run.findings[0])
    racy = simulated("faulty/allreduce_run_ahead")
    with pytest.raises(lab.PallasLabError, match="one of this run's findings"):
        run.witness(racy.findings[0])
    racy.save(tmp_path / "race.plrun")
    saved = lab.load(tmp_path / "race.plrun")
    with pytest.raises(lab.PallasLabError, match="A saved run"):
        saved.witness(saved.findings[0])


def test_a_slow_copy_shows_the_values_that_it_brings():
    def kernel(x, out, buffer, done):
        copy = pltpu.async_copy(x, buffer, done)
        out[...] = buffer[...]
        copy.wait()

    x, scratch = normal(8, 128), [pltpu.VMEM(TILE.shape, TILE.dtype), DMA]
    run = lab.simulate(pl.pallas_call(kernel, TILE, in_specs=[HBM], scratch_shapes=scratch), x)
    witness = run.witness(run.findings[0])
    write, read = ((one["lane"], one["event"]) for one in witness.findings[0].details["moments"])
    values = witness._values([write, read])
    np.testing.assert_array_equal(values[write], x)
    assert np.isnan(values[read]).all()
