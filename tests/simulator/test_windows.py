import math

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_lab.program.ir import Var
from pallas_lab.record.regions import positions
from pallas_lab.simulator import windows
from pallas_lab.simulator.buffers import Buffer


def random_steps(rng, shape):
    steps, widened = [], False
    for kind in rng.choice(["index", "reshape", "transpose", "bitcast"], 4):
        if kind == "index":
            starts = [int(rng.integers(size)) * int(rng.integers(2)) for size in shape]
            strides = rng.choice([1, 1, 2], len(shape)).tolist()
            dims = [
                (start, len(range(start, size, stride)), stride)
                for start, size, stride in zip(starts, shape, strides, strict=True)
            ]
            if len(shape) > 2 and rng.integers(2):
                dims[0] = starts[0]
            argument, shape = tuple(dims), [dim[1] for dim in dims if isinstance(dim, tuple)]
        elif kind == "reshape":
            first = math.gcd(math.prod(shape), int(rng.choice([1, 2, 6, 8])))
            argument = shape = first, math.prod(shape) // first
        elif kind == "transpose":
            argument = tuple(rng.permutation(len(shape)).tolist())
            shape = [shape[axis] for axis in argument]
        elif widened or shape[-2] % 2:
            continue
        else:
            argument, widened = np.dtype(np.uint32), True
            shape = [*shape[:-2], shape[-2] // 2, shape[-1]]
        steps.append((str(kind), argument))
    return tuple(steps)


@pytest.mark.parametrize("seed", range(4))
def test_a_strided_view_agrees_with_one_that_lists_its_elements(seed):
    rng, var = np.random.default_rng(seed), Var((3, 4, 6, 8), np.dtype(jnp.bfloat16), "vmem")
    strided = 0
    for _ in range(100):
        steps = random_steps(rng, var.shape)
        shape, mask = windows._address(var, steps).shape, None
        if rng.integers(2):
            mask = np.zeros(shape, bool)
            mask[tuple(slice(*sorted(rng.integers(n + 1, size=2))) for n in shape[:1])] = True
        places = [windows._address(var, steps, mask, plain) for plain in (False, True)]
        strided += places[0].strided is not None
        data = rng.standard_normal(var.shape).astype(var.dtype)
        quick, listed = (windows.Window(Buffer(0, 0, var, 0, var.scope), at) for at in places)
        quick.buffer.data, listed.buffer.data = data, data.copy()
        np.testing.assert_array_equal(*(positions(w.region, var.shape) for w in (quick, listed)))
        np.testing.assert_array_equal(quick.read(7), listed.read(7))
        value = rng.integers(0, 100, quick.shape).astype(quick.dtype)
        quick.write(value), listed.write(value)
        assert quick.buffer.data.tobytes() == listed.buffer.data.tobytes()
    assert strided > 40


def test_a_view_of_a_huge_reshaped_ref_is_a_box():
    cache = Var((1 << 20, 16, 8, 128), np.dtype(jnp.bfloat16), "hbm")
    steps = ("reshape", (1 << 24, 8, 128)), ("index", ((35, 4, 1),))
    assert windows.address(cache, 0, steps).region == (2, 3, 3, 7, 0, 8, 0, 128)
