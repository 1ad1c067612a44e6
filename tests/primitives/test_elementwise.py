"""What NumPy computes is what XLA would, for awkward values too."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from pallas_lab.primitives import fusion
from tests.building import applied, normal

FLOATS = [0.0, -0.0, 1, -1, 0.3, -2.5, 7.5, 255.9, -129, 40, 3e9, -3e9, 1e30, np.inf, -np.inf]
INTEGERS = [0, 1, -1, 2, -3, 7, 8, 15, 16, 31, 32, 33, 127, -128, 2**31 - 1, -(2**31)]
ORDERED = "max min eq ne lt le gt ge"
NUMERIC = f"add sub mul div {ORDERED}"
EXACT = {"xla_allow_excess_precision": False}
SHIFTS = "shift_left shift_right_logical shift_right_arithmetic"


def pairs(dtype):
    values = [*FLOATS, np.nan] if jnp.issubdtype(dtype, jnp.floating) else INTEGERS
    a = np.tile(np.array(values), (16, 1)).astype(dtype)
    return a, np.ascontiguousarray(a.T)


def compare(monkeypatch, fn, *args, rtol=0):
    expected = jax.tree.leaves(jax.jit(fn, compiler_options=EXACT)(*args))
    monkeypatch.delattr(fusion.Fused, "_compile")
    found = jax.tree.leaves(lab.simulate(fn, *args).raise_on_error().outputs)
    for n, (got, want) in enumerate(zip(found, expected, strict=True)):
        assert got.dtype == want.dtype
        wide = got.astype(np.float64), np.asarray(want, np.float64)
        np.testing.assert_allclose(*wide, rtol, rtol * 1e-6, err_msg=f"result {n}")


def each(names, *args):
    return [getattr(lax, name)(*args) for name in names.split()]


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int8, np.uint16])
def test_integers(monkeypatch, dtype):
    def fn(a, b):
        scalars = each(f"div rem {SHIFTS}", a, b[3, 0])
        return each(f"{NUMERIC} rem {SHIFTS}", a, b), lax.sign(a), lax.clamp(b, a, b + b), scalars

    compare(monkeypatch, fn, *pairs(dtype))


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-5), (jnp.bfloat16, 0)])
def test_floats(monkeypatch, dtype, rtol):
    def fn(a, b):
        results = each(NUMERIC, a, b) + each("exp log sqrt rsqrt tanh floor ceil is_finite", a)
        if dtype == np.float32:
            results += [*each("logistic exp2 log1p expm1 sin cos", a), a**2, a**3]
        return results, lax.reduce_max(b, [1]), lax.reduce_or(a < b, [0]), (a < b) == (b < a)

    compare(monkeypatch, fn, *pairs(dtype), rtol=rtol)


@pytest.mark.parametrize(
    "source", [np.float32, jnp.bfloat16, np.float16, jnp.float8_e4m3fn, np.int8, np.int16]
)
def test_conversions(monkeypatch, source):
    targets = np.float32, jnp.bfloat16, np.int32, np.uint32, np.int8
    with np.errstate(over="ignore"):
        compare(monkeypatch, lambda a: [a.astype(t) for t in targets], pairs(source)[0])


def test_bitcasts_and_rolls(monkeypatch):
    def fn(a):
        kinds = itertools.product([np.uint32, np.int16, np.uint8], repeat=2)
        casts = [pltpu.bitcast(a.astype(source), target) for source, target in kinds]
        return casts, lax.bitcast_convert_type(a, np.uint32), pltpu.roll(a, a[0, 0, 1] & 63, 2)

    compare(monkeypatch, fn, np.random.default_rng(0).integers(2**31, size=(2, 8, 16), dtype="i4"))


@pytest.mark.parametrize("shape", [(64, 128), (4, 16, 256)])
@pytest.mark.parametrize("reduce", [jnp.max, jnp.min, jnp.sum])
def test_reducing_many_short_rows(reduce, shape):
    x = np.round(8 * normal(*shape))
    rows = x.reshape(-1, shape[-1])
    rows[1, 77], rows[2, -1], rows[3, 0], rows[4] = np.nan, np.inf, -np.inf, -np.inf
    rows[5, :3] = np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        expected = getattr(np, reduce.__name__)(x, -1)
    np.testing.assert_array_equal(applied(lambda x: reduce(x, -1), expected, x), expected)
