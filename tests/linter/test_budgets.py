"""Whether buffers fit in VMEM, SMEM and HBM."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from pallas_lab.linter import budgets
from pallas_lab.topology import GENERATIONS
from tests.compiler.samples import array, blocked
from tests.linter.kernels import HBM, SMEM, broken, copy


@pytest.mark.parametrize(
    ("index_map", "mode", "copies"),
    [
        (lambda i, j: (i, 0), None, 2),
        (lambda i, j: (j, 0), None, 1),
        (lambda i, j: (0, 0), None, 1),
        (lambda i, j: (i, 0), pl.Buffered(1), 1),
    ],
)
def test_buffer_counts(index_map, mode, copies):
    x, spec = array(4 * 1536, 1024), pl.BlockSpec((1536, 1024), index_map, pipeline_mode=mode)
    call = pl.pallas_call(copy, x, grid=(4, 1), in_specs=[spec], out_specs=spec)
    [kernel] = lab.lint(call, x).kernels
    assert kernel.buffer_bytes == 2 * copies * 6 * 2**20
    assert broken(call, x) == ["vmem"] * (copies == 2)


def test_each_source_of_the_vmem_limit(monkeypatch):
    call, x = blocked(copy, 1536, columns=1024)
    raised = pltpu.CompilerParams(vmem_limit_bytes=24 * 2**20)
    assert broken(call, x) == ["vmem"] and broken(call, x, topology="v6e") == []
    assert broken(*blocked(copy, 1536, columns=1024, compiler_params=raised)) == []
    assert broken(*blocked(copy, 1536, columns=1024, compiler_params=raised), topology="v4")
    assert broken(jax.jit(call, compiler_options={"xla_tpu_scoped_vmem_limit_kib": 30000}), x) == []
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_tpu_scoped_vmem_limit_kib=30000")
    assert broken(call, x) == []


def test_padding_counts_and_whole_operands_may_lie_outside_the_limit():
    assert broken(*blocked(copy, 2**14, columns=1)) == ["vmem"]
    for rows, expected in ((2**14, []), (3 * 2**13, ["vmem?"]), (2**16, ["vmem"])):
        assert broken(pl.pallas_call(copy, array(rows, 128)), array(rows, 128)) == expected


@pytest.mark.parametrize(("nested", "expected"), [(False, []), (True, ["vmem"])])
def test_scopes_add_up_only_when_nested(nested, expected):
    def scope(o_ref, inner=lambda: None):
        def body(buffer):
            inner()
            o_ref[...] = buffer[:8]

        pl.run_scoped(body, pltpu.VMEM((20_000, 128), jnp.float32))

    def kernel(o_ref):
        if nested:
            scope(o_ref, lambda: scope(o_ref))
        else:
            scope(o_ref)
            scope(o_ref)

    assert broken(pl.pallas_call(kernel, array(8, 128))) == expected


def test_smem_and_hbm():
    def nothing(x_ref, o_ref):
        pass

    def taking(x, spec):
        return broken(pl.pallas_call(nothing, array(8, 128), in_specs=[spec]), x)

    assert taking(array(2**21), SMEM) == ["smem"] and taking(array(2**17), SMEM) == []
    assert taking(array(2**15, 2**20), HBM) == ["hbm"] and taking(array(2**11, 2**20), HBM) == []
    assert broken(lambda x: x + 1, array(2**15, 2**20)) == ["hbm"]
    assert broken(lambda x: x + 1, array(3 * 2**10, 2**20)) == ["hbm?"]
    mesh = lab.Topology("v5e:4x4").mesh({"x": 16})
    spread = jax.shard_map(lambda x: x + 1, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    assert broken(spread, array(2**14, 2**20), topology="v5e:4x4") == []


@pytest.mark.parametrize("name", GENERATIONS)
def test_capacities_are_jaxs(name):
    seen = []
    lab.lint(lambda: seen.append(pltpu.get_tpu_info()), topology=name)
    info = seen[0]
    assert info.vmem_capacity_bytes == budgets.VMEM_MIB[name] * 2**20
    assert info.smem_capacity_bytes == budgets.SMEM_BYTES
    per_device = info.hbm_capacity_bytes * GENERATIONS[name].cores_per_device
    assert per_device == pytest.approx(budgets.HBM_GB[name] * 1e9, rel=0.01)
