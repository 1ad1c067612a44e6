"""Each example against NumPy, in the simulator and before the TPU compiler."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import pallas_lab as lab
from pallas_lab import examples

# From the devices' blocks, stacked, to their results.
COLLECTIVES = {
    "ring_shift": lambda x: np.roll(x, 1, axis=0),
    "all_gather": lambda x: np.stack([np.concatenate(x)] * len(x)),
    "all_reduce": lambda x: np.stack([x.sum(0)] * len(x)),
    "reduce_scatter": lambda x: x.sum(0),
}


def whole_numbers(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype)


def on_ring(fn, n, in_specs=None, out_specs=None, topology="v5e:2x4"):
    return jax.shard_map(
        functools.partial(fn, axis_name="x"),
        mesh=lab.Topology(topology).mesh({"x": n}),
        in_specs=in_specs or P("x"),
        out_specs=out_specs or P("x"),
        check_vma=False,
    )


def gather_matmul(n, topology="v5e:2x4", **blocks):
    fn = functools.partial(examples.all_gather_matmul, **blocks)
    return on_ring(fn, n, (P("x"), P(None, "x")), P(None, "x"), topology)


def simulated(fn, *args, **options):
    run = lab.simulate(fn, *args, **options)
    assert run.findings == []
    return run.outputs


@pytest.mark.parametrize(("n", "dtype"), [(1, np.float32), (2, np.int32), (5, jnp.bfloat16)])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective_matches_numpy(name, n, dtype):
    x = whole_numbers(n, n * 16, 256, dtype=dtype)
    outputs = simulated(on_ring(getattr(examples, name), n), x.reshape(-1, 256))
    assert outputs.dtype == dtype
    np.testing.assert_array_equal(outputs, COLLECTIVES[name](x).reshape(-1, 256))


def test_collectives_follow_one_another_along_both_axes_of_a_mesh():
    def total(x):
        x = examples.all_gather(examples.reduce_scatter(x, "x"), "x")
        return examples.all_reduce(x, "y")

    mesh, spec = lab.Topology("v5e:2x4").mesh({"x": 4, "y": 2}), P(("x", "y"))
    fn = jax.shard_map(total, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    x = whole_numbers(8, 32, 1152)
    np.testing.assert_array_equal(simulated(fn, np.concatenate(x)), np.tile(x.sum(0), (8, 1)))


@pytest.mark.parametrize(("topology", "dtype"), [("v5e", jnp.bfloat16), ("v5p", np.float32)])
def test_matmul_reduces_blocks_that_do_not_divide(topology, dtype):
    a, b = whole_numbers(96, 384, dtype=dtype), whole_numbers(384, 256, dtype=dtype, seed=1)
    fn = functools.partial(examples.matmul, bm=64, bk=256, bn=128)
    expected = (a.astype(np.float32) @ b.astype(np.float32)).astype(dtype)
    np.testing.assert_array_equal(simulated(fn, a, b, topology=topology), expected)


@pytest.mark.parametrize("n", [1, 3])
def test_all_gather_matmul_matches_numpy(n):
    a, b = whole_numbers(n * 16, 256), whole_numbers(256, n * 256, seed=1)
    np.testing.assert_array_equal(simulated(gather_matmul(n, bm=8, bk=128, bn=128), a, b), a @ b)


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_double_buffered_applies_its_function_to_every_block(steps):
    x = whole_numbers(steps * 8, 128)
    fn = functools.partial(examples.double_buffered, lambda block: 2 * block + 1, rows=8)
    np.testing.assert_array_equal(simulated(fn, x), 2 * x + 1)


@pytest.mark.parametrize(("topology", "count"), [("v5p", 1), ("v6e", 1000), ("tpu7x", 1536)])
def test_embedding_lookup_matches_numpy_and_passes_lint(topology, count):
    table = np.arange(200 * 128, dtype=np.float32).reshape(200, 128)
    ids = np.random.default_rng(0).integers(0, 200, count, np.int32)
    outputs = simulated(examples.embedding_lookup, table, ids, topology=topology)
    np.testing.assert_array_equal(outputs, table[ids])
    assert lab.lint(examples.embedding_lookup, table, ids, topology=topology).findings == []


@pytest.mark.libtpu
@pytest.mark.parametrize(("topology", "dtype"), [("v5e", jnp.bfloat16), ("v5p", np.float32)])
def test_the_tpu_compiler_accepts_every_tensorcore_example(topology, dtype):
    def everything(x, w, axis_name):
        for name in COLLECTIVES:
            x = getattr(examples, name)(x, axis_name)
        x = examples.double_buffered(lambda block: block + 1, examples.matmul(x, w), rows=64)
        return examples.all_gather_matmul(x, w, axis_name)

    fn = on_ring(everything, 4, (P("x"), P()), topology=topology)
    shapes = (jax.ShapeDtypeStruct(shape, dtype) for shape in [(128, 256), (256, 256)])
    report = lab.compile(fn, *shapes).raise_on_error()
    assert len(report.kernels) == len(set(examples.__all__) - {"embedding_lookup"})


GOOD = np.zeros((128, 128), np.float32)


@pytest.mark.parametrize(
    ("fn", "args", "message"),
    [
        (examples.matmul, (GOOD[:5], GOOD), r"a has shape \(5, 128\).*multiple of 8 rows"),
        (examples.matmul, (GOOD, GOOD[0]), r"b has shape \(128,\)"),
        (examples.matmul, (GOOD[:0], GOOD), r"a has shape \(0, 128\)"),
        (examples.matmul, (GOOD, GOOD[:64]), "a has 128 columns, but b has 64 rows"),
        (examples.matmul, (GOOD, GOOD.astype(jnp.bfloat16)), "not float32 and bfloat16"),
        (examples.matmul, (GOOD.astype(bool), GOOD), "a is bool"),
        (examples.matmul, ([1.0], GOOD), "a must be an array, not a list"),
        (
            functools.partial(examples.matmul, bk=100),
            (GOOD, GOOD),
            "bk must be a positive multiple",
        ),
        (functools.partial(examples.double_buffered, abs, rows=0), (GOOD,), "rows must be"),
        (functools.partial(examples.all_gather, axis_name="x"), (GOOD,), "inside jax.shard_map"),
        (examples.embedding_lookup, (GOOD, GOOD[0]), "ids must be an int32 vector"),
        (examples.embedding_lookup, (GOOD.astype(jnp.bfloat16), np.int32([0])), "32-bit"),
        (examples.embedding_lookup, (GOOD, np.int32([0])), "no SparseCore"),
        (on_ring(examples.reduce_scatter, 8), (GOOD,), "multiple of 64 rows"),
    ],
)
def test_a_bad_call_says_what_is_needed(fn, args, message):
    with pytest.raises(lab.PallasLabError, match=message):
        lab.simulate(fn, *args)
