import re
import runpy
from pathlib import Path

import jax.numpy as jnp
import nbformat
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from pallas_lab.compiler import service
from pallas_lab.linter import hints, kernel_buffers
from pallas_lab.program.ir import Var
from pallas_lab.topology import GENERATIONS
from tests.compiler.samples import array, blocked, compiled, double, line_of
from tests.kernels import cases

HINTS = {
    "block_shape_off_tile": "The nearest legal block shape",
    "dma_slice_off_tile": "float32 are stored in tiles of 8 by 128",
    "double_buffers_exceed_vmem_limit": "vmem_limit_bytes=4 * 2**20",
    "reshape_across_lanes": "keeps the last axis",
    "scalar_store_to_vmem": "pltpu.SMEM",
    "sort_has_no_lowering": "no TPU lowering for sort",
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.libtpu] * ("reshape" in n)) for n in HINTS]
)
def test_rejections_point_at_the_fault(name):
    path = cases.HERE / f"rejected/{name}.py"
    case = cases.load(path)
    fn, args = case.build(None)
    report = lab.compile(fn, *args, topology=case.TOPOLOGY)
    [finding] = report.findings
    assert (report.ok, report.verdict, finding.kind) == (False, "rejected", "compile-error")
    assert Path(finding.locations[0].file) == path
    assert finding.locations[0].line in cases.fault_lines(path)
    assert HINTS[path.stem] in finding.hint
    with pytest.raises(lab.KernelError, match="compile-error"):
        report.raise_on_error()


def test_promising_the_alignment_that_the_hint_names_repairs_the_kernel():
    def window(promise):
        def kernel(start_ref, x_ref, o_ref):
            o_ref[...] = x_ref[:, pl.ds(promise(start_ref[0]), 128)]

        specs = [pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec()]
        call = pl.pallas_call(kernel, array(8, 128), in_specs=specs)
        return lab.compile(call, array(1, dtype="int32"), array(8, 512))

    [finding] = window(lambda start: start).findings
    assert finding.locations[0].line == line_of(window, "pl.ds(")
    assert re.search("cannot (statically )?prove", finding.message)
    assert "pl.multiple_of(start, 128)" in finding.hint
    assert window(lambda start: pl.multiple_of(start, 128)).verdict != "rejected"


def test_a_fault_inside_a_jax_helper_points_at_its_caller():
    def kernel(x_ref, o_ref):
        pltpu.sync_copy(x_ref.at[:, pl.ds(96, 96)], o_ref)

    call = pl.pallas_call(kernel, array(8, 96), in_specs=[pl.BlockSpec(memory_space=pl.ANY)])
    [finding] = lab.compile(call, array(8, 384)).findings
    assert finding.locations[0].line == line_of(kernel, "sync_copy")


def test_a_module_that_fails_verification_has_its_line():
    def kernel(x_ref, o_ref):
        o_ref[...] = jnp.dot(x_ref[...], x_ref[...])

    [finding] = compiled(kernel, dtype="int8").findings
    assert finding.locations[0].line == line_of(kernel, "jnp.dot")
    assert "preferred_element_type" in finding.hint


@pytest.mark.libtpu
@pytest.mark.parametrize("chip", GENERATIONS)
def test_overflow_table_and_default_limit_agree_with_the_compiler(chip):
    rows = 1536 if chip == "v4" else 3072
    report = compiled(double, rows, chip, columns=1024, steps=8)
    [kernel], [finding] = report.kernels, report.findings
    assert kernel.vmem_bytes == sum(b.size_bytes for b in kernel.buffers) == 4 * rows * 4096
    assert kernel.vmem_limit_bytes == kernel_buffers.limit_bytes(None, report.topology, {})
    assert finding.locations[0].line == line_of(blocked, "BlockSpec")
    assert ("No limit is enough" in finding.hint) == (chip == "v4")


def test_the_second_kernel_is_blamed_for_its_own_overflow():
    def hungry(x_ref, o_ref, scratch):
        scratch[:128] = x_ref[...]
        o_ref[...] = scratch[8:136]

    first, x = blocked(double, 128)
    second, _ = blocked(hungry, 128, scratch_shapes=[pltpu.VMEM((2**19, 128), jnp.float32)])
    [finding] = lab.compile(lambda x: second(first(x)), x).findings
    assert finding.message.startswith("hungry needs 256 MiB")
    assert "scratch is the biggest" in finding.locations[0].note


@pytest.mark.parametrize(
    ("dtype", "block", "whole", "nearest"),
    [
        ("float32", (7, 100), (64, 1024), (8, 128)),
        ("float32", (20, 300), (22, 1024), (22, 256)),
        ("bfloat16", (1, 9, 90), (4, 64, 100), (1, 8, 100)),
        ("float32", (1000,), (8192,), (1024,)),
    ],
)
def test_the_nearest_legal_block_compiles(dtype, block, whole, nearest):
    def report(shape):
        spec = pl.BlockSpec(shape, lambda i: (*[0] * (len(shape) - 1), i))
        x = array(*whole, dtype=dtype)
        return lab.compile(pl.pallas_call(double, x, grid=(1,), in_specs=[spec], out_specs=spec), x)

    [finding] = report(block).findings
    assert f"{block} of x_ref" in finding.message and f"is {nearest}" in finding.hint
    assert report(nearest).verdict != "rejected"


def test_a_narrow_type_is_named_in_the_hint():
    words, operand = "unsupported element type", Var((32, 128), np.dtype("int8"))
    hint = hints.for_words(words, operand, lab.Topology("v5e"))
    assert "v5e may lack this operation for int8" in hint


def test_the_overflow_that_the_tutorial_stores_is_read_as_it_was(monkeypatch, tmp_path):
    """The words are libtpu's own, from the tutorial's stored output."""
    cells = nbformat.read(
        cases.HERE.parents[1] / "notebooks/06_reading_the_compiler.ipynb", 4
    ).cells
    texts = [o.data["text/plain"] for c in cells for o in c.get("outputs", ()) if "data" in o]
    [stored] = [text for text in texts if "The compiler says: " in text]
    words = re.search("The compiler says: (.*)", stored)[1]
    monkeypatch.setattr(service, "libtpu_available", lambda: True)
    monkeypatch.setattr(service, "_compile", lambda *_: service._Outcome(words=words))
    (tmp_path / "cell.py").write_text(cells[1].source)
    names = runpy.run_path(str(tmp_path / "cell.py"))
    report = lab.compile(names["by_rows"](names["softmax_kernel"], 1024), names["x"])
    [finding], [kernel] = report.findings, report.kernels
    assert (report.verdict, kernel.vmem_bytes, kernel.vmem_limit_bytes) == (
        "rejected",
        2**25,
        2**24,
    )
    assert all(line in stored for line in [*finding.message.splitlines(), finding.hint])
    assert f"line {finding.locations[0].line}  spec = " in stored
    assert report._view().content().data["kernels"][0]["vmem_bytes"] == kernel.buffer_bytes


@pytest.mark.libtpu
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((9, 130), "float32"), ((3, 128), "float32"), ((24, 200), "bfloat16"), ((5, 1, 1), "int32")],
)
def test_padding_agrees_with_the_compiler(shape, dtype):
    def through_vectors(x_ref, o_ref, scratch):
        scratch[...] = x_ref[...]
        o_ref[...] = scratch[...]

    x = array(*shape, dtype=dtype)
    call = pl.pallas_call(through_vectors, x, scratch_shapes=[pltpu.VMEM(shape, jnp.dtype(dtype))])
    [compiled_kernel] = lab.compile(call, x).raise_on_error().kernels
    sizes = [buffer.size_bytes for buffer in compiled_kernel.buffers]
    assert len(set(sizes)) == 1
    # XLA may keep the small input or output in VMEM itself, outside the kernel's total.
    assert compiled_kernel.vmem_bytes in (sizes[0], 2 * sizes[0], 3 * sizes[0])
