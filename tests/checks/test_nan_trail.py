import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from pallas_lab.checks.nan_trail import ARITHMETIC
from pallas_lab.dispatch.replaying import Replay
from pallas_lab.dispatch.simulation import Options, execute
from pallas_lab.frontend.tracing.tracer import trace
from tests.building import TILE, kinds, normal


def using(use):
    def kernel(x, out, unwritten, kept):
        kept[...] = unwritten[...] + 1
        out[...] = use(x[...], kept)

    return pl.pallas_call(kernel, TILE, scratch_shapes=[pltpu.VMEM((8, 128), np.float32)] * 2)


def test_garbage_that_a_select_drops_needs_no_second_run(monkeypatch):
    def use(x, ref):
        total = jnp.exp(ref[...])
        return jnp.where(
            lax.broadcasted_iota(int, x.shape, 0) < 8, x, 1 / jnp.where(total == 0, 1, total)
        )

    runs, run = [], Replay.run
    monkeypatch.setattr(Replay, "run", lambda *args: runs.append(1) or run(*args))
    assert not lab.simulate(using(use), normal(8, 128)).findings
    assert len(runs) == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda x, ref: jnp.where(ref[...] < 0, x, 0),
        lambda x, ref: jnp.where(jnp.exp(ref[...]) == 0, x, 0),
        lambda x, ref: jnp.where(jnp.exp(ref[...]) != 0, x, 0),
        lambda x, ref: x + ref[...].astype(np.int32),
        lambda x, ref: x + ref.bitcast(np.int32)[...],
        lambda x, ref: x + jnp.nan_to_num(ref[...]),
        lambda x, ref: x + jnp.argmax(ref[...], 1, keepdims=True),
        lambda x, ref: lax.cond(ref[...].sum() > 0, lambda: x, lambda: -x),
    ],
)
def test_garbage_that_leaves_no_nan_is_still_found(use):
    assert kinds(lab.simulate(using(use), normal(8, 128))) == ["uninitialized-read"]


@pytest.mark.parametrize("plain", [False, True], ids=["NumPy", "XLA"])
def test_the_listed_arithmetic_passes_a_nan_on(plain):
    def apply(name, a, b):
        if name.startswith("reduce"):
            return [getattr(lax, name)(a, [1])]
        if name in ("add", "sub", "mul", "div", "max", "min"):
            return [getattr(lax, name)(*pair) for pair in ((a, b), (b, a))]
        return [getattr(lax, name)(a)]

    def fn(a, b):
        return [apply(name, a, b) for name in ARITHMETIC], [a @ b, b @ a]

    a = np.ones((256, 256), np.float32)
    a[77, 78] = np.nan
    found, products = execute(
        trace(fn, [a, 0 * a[:1].repeat(256, 0)]), Options(), plain=plain
    ).outputs
    assert all(np.isnan(result).any() for results in [*found, products] for result in results)
