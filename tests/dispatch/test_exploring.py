import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from tests.building import DMA, SMEM, TILE
from tests.compiler.samples import line_of

X = np.ones((64, 128), np.float32)
LENGTHS = st.tuples(lab.strategies.lengths(2, 64, block=16), st.just(X))


def copying(waits, traces=None):
    def kernel(lengths, x, out, sem):
        copy = pltpu.async_copy(x.at[:8], out, sem)
        pl.when(waits(lengths[0], lengths[1]))(copy.wait)

        @pl.when(lengths[0] == 64)
        def _():
            out[...] += 1

        @pl.when(lengths[0] > 64)
        def _():
            out[...] += 2

    def fn(lengths, x):
        (traces if traces is not None else []).append(1)
        specs = [SMEM, pl.BlockSpec(memory_space=pl.ANY)]
        return pl.pallas_call(kernel, TILE, in_specs=specs, scratch_shapes=[DMA])(lengths, x)

    return fn


def test_a_fault_one_past_a_block_is_found_and_shrunk():
    found = lab.explore(copying(lambda a, b: (b % 16 != 1) | (b < 16)), LENGTHS, progress=False)
    assert not found.ok and found.args[0].tolist() == [0, 17] and not found.run.ok
    assert "lengths  [0, 17]" in repr(found)
    with pytest.raises(lab.KernelError):
        found.raise_on_error()


def test_a_clean_search_traces_once_and_says_what_no_case_ran():
    traces = []
    found = lab.explore(copying(lambda a, b: a >= 0, traces), LENGTHS, max_examples=40)
    assert found.ok and (found.args, found.run, len(traces)) == (None, None, 1)
    assert [place.line for place in found.never_ran] == [line_of(copying, "+= 2")]
    assert 30 <= found.examples <= 40 and "No case ran these lines" in repr(found)


def test_a_seed_decides_the_cases():
    def cases(seed):
        drawn = []
        numbers = st.integers(0, 10**6).map(lambda n: drawn.append(n) or (np.int32(n),))
        lab.explore(jnp.negative, numbers, max_examples=8, seed=seed, progress=False)
        return drawn

    assert cases(1) == cases(1) != cases(2)


def test_an_interrupt_is_not_ok():
    def interrupt(x):
        raise KeyboardInterrupt

    found = lab.explore(interrupt, st.just((X,)), progress=False)
    assert found.interrupted and not found.ok


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: lab.explore(jnp.sin, [X]), "Hypothesis strategy"),
        (lambda: lab.explore(jnp.sin, st.just(X)), "tuple of arguments"),
        (lambda: lab.explore(jnp.sin, st.just(("a",))), "not an array"),
        (lambda: lab.explore(jnp.sin, st.nothing()), "gave no case"),
        (lambda: lab.explore(jnp.sin, LENGTHS, max_examples=0), "max_examples"),
        (lambda: lab.strategies.lengths(0, 8), "count must be"),
        (lambda: lab.strategies.page_table(4, 4, 8), "pages must be an integer from 16"),
    ],
)
def test_wrong_calls(call, cause):
    with pytest.raises(lab.PallasLabError, match=cause):
        call()


@settings(max_examples=50, derandomize=True, database=None, deadline=None)
@given(
    lab.strategies.lengths(3, 40, block=16, least=1),
    lab.strategies.offsets(3, 40, block=16),
    lab.strategies.group_sizes(3, 40),
    lab.strategies.page_table(2, 3, 7),
)
def test_the_strategies_give_what_they_promise(lengths, offsets, sizes, table):
    assert {array.dtype.name for array in (lengths, offsets, sizes, table)} == {"int32"}
    assert lengths.shape == (3,) and lengths.min() >= 1 and lengths.max() <= 40
    assert len(offsets) == 4 and offsets[0] == 0 and np.diff([*offsets, 40]).min() >= 0
    assert sizes.sum() == 40 and sizes.min() >= 0
    assert table.shape == (2, 3) and len(set(table.flat) & set(range(7))) == 6
