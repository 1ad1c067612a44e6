"""Operations and types that a chip lacks, each beside its repair."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tests.compiler.samples import array
from tests.linter.kernels import HBM, SMEM, broken


def computed(function, *inputs, topology="v5e", space=None):
    def kernel(*refs):
        where = 0 if space else ...
        refs[-1][where] = function(*(ref[where] for ref in refs[:-1]))

    result = inputs[0] if space else jax.eval_shape(function, *inputs)
    spec = space or pl.BlockSpec()
    call = pl.pallas_call(kernel, result, in_specs=[spec] * len(inputs), out_specs=spec)
    return broken(call, *inputs, topology=topology)


@pytest.mark.parametrize(
    ("old", "new", "chip", "warns"),
    [
        ((8, 150), (12, 100), "v5e", True),
        ((4, 8, 150), (32, 150), "v4", False),
        ((8, 256), (16, 128), "v4", False),
        ((32, 8000), (32, 16, 500), "v5e", False),
        ((32, 8000), (32, 16, 500), "v4", True),
        ((32, 16, 500), (32, 8000), "v5e", False),
        ((8, 100), (1, 8, 1, 100), "v5e", False),
    ],
)
def test_reshapes_of_values(old, new, chip, warns):
    assert computed(lambda x: x.reshape(new), array(*old), topology=chip) == ["reshape?"] * warns


def test_types():
    def added(dtype, *shape, **options):
        return computed(lambda x: x + x, array(*shape, dtype=dtype), **options)

    assert added("int8", 32, 128) == ["narrow-integer"] and added("int16", 32, 128) == []
    assert added("int16", 1, space=SMEM) == ["scalar-integer"]
    assert added("int32", 1, space=SMEM) == added("bfloat16", 16, 128) == []
    assert added("float16", 16, 128) == ["float16?"]
    assert computed(jnp.exp, array(1, dtype="bfloat16"), space=SMEM) == ["scalar-float?"]
    with jax.enable_x64():
        assert added("float64", 8, 128) in (["64-bit"], ["lowering"], ["lowering", "64-bit"])


@pytest.mark.parametrize(
    ("left", "right", "result", "warned_on"),
    [
        ("int8", "int8", "int32", ["v4"]),
        ("int8", "int4", "int32", ["v4", "v5e"]),
        ("int32", "int32", "int32", ["v4", "v5e"]),
        ("bfloat16", "float8_e4m3b11fnuz", "float32", ["v4", "tpu7x"]),
        ("bfloat16", "float8_e4m3fn", "float32", []),
    ],
)
def test_matmul_operands(left, right, result, warned_on):
    def product(a, b):
        return lax.dot(a, b, preferred_element_type=result)

    inputs = array(128, 128, dtype=left), array(128, 128, dtype=right)
    for chip in ("v4", "v5e", "tpu7x"):
        assert computed(product, *inputs, topology=chip) == ["matmul?"] * (chip in warned_on)


def test_operations_of_later_chips():
    def gathered(shape, axis, chip):
        def take(x, indices):
            return jnp.take_along_axis(x, indices, axis)

        return computed(take, array(*shape), array(*shape, dtype="int32"), topology=chip)

    assert gathered((8, 128), 0, "v4") == gathered((8, 256), 1, "v5e") == ["gather?"]
    assert gathered((8, 128), 0, "v5e") == gathered((8, 128), 1, "v4") == []
    small = array(32, 128, dtype="int8")
    assert computed(lambda x: jnp.where(x > 0, x, 0), small, topology="v4") == ["generation?"]
    assert computed(lambda x: jnp.where(x > 0, x, 0), small) == []


def test_a_regular_semaphore_on_a_dma():
    def kernel(x_ref, o_ref, sem):
        pltpu.async_copy(x_ref, o_ref, sem)
        pl.semaphore_wait(sem)

    x = array(8, 128)
    call = pl.pallas_call(kernel, x, in_specs=[HBM], scratch_shapes=[pltpu.SemaphoreType.REGULAR])
    assert (broken(call, x), broken(call, x, topology="v6e")) == (["dma-semaphore?"], [])
