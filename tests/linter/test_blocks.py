"""Block shapes, each beside its repair."""

import re

import pytest
from jax.experimental import pallas as pl

import pallas_lab as lab
from pallas_lab.frontend.conversion.to_program import convert
from pallas_lab.frontend.tracing.tracer import trace
from pallas_lab.linter.rules import quick_errors
from tests.compiler.samples import array, blocked
from tests.linter.kernels import broken, copy


def test_tall_tiles():
    assert broken(*blocked(copy, 8, dtype="int8")) == ["tall-tile?"]
    assert broken(*blocked(copy, 8, dtype="bfloat16"), topology="tpu7x") == ["tall-tile?"]
    assert broken(*blocked(copy, 32, dtype="int8")) == broken(*blocked(copy, 8, dtype="bfloat16"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("shape", [(1, 128), (2, 256), (4, 128), (12, 128), (32, 64), (256,)])
def test_the_block_rule_agrees_with_this_jax_and_its_hint_repairs(shape, dtype):
    def report(shape):
        x = array(*(64, 8192)[-len(shape) :], dtype=dtype)
        spec = pl.BlockSpec(shape, lambda i: (i,) * len(shape))
        call = pl.pallas_call(copy, x, grid=(2,), in_specs=[spec], out_specs=spec)
        return lab.lint(call, x), call, x

    first, call, x = report(shape)
    traced = trace(call, [x])
    assert bool(quick_errors(convert(traced), traced.topology)) == (not first.ok)
    if not first.ok:
        [finding] = first.findings
        assert "Pallas says" in finding.message
        nearest = re.search(r"is \(([\d, ]+)\)\.$", finding.hint)[1]
        assert report(tuple(map(int, re.findall(r"\d+", nearest))))[0].ok
