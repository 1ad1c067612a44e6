"""A failure of the simulator's own code is an `internal-error` finding on the author's line."""

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from pallas_lab.frontend.conversion import converter
from pallas_lab.primitives import emitter, random_bits
from tests.building import TILE, kinds, normal


def fail(*_):
    raise KeyError("unforeseen")


@pytest.mark.parametrize("stage", ["converting", "generating", "running"])
def test_a_rule_that_crashes(stage, monkeypatch):
    def kernel(x, out):
        out[...] = x[...] + pltpu.prng_random_bits((8, 128))

    if stage == "running":
        monkeypatch.setattr(random_bits.Generator, "__init__", fail)
    else:
        rules = converter.RULES if stage == "converting" else emitter.RULES
        monkeypatch.setitem(rules, "prng_random_bits", fail)
    run = lab.simulate(pl.pallas_call(kernel, TILE, name=stage), normal(8, 128))
    assert kinds(run) == ["internal-error"] and run.outputs is None
    assert "prng_random_bits (KeyError: 'unforeseen')" in run.findings[0].message
    assert "prng_random_bits" in run.findings[0].locations[0].source
    assert len(run.trace.dmas) == 1
    assert stage != "running" or "draw_bits(core, " in run.findings[0].message


def test_an_error_in_the_authors_callback_passes_through():
    with pytest.raises(KeyError, match="unforeseen"):
        lab.simulate(lambda x: jax.pure_callback(fail, TILE, x), np.ones(3))
