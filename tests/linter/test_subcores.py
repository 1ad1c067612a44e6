import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

import pallas_lab as lab
from tests.compiler.samples import array
from tests.linter.kernels import broken


def on_subcores(kernel, *scratch, scalar=False, dtype="int32"):
    def fn(x):
        mesh = plsc.VectorSubcoreMesh(core_axis_name="core", subcore_axis_name="subcore")
        if scalar:
            mesh = plsc.ScalarSubcoreMesh(axis_name="core", num_cores=1)
        return pl.kernel(kernel, array(8, 128, dtype=dtype), mesh=mesh, scratch_types=scratch)(x)

    return fn, array(8, 128, dtype=dtype)


def through(x, out, buffer, *_):
    pltpu.sync_copy(x, buffer.at[:8])
    pltpu.sync_copy(buffer.at[:8], out)


def rows(count, space=pltpu.VMEM):
    return space((count, 128), jnp.int32)


def test_a_subcores_vmem_by_chip():
    report = lab.lint(*on_subcores(through, rows(256)), topology="v6e")
    assert report.verdict == "lowers" and "buffers take 128 of 256 KiB" in report.headline
    assert broken(*on_subcores(through, rows(768)), topology="v6e") == ["subcore-vmem"]
    assert broken(*on_subcores(through, rows(768)), topology="tpu7x") == []


@pytest.mark.parametrize(("count", "expected"), [(4096, []), (8192, ["subcore-vmem?"])])
def test_shared_vmem_draws_on_the_same_budget(count, expected):
    shared = rows(count, pltpu.VMEM_SHARED)
    assert broken(*on_subcores(through, rows(8), shared), topology="v6e") == expected


def test_what_the_scalar_subcore_lacks():
    def waiting(x, out):
        plsc.subcore_barrier()

    def scalar(*parts):
        return broken(*on_subcores(*parts, scalar=True), topology="v6e")

    assert scalar(through, rows(8, pltpu.SMEM)) == []
    assert set(scalar(through, rows(8))) == {"scalar-subcore"}
    assert scalar(waiting) == ["scalar-subcore?"]


@pytest.mark.parametrize(("dtype", "expected"), [("int32", []), ("bfloat16", ["indirect-copy?"])])
def test_an_indirect_copy_takes_words(dtype, expected):
    def gather(x, out, ids, buffer):
        pltpu.sync_copy(x.at[ids], buffer)
        pltpu.sync_copy(buffer, out)

    scratch = pltpu.VMEM((8,), jnp.int32), pltpu.VMEM((8, 128), jnp.dtype(dtype))
    assert broken(*on_subcores(gather, *scratch, dtype=dtype), topology="v6e") == expected
