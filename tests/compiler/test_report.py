import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AxisType, NamedSharding

import pallas_lab as lab
from pallas_lab.compiler import service
from pallas_lab.frontend.jaxprs import equations
from pallas_lab.frontend.tracing.tracer import trace
from tests.compiler.samples import (
    array,
    blocked,
    compiled,
    double,
    exp_of_product,
    line_of,
)
from tests.kernels import cases


def counts_by_line(kernel):
    return {count.location.line: count for count in kernel.lines if count.location}


@pytest.mark.libtpu
@pytest.mark.parametrize(
    "name",
    [
        "correct/allreduce_2d_mesh",
        "correct/core_exchange_with_barrier",
        "correct/emit_pipeline_row_sums",
        "correct/megacore_matmul",
        "production/flash_attention",
        "production/threefry",
    ],
)
def test_good_kernels_compile_with_every_panel(name):
    case = cases.load(cases.HERE / f"{name}.py")
    topology = lab.Topology(case.TOPOLOGY)
    fn, args = case.build(topology.mesh(case.MESH) if case.MESH else None)
    report = lab.compile(fn, *args, topology=topology).raise_on_error()
    assert report.kernels
    for kernel in report.kernels:
        assert kernel.missing == {}
        assert len(kernel.utilization.used) == len(kernel.bundles)
        assert 0 <= kernel.vmem_bytes <= kernel.vmem_limit_bytes
        assert kernel.line_counts


@pytest.mark.libtpu
def test_a_repeated_operation_is_charged_to_its_own_line():
    def kernel(x_ref, o_ref):
        x = x_ref[...]
        a = jnp.where(x > 1, x * x, x)
        b = jnp.where(a > 2, a * a, a)
        o_ref[...] = b

    [result] = compiled(kernel, 64).kernels
    counts = counts_by_line(result)
    registers = 64 // 8
    assert counts[line_of(kernel, "a = ")].by_unit["vector"] == 3 * registers
    assert counts[line_of(kernel, "b = jnp")].by_unit["vector"] == 3 * registers
    assert counts[line_of(kernel, "x = ")].by_unit["load"] == registers
    assert counts[line_of(kernel, "= b")].by_unit["store"] == registers


@pytest.mark.libtpu
def test_every_stage_links_back_to_the_source():
    [kernel] = compiled(exp_of_product).kernels
    product = (exp_of_product.__code__.co_filename, line_of(exp_of_product, "jnp.dot"))
    assert [stage.kind for stage in kernel.stages[:2] + kernel.stages[-2:]] == [
        *("jaxpr", "mosaic", "hlo", "bundles")
    ]
    for name, word in (("jaxpr", "dot_general"), ("original", ".matmul"), ("bundles", "vmatmul")):
        assert {frame for text, frame in kernel.stage(name).rows if word in text} == {product}
    assert "tpu_custom_call" in kernel.stage("hlo").text
    assert "#loc" not in kernel.stage("original").text
    assert "\n+" in kernel.stage("apply-vector-layout").diff(kernel.stage("original"))
    with pytest.raises(lab.PallasLabError, match="It has: jaxpr, original"):
        kernel.stage("llvm")


@pytest.mark.libtpu
def test_spills_agree_with_the_compilers_own_table():
    [kernel] = compiled(exp_of_product, 384, columns=384).kernels
    totals = dict(zip(kernel.utilization.units, kernel.utilization.used.sum(axis=0), strict=True))
    assert kernel.spills == totals["VSTORE:SPILL"] > 0
    assert kernel.fills == totals["VLOAD:FILL"]
    assert sum(count.by_unit["mxu"] for count in kernel.lines if not count.location) == 0


@pytest.mark.libtpu
def test_kernels_are_distinct_and_in_order():
    small, x = blocked(double, 64, steps=8)
    large, _ = blocked(double, 256, steps=2)
    unused, _ = blocked(exp_of_product, 128)

    def fn(x):
        unused(x)
        return small(large(small(x)))

    traced = trace(fn, [x])
    report = service.compile_traced(traced).raise_on_error()
    dropped, first, second = report.kernels
    calls = [e for e in equations(traced.closed_jaxpr.jaxpr) if e.primitive.name == "pallas_call"]
    assert [report.kernel_for(e.params["jaxpr"]) for e in calls] == [dropped, first, second, first]
    assert (first.name, first.calls, second.name, second.calls) == ("double", 2, "double_2", 1)
    stores = [sum(count.by_unit["store"] for count in k.lines) for k in (first, second)]
    assert stores == [8, 32]
    assert "64x128" in first.stage("original").text and "256x128" in second.stage("original").text
    assert "nothing uses its result" in dropped.missing["bundles"]


@pytest.mark.libtpu
@pytest.mark.parametrize("interpret", [True, pltpu.InterpretParams()], ids=["hlo", "tpu"])
def test_interpret_is_overridden(interpret):
    call, x = blocked(double, 128, interpret=interpret)
    looped = jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, y: call(y), x))
    assert lab.compile(looped, x).raise_on_error().kernels[0].bundles


@pytest.mark.libtpu
def test_a_transformed_kernel_keeps_its_name_and_prints_around_it_are_left_out():
    call, _ = blocked(double, 8)

    def fn(x):
        jax.debug.print("{}", x.sum(), ordered=True)
        return jax.vmap(call)(x)

    [kernel] = lab.compile(jax.jit(fn), array(3, 32, 128)).raise_on_error().kernels
    assert (kernel.name, kernel.missing) == ("double", {})


def sharded(mesh):
    call = pl.pallas_call(double, array(8, 128))
    spec = jax.P("x")
    return jax.shard_map(call, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)


@pytest.mark.libtpu
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("devices", ["cpu", "stand-ins", "two slices"])
def test_meshes_and_sharded_arguments(devices, kind):
    if devices == "cpu":
        mesh = jax.make_mesh((4,), ("x",), axis_types=(kind,))
        x = jax.device_put(np.ones((32, 128), np.float32), NamedSharding(mesh, jax.P("x")))
    else:
        topology = lab.Topology("v6e:2x2", slices=1 + (devices == "two slices"))
        mesh = topology.mesh({"x": len(topology.devices)}, axis_types=kind)
        sharding = NamedSharding(mesh, jax.P("x"))
        x = jax.ShapeDtypeStruct((8 * mesh.size, 128), np.float32, sharding=sharding)
    report = lab.compile(sharded(mesh), x).raise_on_error()
    assert report.topology.name == ("v5e:2x2" if devices == "cpu" else "v6e:2x2")
    assert "num_partitions=4" in report.kernels[0].stage("hlo").text


@pytest.mark.libtpu
def test_a_mesh_that_is_only_ambient():
    with jax.set_mesh(lab.Topology("v5p:4x4x4").mesh({"x": 64})):
        report = lab.compile(sharded(None), array(8 * 64, 128)).raise_on_error()
    assert "num_partitions=64" in report.kernels[0].stage("hlo").text


@pytest.mark.libtpu
def test_pytrees_scalars_keys_and_no_kernel():
    def fn(tree, scale, key):
        return {"y": tree["x"] * scale + jax.random.normal(key, (8,))}

    report = lab.compile(fn, {"x": np.ones(8)}, 2.0, jax.random.key(0))
    assert report.ok and "calls no Pallas kernel" in repr(report)


@pytest.mark.libtpu
def test_an_unchanged_kernel_comes_from_the_cache_and_a_changed_one_does_not():
    def report(factor):
        def kernel(x_ref, o_ref):
            o_ref[...] = factor * x_ref[...]

        return compiled(kernel, 8)

    service.clear_cache()
    first = report(3.0)
    again = report(3.0)
    changed = report(5.0)
    assert [r.log[-1].cached for r in (first, again, changed)] == [False, True, False]
    assert [step.stage for step in again.log] == ["trace", "lower", "compile"]
    assert "5.0" in changed.kernels[0].stage("bundles").text


@pytest.mark.libtpu
def test_diff_keeps_each_version_of_an_edited_file(tmp_path):
    path = tmp_path / 'naïve "kernel".py'

    def version(expression):
        path.write_text(f"import jax.numpy as jnp\ndef kernel(x, o):\n    o[...] = {expression}\n")
        module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("k", path))
        exec(compile(path.read_text(), path, "exec"), vars(module))
        return compiled(module.kernel)

    before, after = version("x[...] + 1"), version("jnp.tanh(x[...] + 1) * 3")
    diff = before.diff(after)
    assert list(after.kernels[0].line_counts) == [(str(path), 3)]
    assert diff.totals.set_index("measure").change["vector"] > 0
    lines = diff.lines.set_index("source")
    assert (
        lines.after["o[...] = x[...] + 1"] == lines.before["o[...] = jnp.tanh(x[...] + 1) * 3"] == 0
    )
    assert "tanh" in diff.stage("jaxpr") and "tanh" in repr(diff)
    with pytest.raises(lab.PallasLabError, match="another result"):
        before.diff("after")


@pytest.mark.libtpu
def test_compile_for_gives_a_row_for_each_chip():
    def touch(x_ref, o_ref):
        o_ref[:8] = x_ref[:8]

    reports = lab.compile_for(*blocked(touch, 1536, columns=1024, steps=16))
    table = reports.table.set_index("topology")
    assert list(table.verdict) == ["rejected"] * 3 + ["compiles"] * 2
    assert table.vmem_bytes["v6e:2x2"] == 24 * 2**20
    assert reports["v6e"].ok and not reports.ok and "needs 24 MiB" in repr(reports)


@pytest.mark.libtpu
def test_compile_for_builds_a_mesh_on_each_topology():
    reports = lab.compile_for(sharded, array(32, 128), topologies=["v4", "tpu7x"], mesh={"x": 4})
    assert reports.ok and list(reports) == ["v4:2x2x1", "tpu7x:2x2x1"]


def test_a_host_callback_is_reported_as_unchecked():
    report = lab.compile(lambda x: jax.pure_callback(np.sin, array(8), x), array(8))
    assert (report.verdict, report.findings[0].kind) == ("not checked", "unsupported")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: lab.compile(abs, 1, topology="v9"), "Unknown topology"),
        (lambda: lab.compile(abs, 1, timeout_seconds=0), "positive"),
        (lambda: lab.compile(abs, 1, timeout_seconds="1"), "positive"),
        (lambda: lab.compile_for(abs, 1, topologies="v5e"), "takes a list"),
    ],
)
def test_wrong_calls_raise(call, cause):
    with pytest.raises(lab.PallasLabError, match=cause):
        call()


def test_lint_joins_calls_to_kernels_and_names_refs_as_the_simulator_does():
    def packed(*refs):
        a_ref, out_ref = refs
        out_ref[...] = a_ref[...]

    small, x = blocked(packed, 64, steps=8, interpret=True)
    large, _ = blocked(packed, 256, steps=2)
    first, second = lab.lint(lambda x: small(large(small(x))), x).raise_on_error().kernels
    assert (first.name, second.name, len(first.site.calls)) == ("packed", "packed_2", 2)
    assert [buffer.name for buffer in second.buffers] == ["a_ref", "out_ref"]
    assert second.buffer_bytes == 4 * first.buffer_bytes == 4 * 256 * 128 * 4
