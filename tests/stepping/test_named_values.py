"""The author's names hold what NumPy says that they should."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from pallas_lab.stepping.stepped_code import Recorder
from tests.building import TILE, built, case_names, counting, normal, ring, shaped, sharded
from tests.building import simulated as simulated_case

X = normal(8, 128)
ROWS = pl.BlockSpec((8, 128), lambda i: (i, 0))


def simulated(kernel, *args, **options):
    return lab.simulate(pl.pallas_call(kernel, TILE, **options), *args or (X,))


def assert_held(run, name, *expected, **filters):
    found = run.values(name, **filters)
    assert len(found) == len(expected), found
    for value, want in zip(found, expected, strict=True):
        np.testing.assert_allclose(value.array, want, rtol=1e-5, atol=1e-6, err_msg=name)


def softmax(x_ref, o_ref):
    i = pl.program_id(0)
    x = x_ref[...].astype(jnp.float32)
    m = jnp.max(x, axis=1, keepdims=True)
    e = jnp.exp(x - m)
    z = e.sum(axis=1, keepdims=True)
    o_ref[...] = e / z + 0 * i


def tiled(kernel):
    return pl.pallas_call(kernel, shaped(16, 128), grid=(2,), in_specs=[ROWS], out_specs=ROWS)


def test_each_intermediate_of_a_softmax_with_its_line_and_step():
    x = normal(16, 128)
    run, first = lab.simulate(tiled(softmax), x), softmax.__code__.co_firstlineno
    blocks = x.reshape(2, 8, 128)
    e = np.exp(blocks - blocks.max(2, keepdims=True))
    assert_held(run, "x", *blocks)
    assert_held(run, "e", *e)
    assert_held(run, "z", e[1].sum(1, keepdims=True), step=1)
    assert_held(run, "i", 0, 1)
    assert_held(run, "x_ref", *blocks)
    assert_held(run, "e", *e, line=first + 6)
    assert [(v.name, v.line - first, v.step) for v in run.values("m")] == [
        ("m", 3, (0,)),
        ("m", 3, (1,)),
    ]
    np.testing.assert_array_equal(
        np.concatenate([v.array for v in run.values("o_ref")]), run.outputs
    )
    assert run.trace.accesses.query("operation == 'write'").step.tolist() == [(0,), (1,)]


def stats(values, *, scale):
    top = values.max(0, keepdims=True) * scale
    return top, values - top


def test_helpers_tuples_aliases_and_python_branches():
    def kernel(x_ref, o_ref, *, doubles):
        a, b = x_ref[...] + 1, x_ref[...] + 2
        a, b = b, a
        high, rest = stats(a, scale=b[:1])
        kept = rest
        if doubles:
            kept = rest * 2
        picked = kept - 1 if doubles else kept + 1
        left, right = jnp.split(picked, 2, axis=1)
        o_ref[...] = jnp.concatenate([right, left], axis=1) + high

    top = (X + 2).max(0, keepdims=True) * (X + 1)[:1]
    run = simulated(functools.partial(kernel, doubles=False))
    assert_held(run, "a", X + 1, X + 2)
    assert_held(run, "values", X + 2)
    assert_held(run, "scale", (X + 1)[:1])
    assert_held(run, "high", top)
    assert_held(run, "kept", X + 2 - top)
    assert_held(run, "right", (X + 3 - top)[:, 64:])
    run = simulated(functools.partial(kernel, doubles=True))
    assert_held(run, "kept", X + 2 - top, 2 * (X + 2 - top))
    assert_held(run, "picked", 2 * (X + 2 - top) - 1)


def halved(v):
    half = v / 2
    return half + 1


def test_each_turn_of_pythons_loops():
    def kernel(x_ref, o_ref):
        acc = x_ref[...]
        for _ in range(2):
            acc = jnp.where(acc > 100, 0, acc + 1)
        for _ in range(2):
            acc += 1
        for _ in range(2):
            acc = halved(acc)
        o_ref[...] = acc

    run = simulated(kernel)
    assert_held(run, "acc", *(X + n for n in range(5)), X / 2 + 3, X / 4 + 2.5)
    assert_held(run, "half", X / 2 + 2, X / 4 + 1.5)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_each_turn_of_jaxs_loops(is_dynamic):
    def kernel(x_ref, o_ref):
        x = x_ref[...]

        def body(k, carry):
            fixed, total, product = carry
            grown = total + k
            return fixed, grown, product * fixed

        end = 3 + pl.program_id(0) if is_dynamic else 3
        _, summed, power = lax.fori_loop(1, end, body, (x, x, x + 1))

        @pl.loop(2, 7, step=4)
        def _(row):
            @pl.when(row > 2)
            def _():
                chosen = summed * row
                o_ref[...] = chosen + power

    run = simulated(kernel, grid=(2,))
    for name, *expected in [
        ("k", 1, 2),
        ("total", X, X + 1),
        ("product", X + 1, (X + 1) * X),
        ("grown", X + 1, X + 3),
        ("summed", X + 3),
        ("power", (X + 1) * X * X),
        ("row", 2, 6),
        ("chosen", 6 * (X + 3)),
    ]:
        assert_held(run, name, *expected, step=0)


def test_a_name_is_left_out_where_its_value_is_not_certain():
    def kernel(x_ref, o_ref, *, swaps):
        a, b = x_ref[...] + 1, x_ref[...] + 2
        if swaps:
            a, b = b, a
        o_ref[...] = a - b

    with pytest.raises(lab.PallasLabError, match="a has no value at line"):
        line = kernel.__code__.co_firstlineno + 4
        simulated(functools.partial(kernel, swaps=True)).values("a", line=line)


def test_devices_scoped_refs_and_copies():
    def kernel(x_ref, o_ref, sent, received):
        right = (lax.axis_index("x") + 1) % 4

        def scoped(inbox):
            pltpu.async_remote_copy(x_ref, inbox, sent, received, (right,)).wait()
            o_ref[...] = inbox[...]

        pl.run_scoped(scoped, pltpu.VMEM((8, 128), jnp.float32))

    call = pl.pallas_call(kernel, TILE, scratch_shapes=[pltpu.SemaphoreType.DMA] * 2)
    x = counting(32, 128, dtype=np.float32)
    run = lab.simulate(sharded(call, ring()), x)
    assert [(v.device, v.array) for v in run.values("right")] == [
        (f"x={n}", (n + 1) % 4) for n in range(4)
    ]
    assert_held(run, "inbox", x[8:16], device="x=2")
    assert_held(run, "o_ref", x[24:], device=0)
    for filters, message in [
        ({"device": "x=4"}, "'x=0' to 'x=3'"),
        ({"step": (0, 1)}, "the grid has 0 axes"),
        ({"step": "1"}, "such as 3"),
    ]:
        with pytest.raises(lab.PallasLabError, match=message):
            run.values("right", **filters)
    with pytest.raises(lab.PallasLabError, match="Did you mean 'right'"):
        run.values("rihgt")


def test_a_cell_keeps_its_names_after_it_is_edited():
    shell = InteractiveShell.instance()
    cell = "def k(x_ref, o_ref):\n    {0} = x_ref[...] * {1}\n    o_ref[...] = {0}"
    try:
        runs = []
        for name, factor in (("twice", 2), ("thrice", 3)):
            shell.run_cell(cell.format(name, factor), store_history=True)
            runs.append(simulated(shell.user_ns["k"]))
    finally:
        InteractiveShell.clear_instance()
    assert_held(runs[0], "twice", 2 * X)
    assert_held(runs[1], "thrice", 3 * X)


def test_a_saved_run_and_an_estimate_say_what_they_lack(tmp_path):
    x = normal(16, 128)
    lab.simulate(tiled(softmax), x).save(tmp_path / "a.plrun")
    with pytest.raises(lab.PallasLabError, match="only the values at its findings"):
        lab.load(tmp_path / "a.plrun").values("m")
    with pytest.raises(lab.PallasLabError, match="computes no values"):
        lab.estimate(tiled(softmax), x).values("m")


def running_sum(rescale):
    def kernel(x_ref, o_ref):
        def body(k, carry):
            m_old, total = carry
            x = x_ref[pl.ds(k * 8, 8), :]
            m = jnp.maximum(m_old, x)
            alpha = rescale(m_old, m)
            return m, alpha * total + jnp.exp(x - m)

        start = jnp.full((8, 128), -1.0), jnp.zeros((8, 128))
        o_ref[...] = lax.fori_loop(0, 2, body, start)[1]

    return pl.pallas_call(kernel, TILE), kernel.__code__.co_firstlineno


def test_the_first_difference_is_the_wrong_rescale():
    x = np.full((16, 128), -1, np.float32)
    x[11, 5] = 0
    (good, first), (bad, _) = (
        running_sum(f) for f in (lambda a, b: jnp.exp(a - b), lambda a, b: jnp.exp(b - a))
    )
    found = lab.first_difference(good, bad, x)
    assert (found.name, found.line - first, found.index, found.step) == ("alpha", 5, (3, 5), ())
    assert "alpha[3, 5] = 2.718" in repr(found)
    assert lab.first_difference(good, good, x) is None
    assert lab.first_difference(good, bad, x, atol=10) is None
    with pytest.raises(lab.PallasLabError, match="but the outputs do"):
        lab.first_difference(good, lambda x: good(x) + 1, x)
    assert lab.verify(good, good, x).ok and not lab.verify(bad, good, x).ok
    assert lab.verify(good, jax.jit(good), x).ok


def test_a_reference_kernel_with_a_fault_is_refused():
    fn, args, topology = built("faulty/shared_semaphore_large_first")
    with pytest.raises(lab.PallasLabError, match="errors of its own"):
        lab.verify(fn, fn, *args, topology=topology)


@pytest.mark.parametrize("name", [*case_names("correct"), "production/flash_attention"])
def test_the_stepped_code_makes_the_same_events_and_outputs(name):
    run = simulated_case(name)
    inspector = run._inspector
    conditions = type(inspector.replay.conditions)(listener=Recorder())
    again = inspector.replay.run(inspector.code.code, conditions)
    assert [log.events for log in again.cores] == [log.events for log in inspector.record.cores]
    for got, want in zip(again.outputs, jax.tree.leaves(run.outputs), strict=True):
        np.testing.assert_allclose(np.float32(got), np.float32(want), rtol=1e-6, atol=1e-6)
    assert any(point.kind == "line" for point in inspector.code.points)
