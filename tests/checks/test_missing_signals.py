"""A deadlock names who should have signalled."""

import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from tests.building import DMA, TILE, normal, ring, sharded, simulated


def deadlock(kernel):
    call = pl.pallas_call(kernel, TILE, scratch_shapes=[DMA, DMA])
    run = lab.simulate(sharded(call, ring()), normal(32, 128))
    return next(finding for finding in run.findings if finding.kind == "deadlock")


@pytest.mark.parametrize("awaits_send", [False, True])
def test_a_skipped_send_names_the_device_the_line_and_the_condition(awaits_send):
    def kernel(x_ref, o_ref, sent, received):
        me = lax.axis_index("x")
        copy = pltpu.make_async_remote_copy(x_ref, o_ref, sent, received, ((me + 1) % 4,))

        @pl.when(me != 2)
        def _():
            copy.start()

        copy.wait() if awaits_send else copy.wait_recv()

    finding = deadlock(kernel)
    assert "skipped by x=2: `copy.start()` is under `@pl.when(me != 2)`" in finding.message
    assert [place.source for place in finding.locations[-2:]] == [
        "copy.start()",
        "@pl.when(me != 2)",
    ]


def test_a_wrong_neighbour_names_the_copy_that_went_elsewhere():
    def kernel(x_ref, o_ref, sent, received):
        me = lax.axis_index("x")
        right = lax.select(me == 1, me - 1, (me + 1) % 4)
        pltpu.async_remote_copy(x_ref, o_ref, sent, received, (right,)).wait()

    finding = deadlock(kernel)
    assert finding.message.startswith("x=2 waits")
    assert "The copy from x=1 went to x=0 instead" in finding.message
    (finding, *_) = simulated("faulty/wrong_neighbor_2d_mesh").findings
    assert finding.message.startswith("x=1,y=0 waits")
    assert "The copy from x=1,y=1 went to x=0,y=0 instead" in finding.message


def test_a_fetch_that_is_skipped_in_one_grid_step():
    (finding,) = simulated("faulty/wait_for_skipped_fetch").findings
    assert "skipped by the core: `pl.when(lengths_ref[i] > 0)(fetch.start)" in finding.message


@pytest.mark.parametrize("name", ["wait_larger_than_copy", "barrier_waits_for_two"])
def test_nobody_is_blamed_where_every_signal_arrived(name):
    assert simulated(f"faulty/{name}").findings[0].details["should_signal"] == []
