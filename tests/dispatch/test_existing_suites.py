"""What other people's tests do to their kernels."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import config
from jax._src.state.primitives import pin, unpin
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from tests.building import (
    HBM,
    REGULAR,
    TILE,
    case,
    counting,
    kinds,
    normal,
    outputs,
    ring,
    shaped,
    sharded,
)

X = normal(8, 128)
TensorCores = getattr(pltpu, "create_tensorcore_mesh", None) or pltpu.TensorCoreMesh


def double(x, out):
    out[...] = 2 * x[...]


def test_a_mesh_with_explicit_axes():
    x = normal(32, 128)
    with lab.simulating("v5e:2x2"):
        mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Explicit,))
        placed = jax.device_put(x, jax.NamedSharding(mesh, jax.P("d")))
        result = jax.jit(sharded(pl.pallas_call(double, TILE), mesh))(placed)
    np.testing.assert_array_equal(result, 2 * x)


def test_more_devices_than_host_threads():
    script = """
import jax, numpy as np, pallas_lab as lab
from jax.experimental import pallas as pl
x, mesh = np.ones((1024, 128), "f"), jax.sharding.Mesh(np.array(jax.devices()), ("d",))
call = pl.pallas_call(lambda x, out: out.set(x[...]), x[:128])
with lab.simulating():
    fn = jax.shard_map(call, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"), check_vma=False)
    assert (jax.jit(fn)(x) == 1).all()
"""
    environment = os.environ | {"PJRT_NPROC": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, timeout=120, check=True)


def test_no_device_holds_the_arrays_of_the_others():
    x = normal(8 * 256, 128)
    share = x[:256]
    with lab.simulating("v5e:2x4"):
        mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 4), ("a", "b"))
        spec = jax.P(("b", "a"))
        call = pl.pallas_call(double, share)
        fn = jax.shard_map(call, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        compiled = jax.jit(fn).lower(x).compile()
        np.testing.assert_array_equal(compiled(x), 2 * x)
    assert compiled.memory_analysis().temp_size_in_bytes <= 2 * share.nbytes


def test_stores_to_an_smem_ref_from_outside_with_the_default_core_count():
    def pair():
        scalars, cores = pl.empty_ref_like(pltpu.SMEM((2,), np.int32)), TensorCores(axis_name="c")

        def store():
            scalars[0], scalars[1] = 5, cores.shape["c"]

        pl.kernel(store, mesh=cores)()
        return scalars[...]

    with lab.simulating("v5e:1x1"):
        np.testing.assert_array_equal(jax.jit(pair)(), [5, 1])


@pytest.mark.parametrize("faulty", [False, True])
def test_the_pipeline_primitive_is_simulated_and_lowers(faulty):
    def kernel(x, out):
        spec = pl.BlockSpec((8, 128), lambda i, j: (j if faulty else i, 0))
        pltpu.emit_pipeline(double, grid=(2, 2), in_specs=[spec], out_specs=spec)(x, out)

    x, call = (
        normal(16, 128),
        pl.pallas_call(kernel, shaped(16, 128), in_specs=[HBM], out_specs=HBM),
    )
    with config.use_emit_pipeline_primitive(True):
        run = lab.simulate(call, x)
        assert lab.lint(call, x).ok
        with lab.simulating("v5e:1x1", allow=["output-revisit"]) as runs:
            jax.jit(call)(x).block_until_ready()
    assert kinds(run) == ["output-revisit"] * faulty and (run.outputs == 2 * x).all()
    assert kinds(runs[0]) == kinds(run)


def test_a_signal_to_the_semaphore_of_an_earlier_kernel():
    def meet(semaphore):
        pl.semaphore_signal(semaphore, device_id=(1 - lax.axis_index("x"),))
        pl.semaphore_wait(semaphore)

    def later(x, flag, out):
        meet(flag)
        out[...] = x[...]

    def both(x):
        spec, options = pl.BlockSpec(memory_space=pltpu.SEMAPHORE), pltpu.CompilerParams
        first = pl.pallas_call(
            lambda _: meet(pltpu.get_barrier_semaphore()),
            REGULAR(()),
            out_specs=spec,
            compiler_params=options(collective_id=3),
        )
        second = pl.pallas_call(
            later,
            TILE,
            in_specs=[pl.BlockSpec(), spec],
            compiler_params=options(skip_device_barrier=True),
        )
        return second(x, first())

    assert lab.simulate(sharded(both, ring(2)), normal(16, 128)).findings == []


def test_debug_prints_the_mosaic_module_every_time(capsys):
    for _ in range(2):
        with lab.simulating():
            pl.pallas_call(double, TILE, debug=True)(X)
        assert "arith.mulf" in capsys.readouterr().out
        lab.simulate(pl.pallas_call(double, TILE, debug=True), X)
        assert "arith.mulf" in capsys.readouterr().out


def test_a_run_time_grid_that_its_index_map_reads():
    def reverse(count, x):
        last = pl.BlockSpec((8, 128), lambda n: (pl.num_programs(0) - 1 - n, 0))
        own = pl.BlockSpec((8, 128), lambda n: (n, 0))
        return pl.pallas_call(double, x, grid=(count,), in_specs=[last], out_specs=own)(x)

    x = normal(16, 128)
    np.testing.assert_array_equal(outputs(reverse, np.int32([2]), x), 2 * np.roll(x, 8, 0))


def test_a_pinned_buffer():
    def fn(x):
        pinned = pin(x)
        call = pl.pallas_call(
            lambda *_: None, pinned, in_specs=[HBM], out_specs=HBM, input_output_aliases={0: 0}
        )
        return unpin(call(pinned))

    with lab.simulating():
        np.testing.assert_array_equal(jax.jit(fn)(X), X)


@pytest.mark.parametrize("algorithm", ["BF16_BF16_F32", "BF16_BF16_F32_X3", "F32_F32_F32"])
def test_a_named_dot_algorithm_rounds_as_it_says(algorithm):
    a, b = normal(8, 128), normal(128, 128, seed=1)
    got = outputs(lambda a, b: jnp.dot(a, b, precision=lax.DotAlgorithmPreset[algorithm]), a, b)
    if algorithm == "BF16_BF16_F32":
        a, b = (x.astype(jnp.bfloat16).astype(np.float32) for x in (a, b))
    np.testing.assert_allclose(got, a @ b, atol=1e-3)


def test_a_broadcast_that_transposes():
    def fn(x):
        return lax.broadcast_in_dim(x, (2, 4, 4), (2, 1))

    np.testing.assert_array_equal(outputs(fn, counting(4, 4)), fn(counting(4, 4)))


@pytest.mark.parametrize("apart", [False, True], ids=["one shard_map", "two"])
def test_a_barrier_that_two_calls_share(apart):
    def kernel(hop, x, out, sent, received):
        barrier, me = pltpu.get_barrier_semaphore(), lax.axis_index("x")
        pl.semaphore_signal(barrier, device_id=((me - hop) % 4,))
        pl.semaphore_wait(barrier)
        pltpu.async_remote_copy(x, out, sent, received, ((me + hop) % 4,)).wait()

    def shift(hop, collective_id):
        options, scratch = (
            pltpu.CompilerParams(collective_id=collective_id),
            [pltpu.SemaphoreType.DMA] * 2,
        )
        return pl.pallas_call(
            lambda *refs: kernel(hop, *refs), TILE, scratch_shapes=scratch, compiler_params=options
        )

    def there_and_back(second_id):
        there, back = shift(1, 0), shift(-1, second_id)
        if apart:
            return jax.jit(lambda x: sharded(back, mesh)(sharded(there, mesh)(x)))
        return jax.jit(sharded(lambda x: back(there(x)), mesh))

    mesh, x = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("x",)), normal(32, 128)
    with lab.simulating("v5e:2x2"):
        np.testing.assert_array_equal(there_and_back(1)(x), x)
        with pytest.raises(lab.KernelError, match="unsynchronized-entry"):
            there_and_back(0)(x)


def test_outputs_do_not_pass_for_real_after_an_allowed_unsupported():
    def kernel(out, counts, semaphore):
        pl.semaphore_signal(semaphore, -1)

    call = pl.pallas_call(kernel, (TILE, shaped(8, 128, dtype=np.int32)), scratch_shapes=[REGULAR])
    with pytest.warns(UserWarning, match="did not finish"), lab.simulating(allow=["unsupported"]):
        values, counts = call()
    assert np.isnan(values).all() and counts.min() > 2**30


def test_what_the_compiler_would_reject_is_a_warning():
    fn, args = case("rejected/sort_has_no_lowering").build(None)
    with lab.simulating() as runs:
        fn(*args)
    assert kinds(runs[0]) == ["compile-error"] and runs[0].ok


@pytest.mark.parametrize("tile", [128, 512])
def test_a_tiled_matmul_rounds_as_xlas_does(tile):
    a, b = normal(128, 512), normal(512, 128, seed=1)

    def kernel(a_ref, b_ref, out_ref):
        out_ref[...] = sum(
            a_ref[:, k : k + tile] @ b_ref[k : k + tile] for k in range(0, 512, tile)
        )

    with lab.simulating("v5e:1x1"):
        got = pl.pallas_call(kernel, jax.ShapeDtypeStruct((128, 128), np.float32))(a, b)
        assert "split" not in str(jax.make_jaxpr(jnp.dot)(a, b))
        assert jax.jit(jnp.dot).lower(a, b).as_text().count("stablehlo.dot_general") == 4
        np.testing.assert_array_equal(got, jnp.dot(a, b))
    by_passes = sum(jnp.dot(a[:, k : k + 128], b[k : k + 128]) for k in range(0, 512, 128))
    np.testing.assert_array_equal(got, by_passes)


def test_a_failing_kernel_that_pallas_refuses_raises_its_exception_too():
    def kernel(x, out):
        out[:4] = x[:4].sort()

    refused = pytest.raises(NotImplementedError, match=r"(?s)compile-error.*sort.*uninitialized")
    with refused as caught, lab.simulating():
        pl.pallas_call(kernel, TILE)(X)
    assert isinstance(caught.value, lab.KernelError)
    assert kinds(caught.value) == ["uninitialized-read"]


@pytest.mark.parametrize(("topology", "count"), [("v5e:2x2", 1), ("v5p:2x2x1", 2)])
def test_the_default_core_count_inside_a_shard_map_of_cpus(topology, count):
    def scale(x):
        return x * TensorCores(axis_name="c").shape["c"]

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("x",))
    with lab.simulating(topology):
        np.testing.assert_array_equal(jax.jit(sharded(scale, mesh))(X), count * X)


@pytest.mark.parametrize("function", [jnp.exp, jnp.tanh, jnp.sin, jax.nn.sigmoid])
def test_a_function_has_the_same_bits_in_a_kernel_and_outside(function):
    def kernel(x, out):
        out[...] = function(x[...])

    x = normal(8, 128)
    with lab.simulating("v5e:1x1"):
        np.testing.assert_array_equal(pl.pallas_call(kernel, x)(x), function(x))


def test_a_suite_may_mock_the_chips_description(monkeypatch):
    monkeypatch.setattr(pltpu, "get_tpu_info", object)
    x = normal(8, 128)
    with lab.simulating("v5e:1x1"):
        np.testing.assert_array_equal(jax.jit(pl.pallas_call(double, x))(x), 2 * x)
