"""Offsets, slices and reshapes of refs, each beside its repair."""

import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tests.compiler.samples import array
from tests.linter.kernels import HBM, SMEM, broken


def read(index, shape=(64, 512), dtype="float32", out=(8, 128), dma=False):
    """A kernel that reads `x_ref[index(n)]`, for an `n` known only at run time."""

    def kernel(n_ref, x_ref, o_ref):
        if dma:
            pltpu.sync_copy(x_ref.at[index(n_ref[0])], o_ref)
        else:
            o_ref[...] = x_ref[index(n_ref[0])]

    specs = [SMEM, HBM if dma else pl.BlockSpec()]
    call = pl.pallas_call(kernel, array(*out, dtype=dtype), in_specs=specs)
    return broken(call, array(1, dtype="int32"), array(*shape, dtype=dtype))


STARTS = {
    "a loaded value": (lambda n: n, "!"),
    "a product": (lambda n: n * 128, ""),
    "a product by too little": (lambda n: n * 64, "!"),
    "two factors": (lambda n: n * 16 * 8, ""),
    "a product of unknowns": (lambda n: n * (n * 128), ""),
    "a promise": (lambda n: pl.multiple_of(n, 256), ""),
    "too weak a promise": (lambda n: pl.multiple_of(n, 8), "!"),
    "a promise and a factor": (lambda n: pl.multiple_of(n, 8) * 16, ""),
    "a sum": (lambda n: n * 128 + 256, ""),
    "a sum of remainders": (lambda n: n * 128 + 100 + 28, ""),
    "a sum that is off": (lambda n: n * 128 + 8, "!"),
    "a difference": (lambda n: 384 - n * 128, ""),
    "a remainder": (lambda n: n * 128 % 512, ""),
    "a minimum": (lambda n: jnp.minimum(n * 128, 384), ""),
    "a minimum that is off": (lambda n: jnp.minimum(n * 128, 380), "!"),
    "a select": (lambda n: jnp.where(n > 0, 128, 256), ""),
    "a quotient": (lambda n: lax.div(n * 256, 2), ""),
    "a quotient that is off": (lambda n: lax.div(n * 128, 2), "!"),
    "a maximum": (lambda n: jnp.maximum(n * 128, 0), "?"),
    "a shift": (lambda n: n << 7, "?"),
    "a mask": (lambda n: n & -128, "?"),
}


@pytest.mark.parametrize("name", STARTS)
@pytest.mark.parametrize("rule", ["lane-offset", "lane-slice"])
def test_what_the_compiler_can_prove_of_a_lane_index(name, rule):
    start, verdict = STARTS[name]
    found = read(lambda n: (pl.ds(0, 8), pl.ds(start(n), 128)), dma=rule == "lane-slice")
    assert found == ([rule + verdict.strip("!")] if verdict else [])


@pytest.mark.parametrize(
    ("unroll", "step", "expected"),
    [(False, 128, []), (False, 96, ["lane-offset"]), (True, 96, [])],
)
def test_an_unrolled_loop_has_constant_offsets(unroll, step, expected):
    def kernel(x_ref, o_ref):
        @pl.loop(0, 4, unroll=unroll)
        def _(i):
            o_ref[...] += x_ref[:, pl.ds(i * step, 128)]

    assert broken(pl.pallas_call(kernel, array(8, 128)), array(8, 512)) == expected


def test_a_carried_offset_is_beyond_the_proof():
    def kernel(x_ref, o_ref):
        def step(_, start):
            o_ref[...] += x_ref[:, pl.ds(start, 128)]
            return start + 128

        lax.fori_loop(0, 4, step, 0)

    assert broken(pl.pallas_call(kernel, array(8, 128)), array(8, 512)) == ["lane-offset?"]


def test_constants_need_alignment_in_a_slice_but_not_in_a_load():
    assert read(lambda n: (pl.ds(0, 8), pl.ds(3, 128))) == []
    assert read(lambda n: (pl.ds(0, 8), pl.ds(3, 128)), dma=True) == ["lane-slice"]
    assert read(lambda n: (pl.ds(0, 8), pl.ds(0, 64)), out=(8, 64), dma=True) == ["lane-slice"]
    assert read(lambda n: (n,), shape=(4, 8, 100), out=(8, 100), dma=True) == []


@pytest.mark.parametrize("dma", [False, True])
def test_rows(dma):
    def rows(start, size=8, width=256, dtype="float32"):
        return read(lambda n: pl.ds(start(n), size), (64, width), dtype, (size, width), dma)

    warned = ["row-slice?" if dma else "row-offset?"]
    assert rows(lambda n: n) == rows(lambda n: n, width=128, dtype="bfloat16") == warned
    assert rows(lambda n: n * 8) == rows(lambda n: n, width=128) == rows(lambda n: n, size=1) == []


def test_one_axis():
    assert read(lambda n: pl.ds(n, 128), (4096,), out=(128,)) == ["lane-offset"]
    assert read(lambda n: pl.ds(n * 128, 128), (4096,), out=(128,)) == []
    assert read(lambda n: pl.ds(n * 128, 128), (4096,), "bfloat16", (128,)) == ["row-offset?"]
    assert read(lambda n: pl.ds(n * 8, 8), (4096,), out=(8,), dma=True) == ["row-slice?"]


def test_strides():
    assert read(lambda n: (pl.ds(0, 8), pl.ds(0, 128, 2))) == ["lane-stride"]
    assert read(lambda n: pl.ds(0, 8, 2), out=(8, 512)) == ["row-stride?"]
    assert read(lambda n: pl.ds(0, 8, 2), (64, 128)) == []


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        (lambda ref: ref.reshape(64, 200), []),
        (lambda ref: ref.reshape(128, 100), ["ref-reshape"]),
        (lambda ref: ref.reshape(16, 4, 200), ["ref-reshape?"]),
        (lambda ref: ref.at[:, :8].reshape(32, 200), ["ref-reshape"]),
        (lambda ref: ref.at[:2].reshape(32, 200), []),
    ],
)
def test_reshapes_of_refs(view, expected):
    def kernel(x_ref, o_ref):
        o_ref[...] = jnp.broadcast_to(view(x_ref)[...].sum(), o_ref.shape)

    assert broken(pl.pallas_call(kernel, array(8, 128)), array(4, 16, 200)) == expected
