"""A replay that leaves grid steps out shows the same values as one that runs them all."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from pallas_lab.stepping import tape
from pallas_lab.stepping.stepper import Position
from tests.building import normal, shaped, simulated

TILE = pltpu.VMEM((8, 128), np.float32)


def shortened_replays(run, samples=25):
    """Compares the two at positions all through the run, and counts those with a shortcut."""
    inspector, count = run._inspector, 0
    stepper = inspector.stepper
    for core, path in enumerate(stepper.paths):
        for time in range(0, len(path.points), len(path.points) // samples + 1):
            short = stepper._replay_around(Position(core, time))
            inspector.run_with(full := tape.Window(stepper.code, core, time, has_late_copies=False))
            count += short._has_skipped
            assert short.covers(core, time)
            for now in {short.first, time, min(short.last, len(path.points) - 1)}:
                for _, var in stepper.point(Position(core, now)).variables():
                    if var.dtype is not None and var.value is None:
                        np.testing.assert_equal(short.value(var, now), full.value(var, now))
    return count


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(tape, "_WINDOW_POINTS", 6)


def row_sums(resets, rows=slice(None)):
    def kernel(x, out, total):
        @pl.when(resets(pl.program_id(0), pl.program_id(1)))
        def _():
            total[rows] = jnp.zeros_like(total[rows])

        total[...] += x[...]
        out[...] = total[...]

    def first_step(x, out, total):
        @pl.when(pl.program_id(0) + pl.program_id(1) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        kernel(x, out, total)

    return pl.pallas_call(
        first_step,
        shaped(64, 128),
        grid=(8, 3),
        in_specs=[pl.BlockSpec((8, 128), lambda i, j: (i, j))],
        out_specs=pl.BlockSpec((8, 128), lambda i, j: (i, 0)),
        scratch_shapes=[TILE],
    )


@pytest.mark.parametrize(
    ("call", "starts_afresh"),
    [
        (row_sums(lambda i, j: j == 0), True),
        (row_sums(lambda i, j: (j == 0) & (i % 3 == 0)), True),
        (row_sums(lambda i, j: j < 0), False),
        (row_sums(lambda i, j: j == 0, slice(4)), False),
    ],
    ids=["each block", "every third", "never", "half of the rows"],
)
def test_a_sum_that_is_reset(call, starts_afresh):
    assert bool(shortened_replays(lab.simulate(call, normal(64, 384)))) == starts_afresh


def test_a_second_kernel_sees_all_of_the_first_ones_output():
    call = row_sums(lambda i, j: j == 0)
    assert shortened_replays(lab.simulate(lambda x: call(jnp.tile(call(x), 3)), normal(64, 384)))


def test_random_bits_depend_on_every_earlier_step():
    def kernel(out):
        @pl.when(pl.program_id(0) == 0)
        def _():
            pltpu.prng_seed(1)

        out[...] = pltpu.prng_random_bits(out.shape).astype(np.float32)

    rows = pl.BlockSpec((8, 128), lambda i: (i, 0))
    call = pl.pallas_call(kernel, shaped(128, 128), grid=(16,), out_specs=rows)
    assert not shortened_replays(lab.simulate(call))


@pytest.mark.parametrize("name", ["speed/tiled_matmul", "production/flash_attention"])
def test_known_kernels(name):
    assert shortened_replays(simulated(name), samples=4)
