import jax
import jax.numpy as jnp
import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from pallas_lab.dispatch import magics
from tests.building import TILE, case, kinds, normal
from tests.kernels import cases


def double(x, out):
    out[...] = 2 * x[...]


def forgetful(x, out):
    out[:4] = x[:4]


def on_cpus(name):
    shape = case(name).MESH
    auto = (jax.sharding.AxisType.Auto,) * len(shape)
    return case(name).build(jax.make_mesh(tuple(shape.values()), tuple(shape), auto))


@pytest.mark.parametrize("interpret", [False, True, pltpu.InterpretParams()])
@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jitted"])
def test_a_call_is_simulated_whatever_interpret_says(wrap, interpret):
    x = normal(8, 128)
    with lab.simulating("v5e:2x2") as runs:
        found = wrap(pl.pallas_call(double, TILE, interpret=interpret))(x)
    np.testing.assert_array_equal(found, 2 * x)
    assert [run.name for run in runs] == ["double"] and len(runs[0].trace.dmas) == 2


def test_jaxs_caches_neither_hide_a_call_nor_keep_it_intercepted():
    fn, x = jax.jit(pl.pallas_call(double, TILE, interpret=True)), normal(8, 128)
    fn(x)
    blocks = []
    for _ in range(2):
        with lab.simulating() as runs:
            fn(x), fn(x)
        fn(x).block_until_ready()
        blocks.append(runs)
    assert list(map(len, blocks)) == [2, 2]
    with pytest.raises(ValueError, match="interpret mode"):
        pl.pallas_call(double, TILE)(x)


def test_under_grad():
    fn, args = case("production/flash_attention_grad").build(None)
    with lab.simulating(case("production/flash_attention_grad").TOPOLOGY) as runs:
        found = jax.jit(fn)(*args)
    cases.assert_matches(case("production/flash_attention_grad"), args, found)
    assert len(runs) == 3


@pytest.mark.parametrize("name", ["correct/ring_all_gather", "correct/allreduce_2d_mesh"])
def test_under_shard_map(name):
    fn, args = on_cpus(name)
    with lab.simulating(case(name).TOPOLOGY) as runs:
        found = jax.jit(fn)(*args)
    cases.assert_matches(case(name), args, found)
    assert (runs[0].trace.dmas["kind"] == "remote").any()


def test_a_deadlock_raises_instead_of_hanging():
    fn, args = on_cpus("faulty/receive_before_send")
    with pytest.raises(lab.KernelError, match="deadlock"), lab.simulating():
        jax.jit(fn)(*args)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jitted"])
def test_an_error_raises_at_once_unless_it_is_allowed(wrap):
    fn, x = wrap(pl.pallas_call(forgetful, TILE)), jnp.ones((8, 128))
    with lab.simulating(), pytest.raises(lab.KernelError, match="uninitialized-read"):
        fn(x)
    with lab.simulating():
        for _ in range(3):
            with pytest.raises(lab.KernelError):
                fn(x)
    with lab.simulating(allow=["uninitialized-read"]) as runs:
        assert (fn(x)[:4] == 1).all()
    assert not runs[0].ok
    with pytest.raises(lab.PallasLabError, match="No kind"):
        lab.simulating(allow=["races"])


CELL = """
import numpy as np
from jax.experimental import pallas as pl

def kernel(x, out):
    out[:4] = x[:4] + out[4:]

x = np.ones((8, 128), np.float32)
y = pl.pallas_call(kernel, x)(x)
"""


@pytest.fixture
def shell(monkeypatch):
    shell, shown = InteractiveShell.instance(), []
    monkeypatch.setattr(magics, "display", shown.append)
    shell.run_cell("%load_ext pallas_lab").raise_error()
    yield shell, shown
    InteractiveShell.clear_instance()


def test_the_simulate_magic_shows_a_run_with_the_cells_lines(shell):
    shell, shown = shell
    shell.run_cell(f"%%pallas_simulate v4:2x2x1 -o runs{CELL}", store_history=True).raise_error()
    assert shown == shell.user_ns["runs"] and shell.user_ns["y"].shape == (8, 128)
    where = shown[0].findings[0].locations[0]
    assert (shown[0].topology, where.line, where.source) == (
        "v4:2x2x1",
        6,
        "out[:4] = x[:4] + out[4:]",
    )


def test_the_compile_magic_shows_a_report(shell):
    shell, shown = shell
    shell.run_cell(f"%%pallas_compile{CELL}", store_history=True).raise_error()
    assert isinstance(shown[0], lab.CompileReport)
    assert "compile-error" not in kinds(shown[0])


@pytest.mark.parametrize("donated", [(), (0,)])
def test_garbage_counts_only_if_it_leaves_the_jitted_function(donated):
    def first_rows(count):
        def fn(x):
            rows = jnp.arange(8)[:, None]
            return jnp.where(rows < count, pl.pallas_call(forgetful, TILE)(x), 0)

        return jax.jit(fn, donate_argnums=donated)

    with lab.simulating() as runs:
        assert first_rows(4)(jnp.ones((8, 128))).sum() == 4 * 128
        with pytest.raises(lab.KernelError, match="uninitialized-read"):
            first_rows(5)(jnp.ones((8, 128)))
    assert [run.ok for run in runs] == [True, False]


def test_a_function_with_a_callback_is_never_repeated():
    calls = []

    def fn(x):
        jax.debug.callback(lambda: calls.append(1))
        return pl.pallas_call(forgetful, TILE)(x)[:4]

    with lab.simulating(allow="uninitialized-read"):
        jax.jit(fn)(jnp.ones((8, 128)))
    assert calls == [1]
