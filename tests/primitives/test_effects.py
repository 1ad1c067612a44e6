import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import Primitive

import pallas_lab as lab
from pallas_lab.primitives import custom
from tests.building import (
    DMA,
    HBM,
    REGULAR,
    SMEM,
    TILE,
    call,
    kinds,
    normal,
    outputs,
    ring,
    shaped,
    sharded,
)


def test_prints_come_once_in_program_order_and_on_the_timeline(capsys):
    def kernel(out, scratch):
        pl.debug_print("step {}", pl.program_id(0))
        out[...] = jnp.where(False, scratch[...], 0)  # The garbage makes the simulator run again.
        pl.debug_print("done")

    fn = pl.pallas_call(kernel, TILE, grid=(2,), scratch_shapes=[pltpu.VMEM((8, 128), jnp.float32)])
    spans = lab.simulate(fn).raise_on_error().trace.spans
    expected = ["step 0", "done", "step 1", "done"]
    assert [line.strip() for line in capsys.readouterr().out.splitlines()] == expected
    assert [name.strip() for name in spans[spans["kind"] == "print"]["name"]] == expected


@pytest.mark.parametrize(
    ("value", "enabled", "expected"), [(1, True, []), (0, True, ["failed-check"]), (0, False, [])]
)
def test_debug_check(value, enabled, expected):
    def kernel(x, out):
        pl.debug_check(x[0] > 0, "must be positive")
        out[0] = x[0]

    fn = pl.pallas_call(kernel, shaped(1, dtype=jnp.int32), in_specs=[SMEM], out_specs=SMEM)
    with pl.enable_debug_checks(enabled):
        run = lab.simulate(fn, np.int32([value]))
    assert kinds(run) == expected and all("must be positive" in f.message for f in run.findings)


def test_a_delay_takes_its_time():
    def seconds(nanoseconds):
        def kernel(out):
            pl.delay(nanoseconds)
            out[...] = jnp.zeros_like(out)

        return lab.simulate(pl.pallas_call(kernel, TILE)).estimated_seconds

    assert seconds(50_000) - seconds(10_000) == pytest.approx(40e-6)


def test_check_nans_names_the_first_line_with_its_device_and_step():
    def kernel(x, out):
        made = jnp.log(x[...])
        out[...] = made * 2

    block, x = pl.BlockSpec((8, 128), lambda i: (i, 0)), np.ones((64, 128), np.float32)
    x[40] = -1
    fn = sharded(
        pl.pallas_call(kernel, shaped(16, 128), grid=(2,), in_specs=[block], out_specs=block),
        ring(),
    )
    (finding,) = lab.simulate(fn, x, check_nans=True).findings
    assert (finding.kind, finding.devices) == ("nan", ("x=2",))
    assert finding.locations[0].source == "made = jnp.log(x[...])"
    assert "grid step 1" in finding.locations[0].note
    assert lab.simulate(fn, x).ok and lab.simulate(fn, abs(x), check_nans=True).ok


def _polling(signals):
    def kernel(x, out, semaphore):
        pl.semaphore_signal(semaphore, signals, device_id=((lax.axis_index("x") + 1) % 4,))
        turns = lax.while_loop(lambda _: pl.semaphore_read(semaphore) < 2, lambda n: n + 1, 0)
        pl.semaphore_wait(semaphore, 2)
        out[...] = x[...] + turns

    return sharded(pl.pallas_call(kernel, TILE, scratch_shapes=[REGULAR]), ring())


def test_a_polling_loop_ends_with_a_warning():
    run = lab.simulate(_polling(2), normal(32, 128))
    assert run.ok and kinds(run) == ["schedule-dependent"]


def test_polling_for_what_never_comes_is_a_limit():
    run = lab.simulate(_polling(1), normal(32, 128), max_steps=500)
    assert kinds(run)[0] == "limit" and "polls" in run.findings[0].hint


def test_a_wait_that_does_not_decrement():
    def kernel(out, semaphore):
        pl.semaphore_signal(semaphore, 3)
        pl.semaphore_wait(semaphore, 2, decrement=False)
        out[0] = pl.semaphore_read(semaphore)
        pl.semaphore_wait(semaphore, 3)

    assert call(kernel, shaped(1, dtype=jnp.int32), out_specs=SMEM, scratch_shapes=[REGULAR]) == 3


@pytest.mark.parametrize("waits", [True, False])
def test_a_dma_that_one_kernel_starts_and_the_next_awaits(waits):
    def start(x, kept, out, semaphore):
        pltpu.make_async_copy(x, out, semaphore).start()

    def finish(x, out, semaphore, result):
        if waits:
            pltpu.make_async_copy(x, out, semaphore).wait()

    def fn(x):
        counter = pl.BlockSpec(memory_space=pltpu.SEMAPHORE)
        x, out, semaphore = pl.pallas_call(
            start,
            (TILE, TILE, DMA(())),
            in_specs=[HBM],
            out_specs=(HBM, HBM, counter),
            input_output_aliases={0: 0},
        )(x)
        return pl.pallas_call(
            finish, TILE, in_specs=[HBM, HBM, counter], out_specs=HBM, input_output_aliases={1: 0}
        )(x, out, semaphore)

    x = normal(8, 128)
    run = lab.simulate(fn, x)
    assert kinds(run) == ([] if waits else ["unwaited-dma"])
    np.testing.assert_array_equal(run.outputs, x)


def test_a_primitive_of_the_users_own(monkeypatch):
    monkeypatch.setattr(custom, "REGISTERED", {})
    scale = Primitive("scale")
    scale.def_abstract_eval(lambda x, by: x)

    def kernel(x, out):
        out[...] = scale.bind(x[...], by=3)

    fn, x = pl.pallas_call(kernel, TILE), normal(8, 128)
    (finding,) = lab.simulate(fn, x).findings
    assert finding.kind == "unsupported" and "register_primitive" in finding.hint
    assert "scale.bind" in finding.locations[0].source
    lab.register_primitive(scale, lambda x, by: x * by)
    np.testing.assert_array_equal(outputs(fn, x), 3 * x)
    lab.register_primitive("scale", lambda x, by: x[0])
    with pytest.raises(lab.PallasLabError, match="gave the shapes"):
        lab.simulate(fn, x)


def test_named_scopes_are_spans():
    def kernel(x, out):
        with jax.named_scope("square"):
            out[...] = x[...] * x[...]

    spans = lab.simulate(pl.pallas_call(kernel, TILE), normal(8, 128)).trace.spans
    assert spans[spans["kind"] == "scope"]["name"].tolist() == ["square"]


@pytest.mark.parametrize(
    ("awaited", "expected"), [(2, []), (1, ["semaphore-leak", "race"]), (3, ["deadlock"])]
)
def test_a_dma_gives_a_regular_semaphore_one_signal(awaited, expected):
    def kernel(x, out, staged, done):
        for half in (pl.ds(0, 4), pl.ds(4, 4)):
            pltpu.make_async_copy(x.at[half], staged.at[half], done).start()
        pl.semaphore_wait(done, awaited)
        out[...] = staged[...]

    scratch = [pltpu.VMEM((8, 128), jnp.float32), REGULAR]
    fn = pl.pallas_call(kernel, TILE, in_specs=[HBM], scratch_shapes=scratch)
    run = lab.simulate(fn, normal(8, 128))
    assert kinds(run) == expected
    assert run.trace.semaphores["semaphore"].eq("done").any()
