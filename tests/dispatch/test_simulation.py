import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from pallas_lab.dispatch import progress
from tests.building import SMEM, TILE, kinds, normal, outputs, shaped, simulated


def add_one(x, out):
    out[...] = x[...] + 1


ADD_ONE = pl.pallas_call(add_one, TILE)


def test_pytrees_scalars_and_several_kernels():
    def fn(tree, count):
        looped = lax.fori_loop(0, count, lambda _, x: ADD_ONE(x), tree["x"])
        return {"sum": looped.sum(), "both": (lax.cond(count > 2, ADD_ONE, jnp.abs, looped), None)}

    found = outputs(fn, {"x": np.zeros((8, 128))}, 3)
    assert found["sum"] == 3 * 1024 and found["both"][1] is None
    assert found["both"][0].dtype == np.float32 and (found["both"][0] == 4).all()


def test_an_aliased_input_is_not_modified():
    x = normal(8, 128)
    found = outputs(pl.pallas_call(add_one, TILE, input_output_aliases={0: 0}), x)
    np.testing.assert_array_equal(x, normal(8, 128))
    np.testing.assert_array_equal(found, x + 1)


@pytest.mark.parametrize("interpret", [True, pltpu.InterpretParams()])
def test_interpret_is_ignored(interpret):
    run = lab.simulate(pl.pallas_call(add_one, TILE, interpret=interpret), normal(8, 128))
    assert len(run.trace.dmas) == 2 and run.target == "simulator"


def test_an_endless_loop_is_a_limit_on_its_line():
    def kernel(out):
        out[0] = lax.while_loop(lambda n: n != 1, lambda n: n + 2, 0)

    run = lab.simulate(pl.pallas_call(kernel, shaped(1, dtype=jnp.int32), out_specs=SMEM))
    assert kinds(run) == ["limit"] and run.outputs is None and run.estimated_seconds is None
    assert (
        "while_loop" in run.findings[0].locations[0].source and "max_steps" in run.findings[0].hint
    )


@pytest.mark.parametrize("steps", [300, 10**9])
def test_too_many_events_are_a_limit(steps):
    run = lab.simulate(pl.pallas_call(add_one, TILE, grid=(steps,)), normal(8, 128), max_events=400)
    assert kinds(run) == ["limit"] and "max_events" in run.findings[0].hint


def test_a_deadlocked_run_has_its_trace():
    run = simulated("faulty/barrier_waits_for_two")
    assert kinds(run) == ["deadlock"] and len(run.trace.semaphores) > 0
    assert "blocked" in set(run.trace.spans["kind"])
    with pytest.raises(lab.KernelError, match="deadlock"):
        run.raise_on_error()


def test_an_interrupt_leaves_the_next_run_working(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(progress.Progress, "__call__", interrupt)
        simulated("speed/streamed_add")
    assert gc.isenabled() and simulated("speed/streamed_add").ok
    assert jax.jit(jnp.negative)(1.0) == -1 and jax.sharding.get_abstract_mesh().empty


def test_a_run_that_lasts_shows_a_progress_bar(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", float("inf"))
    simulated("speed/tiled_matmul")
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 0)
    simulated("speed/tiled_matmul")
    shown = capsys.readouterr().err
    for phase in ("tracing", "generating code", "/512 steps", "checking for race", "the time"):
        assert phase in shown


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda x: lab.simulate(ADD_ONE, x, topology="v9:2x2"), "v9"),
        (lambda x: lab.simulate(x), "must be a function"),
        (lambda x: lab.simulate(ADD_ONE, "x"), "not an array"),
        (lambda x: lab.simulate(ADD_ONE, TILE), "lab.estimate"),
        (lambda x: lab.simulate(ADD_ONE, x, dma_order="lifo"), "'fifo'"),
        (lambda x: lab.simulate(ADD_ONE, x, max_steps=0), "positive"),
        (lambda x: jax.jit(lambda x: lab.simulate(ADD_ONE, x))(x), "simulating"),
        (lambda x: lab.simulate(lambda: jnp.ones((1 << 20, 1 << 20))), "of memory"),
    ],
)
def test_a_wrong_call_says_what_to_do(attempt, words):
    with pytest.raises(lab.PallasLabError, match=words):
        attempt(normal(8, 128))


def test_an_error_of_tracing_passes_through_with_the_authors_frame():
    def kernel(x, out):
        out[...] = x[:4]

    with pytest.raises(ValueError) as caught:
        lab.simulate(pl.pallas_call(kernel, TILE), normal(8, 128))
    assert "kernel" in [entry.name for entry in caught.traceback]


@pytest.mark.parametrize("is_large", [False, True])
def test_a_replay_never_sees_an_argument_that_has_changed(monkeypatch, is_large):
    def kernel(x, out):
        doubled = 2 * x[...]
        out[...] = doubled

    if is_large:
        for module in ("preparing", "replaying"):
            monkeypatch.setattr(f"pallas_lab.dispatch.{module}.BORROWED_BYTES", 1024)
    x = np.ones((12, 128), np.float32)
    run = lab.simulate(pl.pallas_call(kernel, x), x)
    assert (run.values("doubled")[0].array == 2).all()
    x[3, 5] = 7
    if is_large:
        with pytest.raises(lab.PallasLabError, match="has changed since this run"):
            run.values("doubled")
    else:
        assert (run.values("doubled")[0].array == 2).all()
