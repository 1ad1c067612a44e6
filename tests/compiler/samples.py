"""Small kernels for the compiler's tests."""

import inspect

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

import pallas_lab as lab


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def double(x_ref, o_ref):
    o_ref[...] = 2 * x_ref[...]


def exp_of_product(x_ref, o_ref):
    x = x_ref[...]
    product = jnp.dot(x, x)
    o_ref[...] = jnp.exp(product)


def blocked(kernel, rows, columns=128, dtype="float32", steps=4, **options):
    """The kernel over `steps` blocks of rows, and its argument."""
    x = array(steps * rows, columns, dtype=dtype)
    spec = pl.BlockSpec((rows, columns), lambda i: (i, 0))
    return pl.pallas_call(kernel, x, grid=(steps,), in_specs=[spec], out_specs=spec, **options), x


def compiled(kernel, rows=128, topology="v5e", **options):
    return lab.compile(*blocked(kernel, rows, **options), topology=topology)


def line_of(function, text):
    """The number of the function's one line that contains `text`."""
    lines, first = inspect.getsourcelines(function)
    [found] = [n for n, line in enumerate(lines, first) if text in line]
    return found
