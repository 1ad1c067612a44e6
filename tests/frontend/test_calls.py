"""The ways in which a function can reach a kernel, under `simulate` and `simulating` alike."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import fuser
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P

import pallas_lab as lab
from tests.building import DMA, HBM, TILE, normal, outputs, sharded

SEMAPHORE = pl.BlockSpec(memory_space=pltpu.SEMAPHORE)


def add_one(x, out):
    out[...] = x[...] + 1


plus_one = pl.pallas_call(add_one, TILE)


def intercepted(fn, *args):
    with lab.simulating() as runs:
        found = fn(*args) if hasattr(fn, "lower") else jax.jit(fn)(*args)
    assert runs
    return found


@pytest.fixture(params=[outputs, intercepted])
def run(request):
    return request.param


def cpus(**axes):
    devices = np.array(jax.devices()[:4]).reshape(tuple(axes.values()))
    return jax.sharding.Mesh(devices, tuple(axes))


def test_kernels_that_close_over_refs_and_pass_a_semaphore(run):
    def copy(refs):
        source, target = refs
        start = pl.pallas_call(
            lambda sem: pltpu.make_async_copy(source, target, sem).start(),
            DMA(()),
            out_specs=SEMAPHORE,
        )
        finish = pl.pallas_call(
            lambda sem: pltpu.make_async_copy(source, target, sem).wait(), (), in_specs=[SEMAPHORE]
        )
        finish(start())

    x = normal(8, 128)
    found = run(lambda x: pl.run_state(copy)((x, jnp.zeros_like(x)))[1], x)
    np.testing.assert_array_equal(found, x)


def test_a_kernel_that_closes_over_a_scalar(run):
    one_core = getattr(pltpu, "create_tensorcore_mesh", None) or pltpu.TensorCoreMesh

    def pick(x, row):
        def body(x, out):
            pltpu.sync_copy(x.at[row], out)

        return pl.kernel(body, TILE, mesh=one_core(axis_name="core", num_cores=1))(x)

    x = normal(3, 8, 128)
    np.testing.assert_array_equal(run(pick, x, np.int32(2)), x[2])


def composite(x):
    return lax.composite(plus_one, name="lab.plus_one")(x)


def for_each_platform(x):
    return lax.platform_dependent(x, tpu=plus_one, default=lambda x: x)


def after_a_batched_loop(x):
    count = jax.vmap(lambda end: lax.while_loop(lambda n: n < end, lambda n: n + 1, 0))
    return plus_one(x + count(jnp.arange(128)) - jnp.arange(128))


def unfused(x):
    return fuser.fusible(lambda given, _: plus_one(given()))(x)


with_tpu_flags = jax.jit(plus_one, compiler_options={"xla_tpu_scoped_vmem_limit_kib": 4096})


@pytest.mark.parametrize(
    "fn", [composite, unfused, for_each_platform, after_a_batched_loop, with_tpu_flags]
)
def test_what_surrounds_a_kernel(run, fn):
    np.testing.assert_array_equal(run(fn, np.ones((8, 128), np.float32)), np.full((8, 128), 2))


def test_a_kernel_that_one_device_calls(run):
    def fn(x):
        return lax.cond(lax.axis_index("x") == 2, plus_one, lambda x: x, x)

    x = normal(32, 128)
    expected = x + (np.arange(32) // 8 == 2)[:, None]
    np.testing.assert_array_equal(run(sharded(fn, cpus(x=4)), x), expected)


def test_nested_shard_maps(run):
    def over(axis, fn, **mesh):
        specs = {"in_specs": P(axis), "out_specs": P(axis)}
        return jax.shard_map(fn, axis_names={axis}, check_vma=False, **specs, **mesh)

    fn, x = over("x", lambda x: over("y", plus_one)(x), mesh=cpus(x=2, y=2)), normal(32, 128)
    np.testing.assert_array_equal(run(fn, x), x + 1)


def test_refs_taken_as_args_get_the_names_of_their_variables():
    def begin(source, *rest):
        pltpu.async_copy(source, *rest)

    def kernel(*refs):
        weights, staged, arrival = refs
        begin(weights, staged, arrival)

    fn = pl.pallas_call(functools.partial(kernel), TILE, in_specs=[HBM], scratch_shapes=[DMA])
    found = lab.simulate(fn, normal(8, 128))
    assert found.findings[0].message.startswith("arrival still holds")
    assert "staged" in str(found.findings[1])


def test_a_ref_passed_into_shard_map(run):
    def update(ref):
        ref[...] = plus_one(ref[...])

    def fn(x):
        ref = jax.new_ref(x)
        jax.shard_map(update, mesh=cpus(x=4), in_specs=P("x"), out_specs=None, check_vma=False)(ref)
        return ref[...]

    x = normal(32, 128)
    np.testing.assert_array_equal(run(fn, x), x + 1)


def test_a_named_grid_axis_under_vmap():
    def kernel(x, out):
        out[...] = x[...] + lax.axis_index("rows")

    rows = pl.BlockSpec((8, 128), lambda i: (i, 0))
    x = np.zeros((2, 24, 128), np.int32)
    fn = pl.pallas_call(kernel, x[0], grid=(("rows", 3),), in_specs=[rows], out_specs=rows)
    assert outputs(jax.vmap(fn), x)[:, ::8, 0].tolist() == [[0, 1, 2]] * 2


def test_a_suites_strict_settings_do_not_reach_the_simulator(run):
    def kernel(x, out):
        rounded = pltpu.stochastic_round(
            x[...], jnp.zeros((8, 128), jnp.uint32), target_dtype=jnp.bfloat16
        )
        out[...] = rounded.astype(jnp.float32)

    x = np.full((8, 128), 3, np.float32)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        np.testing.assert_array_equal(run(pl.pallas_call(kernel, TILE), x), x)


@pytest.mark.parametrize("through_a_ref", [False, True])
def test_a_value_keeps_its_contents_when_a_later_kernel_takes_its_memory(run, through_a_ref):
    def overwrite(row, x, y, done):
        def kernel(x, y, done, *_):
            pltpu.async_copy(x.at[row], y, done).wait()

        if not through_a_ref:
            specs = {"in_specs": [HBM, HBM, SEMAPHORE], "out_specs": HBM}
            return pl.pallas_call(kernel, TILE, input_output_aliases={1: 0}, **specs)(x, y, done)
        refs = jax.new_ref(x), jax.new_ref(y), jax.new_ref(done, memory_space=pltpu.SEMAPHORE)
        one_core = getattr(pltpu, "create_tensorcore_mesh", None) or pltpu.TensorCoreMesh
        pl.kernel(lambda: kernel(*refs), mesh=one_core(axis_name="core", num_cores=1))()
        return jax.freeze(refs[1])

    def fn(x):
        done = pl.pallas_call(lambda _: None, DMA(()), out_specs=SEMAPHORE)()
        first = overwrite(0, x, x[2], done)
        return first, first.T, overwrite(1, x, first, done)

    x = normal(3, 8, 128)
    for found, expected in zip(run(fn, x), (x[0], x[0].T, x[1]), strict=True):
        np.testing.assert_array_equal(found, expected)
