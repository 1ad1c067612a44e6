"""A rerun never gives the result of code or values that have since changed."""

import dataclasses
import functools
import types

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl

from pallas_lab.frontend.tracing.tracer import trace
from tests.building import TILE, outputs

ONES = np.ones((8, 128), np.float32)


@dataclasses.dataclass
class Settings:
    scale: float = 2


EDITS = {
    "a global": ("scale = 2", "scale", "scale = 3"),
    "a helper": ("def get(): return 2", "get()", "def get(): return 3"),
    "a list": ("scales = [2]", "scales[0]", "scales[0] = 3"),
    "a dict": ("scales = {'a': 2}", "scales['a']", "scales['a'] = 3"),
    "an array": ("scales = np.array([2.])", "float(scales[0])", "scales[0] = 3"),
    "an attribute": ("settings = Settings()", "settings.scale", "settings.scale = 3"),
    "a class attribute": ("class Box: scale = 2", "Box.scale", "Box.scale = 3"),
    "a module": ("own = types.ModuleType('own'); own.scale = 2", "own.scale", "own.scale = 3"),
    "a default": ("def get(n=2): return n", "get()", "get.__defaults__ = (3,)"),
    "a jitted helper": ("scale = 2\nget = jax.jit(lambda: scale)", "get()", "scale = 3"),
    "a partial": ("get = functools.partial(lambda n: n, n=2)", "get()", "get.keywords['n'] = 3"),
    "the environment": (
        "import os; os.environ['SCALE'] = '2'",
        "int(os.getenv('SCALE'))",
        "os.environ['SCALE'] = '3'",
    ),
}


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["plain", "jitted"])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_shows_in_the_next_run(name, wrap, monkeypatch):
    monkeypatch.setenv("SCALE", "")
    before, factor, after = EDITS[name]
    cell = {
        "__name__": "__main__",
        "np": np,
        "jax": jax,
        "types": types,
        "functools": functools,
        "Settings": Settings,
    }
    exec(f"{before}\ndef kernel(x, out): out[...] = x[...] * {factor}", cell)
    fn = wrap(pl.pallas_call(cell["kernel"], TILE))
    assert (outputs(fn, ONES) == 2).all()
    exec(after, cell)
    assert (outputs(fn, ONES) == 3).all()


def test_an_unchanged_function_is_traced_once():
    def kernel(x, out):
        out[...] = x[...]

    fn = pl.pallas_call(kernel, TILE)
    assert trace(fn, [ONES]).closed_jaxpr is trace(fn, [2 * ONES]).closed_jaxpr
