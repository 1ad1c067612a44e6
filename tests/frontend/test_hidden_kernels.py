"""A library's primitive that calls a kernel from its lowering rule."""

import jax
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import Primitive
from jax.interpreters import mlir

import pallas_lab as lab
from tests.building import DMA, HBM, TILE, kinds, normal, ring, sharded

X = normal(8, 128)


def scale(x, *, by, racy):
    def kernel(x, out, buffer, done):
        copy = pltpu.async_copy(x, buffer, done)
        if not racy:
            copy.wait()
        out[...] = by * buffer[...]
        if racy:
            copy.wait()

    scratch = [pltpu.VMEM(x.shape, x.dtype), DMA]
    return pl.pallas_call(kernel, TILE, in_specs=[HBM], scratch_shapes=scratch)(x)


def hidden(function, platform=None, *, wrapped=False, name="hidden", **params):
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda x, **_: x)
    rule = mlir.lower_fun(function, multiple_results=False)
    mlir.register_lowering(primitive, mlir.lower_fun(lambda x, **_: 3 * x, False))
    mlir.register_lowering(
        primitive, (lambda *args, **given: rule(*args, **given)) if wrapped else rule, platform
    )
    return jax.jit(lambda x: primitive.bind(x, **params))


@pytest.mark.parametrize("platform", [None, "tpu"])
def test_it_is_simulated_and_linted(platform):
    run = lab.simulate(fn := hidden(scale, platform, by=3, racy=False), X)
    assert run.findings == [] and (run.outputs == 3 * X).all()
    assert len(lab.lint(fn, X).raise_on_error().kernels) == 1
    assert kinds(lab.simulate(hidden(scale, platform, by=3, racy=True), X)) == ["race"]


def test_it_may_use_the_mesh_and_hide_another():
    inner = hidden(scale, by=3, racy=False)
    fn = sharded(hidden(lambda x: inner(x) + lax.axis_index("x")), ring(2))
    run = lab.simulate(fn, np.tile(X, (2, 1))).raise_on_error()
    np.testing.assert_allclose(run.outputs, np.vstack([3 * X, 3 * X + 1]), atol=1e-6)


@pytest.mark.parametrize("platform", [None, "tpu"])
def test_behind_a_rule_that_cannot_be_traced_it_is_unsupported(platform):
    fn = hidden(scale, platform, wrapped=True, by=3, racy=False)
    assert kinds(lab.simulate(fn, X)) == ["unsupported"]
    assert lab.simulate(hidden(lambda x: -x, platform, wrapped=True), X).ok


@pytest.mark.parametrize("wrapped", [False, True])
def test_simulating_takes_the_tpus_rule(wrapped):
    with pytest.raises(lab.KernelError, match="race"), lab.simulating("v5e:1x1"):
        hidden(scale, "tpu", wrapped=wrapped, by=3, racy=True)(X)


def test_the_authors_rule_comes_first():
    lab.register_primitive("hidden_with_a_rule", lambda x, **_: -x)
    fn = hidden(scale, name="hidden_with_a_rule", by=3, racy=True)
    np.testing.assert_array_equal(lab.simulate(fn, X).raise_on_error().outputs, -X)
