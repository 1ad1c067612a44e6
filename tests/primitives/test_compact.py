"""Compact masks, reused masks and wide bfloat16 values, which must never show."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tests.building import SMEM, counting, fast_and_plain, normal, outputs, shaped

SHAPE = 8, 128
ON_PAIRS = [
    *(jnp.add, jnp.multiply, jnp.minimum, jnp.bitwise_xor),
    lambda a, b: jnp.where(a > b, a, 3),
    lambda a, b: jnp.where(a[0, 0] > 2, a, b),
    lambda a, b: lax.select_n(abs(a) % 3, a, b, a - b),
    lambda a, b: ((a < 4) & (b != 2)).astype(jnp.int32),
    lambda a, b: a + b.sum(1, keepdims=True),
    lambda a, b: a + b.max(0),
    lambda a, b: jnp.concatenate([a[4:], b[:4]]),
    lambda a, b: a.reshape(16, 64).T.reshape(SHAPE) - b,
    lambda a, b: lax.bitcast_convert_type(a.astype(jnp.float32), jnp.int32) + b,
    lambda a, b: pltpu.bitcast(pltpu.bitcast(a, jnp.int8)[::-1], jnp.int32),
    lambda a, b: lax.fori_loop(0, 2, lambda n, total: total + b * n, a),
    lambda a, b: lax.cond(b[1, 1] > 1, lambda: a, lambda: b),
    lambda a, b: (a % 5).astype(jnp.float32).dot(jnp.ones((128, 128))).astype(jnp.int32),
]


def same_bits(found, expected):
    np.testing.assert_array_equal(
        *(np.asarray(x).view(f"u{x.itemsize}") for x in (found, expected))
    )


@pytest.mark.parametrize("seed", range(24))
def test_a_random_kernel_of_masks(seed):
    def results(numbers, data, step):
        rng = random.Random(seed)
        values = [
            *(lax.broadcasted_iota(jnp.int32, SHAPE, axis) for axis in (0, 1)),
            *(jnp.full(SHAPE, number) for number in (2, numbers[0], step)),
            *(jnp.broadcast_to(part, SHAPE) for part in (data[:1], data[:, :1])),
        ]
        for _ in range(12):
            values.append(rng.choice(ON_PAIRS)(rng.choice(values), rng.choice(values)))
        return values

    def kernel(numbers, data, out):
        for n, value in enumerate(results(numbers, data[...], pl.program_id(0))):
            out[n] = value

    block = pl.BlockSpec((None, 19, *SHAPE), lambda i: (i, 0, 0, 0))
    out_shape = shaped(2, 19, *SHAPE, dtype=jnp.int32)
    specs = {"grid": (2,), "in_specs": [SMEM, pl.BlockSpec()], "out_specs": block}
    args = np.array([3], np.int32), counting(*SHAPE) % 7
    fast, plain = fast_and_plain(pl.pallas_call(kernel, out_shape, **specs), *args)
    same_bits(fast.outputs, plain.outputs)
    if seed < 4:
        same_bits(fast.outputs, pl.pallas_call(kernel, out_shape, **specs, interpret=True)(*args))


def test_a_mask_is_computed_again_when_its_scalar_changes():
    def kernel(out, bound):
        out[...] = jnp.zeros(SHAPE, jnp.int32)
        bound[0] = 1

        def count_rows():
            rows = lax.broadcasted_iota(jnp.int32, SHAPE, 0)
            out[...] += (rows < bound[0]).astype(jnp.int32)
            bound[0] += 1

        pl.when(bound[0] > 5)(count_rows)
        count_rows()
        pl.loop(0, 3)(lambda _: count_rows())
        count_rows()

    scratch = [pltpu.SMEM((1,), jnp.int32)]
    fn = pl.pallas_call(kernel, shaped(*SHAPE, dtype=jnp.int32), scratch_shapes=scratch)
    np.testing.assert_array_equal(outputs(fn)[:, 77], [5, 4, 3, 2, 1, 0, 0, 0])


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("rows", [slice(0, 8), pl.ds(1, 8, 2)])
def test_a_masked_store_of_a_repeated_value(rows, axis):
    def kernel(x, out):
        out[...] = x[...]
        kept = lax.broadcasted_iota(jnp.int32, SHAPE, axis) < 3 + pl.program_id(0)
        pltpu.store(out.at[rows], jnp.broadcast_to(x[:1], SHAPE) + pl.program_id(0), mask=kept)

    x = normal(16, 128)
    expected = x.copy()
    part = expected[rows if isinstance(rows, slice) else slice(1, None, 2)]
    part[...] = np.where(np.indices(SHAPE)[axis] < 4, x[:1] + 1, part)
    for run in fast_and_plain(pl.pallas_call(kernel, x, grid=(2,)), x):
        same_bits(run.outputs, expected)


@pytest.mark.parametrize("seed", range(12))
def test_repeated_values_that_pass_through_scratch(seed):
    def kernel(data, out, first, second):
        rng, refs, step = random.Random(seed), [first, second], pl.program_id(0)

        @pl.when(step == 0)
        def _():
            first[...] = jnp.full(SHAPE, 2)
            second[0] = lax.broadcasted_iota(jnp.int32, SHAPE, seed % 2)

        values = [jnp.broadcast_to(part + step, SHAPE) for part in (data[:1], data[:, :1])]
        for n in range(6):
            ref = rng.choice(refs)
            loaded = jnp.tile(ref[...].reshape(SHAPE) if n % 2 else first[...], (1, 1))
            values.append(rng.choice(ON_PAIRS)(loaded, rng.choice(values)) + first[3:4])
            ref[...] = rng.choice(values).reshape(ref.shape)
            out[n] = values[-1] + second[0]

    scratch = [pltpu.VMEM(shape, jnp.int32) for shape in (SHAPE, (1, *SHAPE))]
    block = pl.BlockSpec((None, 6, *SHAPE), lambda i: (i, 0, 0, 0))
    out_shape = shaped(3, 6, *SHAPE, dtype=jnp.int32)
    fn = pl.pallas_call(kernel, out_shape, grid=(3,), out_specs=block, scratch_shapes=scratch)
    fast, plain = fast_and_plain(fn, counting(*SHAPE) % 7)
    same_bits(fast.raise_on_error().outputs, plain.outputs)


@pytest.mark.parametrize("odd", [None, (0, 0), (17, 64), (63, 125), (63, 127)])
@pytest.mark.parametrize("number", [1.5, -0.0, np.nan])
def test_rows_of_one_number_are_loaded_with_any_lane_that_differs(odd, number):
    def kernel(x, out, kept):
        kept[1] = x[...]
        before = kept[1]
        kept[1] = jnp.full(x.shape, 7.0)
        out[0], out[1] = before, (before * before).reshape(128, 64).T + kept[1]

    x = np.repeat(counting(64, 1).astype(np.float32) % 17, 128, 1)
    if odd:
        x[odd] = number
    scratch = [pltpu.VMEM((2, 64, 128), jnp.float32)]
    fn = pl.pallas_call(kernel, shaped(2, 64, 128), scratch_shapes=scratch)
    for run in fast_and_plain(fn, x):
        same_bits(run.outputs, np.stack([x, (x * x).reshape(128, 64).T + 7]))


def _or_number(words, number):
    floats = lax.bitcast_convert_type(words << 16, jnp.float32)
    return lax.bitcast_convert_type(jnp.where(words % 3 == 0, floats, number), jnp.uint32)


UNPACKED = {
    "low half": lambda words: words << 16,
    "high half": lambda words: words & jnp.uint32(0xFFFF0000),
    "either": lambda words: jnp.where(words % 3 == 0, words << 17, jnp.uint32(1 << 30)),
    "a converted zero": lambda words: _or_number(words, 0),
    "a loose converted number": lambda words: _or_number(words, 259),
    "one bit too many": lambda words: words << 15,
    "a loose mask": lambda words: words & jnp.uint32(0xFFFF8000),
    "a loose choice": lambda words: jnp.where(words % 3 == 0, words << 16, words),
    "a loose constant": lambda words: jnp.where(words % 3 == 0, words << 16, 0x3F80C000),
    "loose rows": lambda words: jnp.concatenate([words[:4] << 16, words[4:]]),
}


@pytest.mark.parametrize("name", UNPACKED)
def test_a_cast_to_bfloat16_is_skipped_only_where_it_is_exact(name):
    def results(words):
        narrow = lax.bitcast_convert_type(UNPACKED[name](words), jnp.float32).astype(jnp.bfloat16)
        picked = jnp.dot(narrow, jnp.eye(128, dtype=jnp.bfloat16), preferred_element_type="float32")
        return narrow, narrow.astype(jnp.float32), narrow * narrow, picked

    def kernel(words, *outs):
        for out, value in zip(outs, results(words[...]), strict=True):
            out[...] = value

    # Every bit that the shifts make an exponent leaves the number finite and normal.
    words = np.random.default_rng(0).integers(0, 1 << 32, SHAPE, np.uint32)
    words = words & np.uint32(0x87FF81FF) | np.uint32(0x38003800)
    fast, plain = fast_and_plain(pl.pallas_call(kernel, jax.eval_shape(results, words)), words)
    jax.tree.map(same_bits, fast.outputs, plain.outputs)
    same_bits(fast.outputs[1], fast.outputs[0].astype(np.float32))
