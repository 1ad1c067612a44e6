"""A rerun never gives the result of code or values that have since changed."""

import dataclasses
import functools
import types

import jax
import jax.extend
import numpy as np
import pytest
from jax.experimental import hijax
from jax.experimental import pallas as pl
from jax.interpreters import mlir

import pallas_lab as lab
from pallas_lab.dispatch import running
from pallas_lab.examples.known_verdicts import ROWS, awaited_copy
from pallas_lab.frontend.tracing.tracer import trace
from tests.building import TILE, built, case_names, kinds, outputs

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
    "a method": (
        "class Box:\n def get(self): return 2\nbox = Box()",
        "box.get()",
        "Box.get = lambda self: 3",
    ),
    "a name read with getattr": ("own = Settings()", "getattr(own, 'sca' + 'le')", "own.scale = 3"),
    "a library's constant": ("import math; math.scale = 2", "math.scale", "math.scale = 3"),
    "a file": ("path.write_text('2')", "int(path.read_text())", "path.write_text('3')"),
    "a custom_jvp": (
        "scale = 2.\nget = jax.custom_jvp(lambda: scale); get.defjvp(max)",
        "get()",
        "scale = 3.",
    ),
    "a checkpoint": ("scale = 2\nget = jax.checkpoint(lambda: scale)", "get()", "scale = 3"),
    "the environment": (
        "import os; os.environ['SCALE'] = '2'",
        "int(os.getenv('SCALE'))",
        "os.environ['SCALE'] = '3'",
    ),
}


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["plain", "jitted"])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_shows_in_the_next_run(name, wrap, monkeypatch, tmp_path):
    monkeypatch.setenv("SCALE", "")
    before, factor, after = EDITS[name]
    cell = {
        "__name__": "__main__",
        "np": np,
        "path": tmp_path / "scale",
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


def test_later_stages_are_shared_only_by_equal_programs():
    def kernel(x, out):
        out[...] = x[...] * scale

    fn, derived = pl.pallas_call(kernel, TILE), []
    for scale in (0.0, 0.0, -0.0):  # noqa: B007
        derived.append(trace(fn, [ONES]).derived)
    assert derived[0] is derived[1] is not derived[2]


@pytest.mark.parametrize("name", [*case_names("speed"), "sparsecore/sc_shared_scatter_add"])
def test_an_unchanged_kernel_shares_its_later_stages(name):
    fn, args, topology = built(name)
    assert trace(fn, args, topology).derived is trace(fn, args, topology).derived


def test_python_specialising_a_kernel_is_no_edit():
    def kernel(x, out):
        out[...] = x.at[:8][...]

    fn = pl.pallas_call(kernel, TILE)
    assert len({id(trace(fn, [ONES]).derived) for _ in range(12)}) == 1


def test_a_scope_that_closes_over_another_ref():
    def kernel(x, y, out):
        chosen = (x, y)[which]
        pl.run_scoped(lambda: out.__setitem__(..., chosen[...]))

    for which in (0, 1):
        assert (outputs(pl.pallas_call(kernel, TILE), 0 * ONES, ONES) == which).all()


def test_a_function_that_jax_numpy_calls_is_traced_again():
    def fn(x):
        return jax.numpy.piecewise(x, [x > 0], [scaled])

    def scaled(x):
        return x * scale

    for scale in (2, 3):
        assert (outputs(fn, ONES) == scale).all()


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["plain", "jitted"])
def test_a_constant_that_changed_in_place_serves_no_later_run(wrap):
    weights = 2 * ONES
    fn = wrap(lambda x: x * weights)
    trace(fn, [ONES])
    weights += 1
    assert (outputs(fn, ONES) == 3).all()
    weights = 2 * ONES
    assert (outputs(fn, ONES) == 2).all()


def test_a_closed_over_ref_is_read_anew():
    ref = jax.new_ref(jax.numpy.float32(2))
    fn = jax.jit(lambda x: x * ref[...])
    assert (outputs(fn, ONES) == 2).all()
    ref[...] = 3.0
    assert (outputs(fn, ONES) == 3).all()


def test_a_flag_that_changes_values_after_tracing():
    def draw():
        return jax.random.bits(jax.random.key(0), (8,))

    for flag in (True, False):
        with jax.threefry_partitionable(flag):
            np.testing.assert_array_equal(outputs(draw), draw())


def test_an_edited_lowering_rule():
    scaled = jax.extend.core.Primitive("scaled")
    scaled.def_abstract_eval(lambda x: x)
    for factor in (2, 3):
        rule = mlir.lower_fun(lambda x, factor=factor: x * factor, multiple_results=False)
        mlir.register_lowering(scaled, rule)
        assert (outputs(scaled.bind, ONES) == factor).all()


def test_an_edited_rule_for_a_results_type():
    head = jax.extend.core.Primitive("head")
    for rows in (2, 3):
        head.def_abstract_eval(lambda x, rows=rows: x.update(shape=(rows, 128)))
        rule = mlir.lower_fun(lambda x, rows=rows: x[:rows], multiple_results=False)
        mlir.register_lowering(head, rule)
        found = outputs(lambda x: (top := head.bind(x)) * len(top), ONES)
        np.testing.assert_array_equal(found, rows * ONES[:rows], strict=True)


def behind_a_lowering_rule(helper):
    primitive = jax.extend.core.Primitive("helped")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(lambda x: helper(x), multiple_results=False))
    return primitive.bind


def behind_an_expansion(helper):
    class Helped(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):  # JAX 0.12, 0.10
        def __init__(self, aval):
            self.in_avals, self.out_aval, self.params = (aval,), aval, {}
            super().__init__()

        def expand(self, x):
            return helper(x)

    return lambda x: Helped(jax.typeof(x))(x)


@pytest.mark.parametrize("hide", [behind_a_lowering_rule, behind_an_expansion])
def test_an_edited_function_that_only_a_primitive_calls(hide):
    fn = hide(jax.jit(lambda x: x * factor))
    for factor in (2, 3):
        assert (outputs(fn, ONES) == factor).all()
        executable = running._compile(trace(fn, [ONES]), jax.devices(), ())
        assert (executable(ONES)[0] == factor).all()


def test_lint_sees_an_edited_kernel_that_only_a_primitive_calls():
    def kernel(x, out):
        out[...] = operation(x[...])

    fn = behind_an_expansion(jax.jit(lambda x: pl.pallas_call(kernel, TILE)(x)))
    for operation in (jax.numpy.exp, jax.numpy.sort):
        assert lab.lint(fn, ONES).ok == (operation is jax.numpy.exp)


def test_an_edited_backward_kernel():
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (awaited_copy(faulty)(g),))
    grad = jax.grad(lambda x: identity(x).sum())
    for faulty in (False, True):
        assert kinds(lab.simulate(grad, ROWS)) == ["race"] * faulty
