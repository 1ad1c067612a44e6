"""Each rule, on a kernel that breaks it and on its repair."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from pallas_lab.frontend.conversion.to_program import convert
from pallas_lab.frontend.tracing.tracer import trace
from pallas_lab.linter import budgets, hints
from pallas_lab.linter.rules import quick_errors
from pallas_lab.program.ir import Var
from pallas_lab.topology import GENERATIONS
from tests.compiler.samples import array, blocked, double, line_of

HBM, SMEM = pl.BlockSpec(memory_space=pl.ANY), pl.BlockSpec(memory_space=pltpu.SMEM)


def broken(fn, *args, topology="v5e"):
    """The rules that are broken, with `?` after a warning."""
    report = lab.lint(fn, *args, topology=topology)
    assert all(finding.hint and finding.locations for finding in report.findings)
    return [
        f.details.get("rule", "lowering") + "?" * (f.severity == "warning") for f in report.findings
    ]


def read(index, shape=(64, 512), dtype="float32", out=(8, 128), dma=False):
    """A kernel that reads `x_ref[index(n)]`, for an `n` known only at run time."""

    def kernel(n_ref, x_ref, o_ref):
        if dma:
            pltpu.sync_copy(x_ref.at[index(n_ref[0])], o_ref)
        else:
            o_ref[...] = x_ref[index(n_ref[0])]

    specs = [SMEM, HBM if dma else pl.BlockSpec()]
    call = pl.pallas_call(kernel, array(*out, dtype=dtype), in_specs=specs)
    return broken(call, array(1, dtype="int32"), array(*shape, dtype=dtype))


def computed(function, *inputs, topology="v5e", space=None):
    def kernel(*refs):
        where = 0 if space else ...
        refs[-1][where] = function(*(ref[where] for ref in refs[:-1]))

    result = inputs[0] if space else jax.eval_shape(function, *inputs)
    spec = space or pl.BlockSpec()
    call = pl.pallas_call(kernel, result, in_specs=[spec] * len(inputs), out_specs=spec)
    return broken(call, *inputs, topology=topology)


STARTS = {
    "a loaded value": (lambda n: n, "!"),
    "a product": (lambda n: n * 128, ""),
    "a product by too little": (lambda n: n * 64, "!"),
    "two factors": (lambda n: n * 16 * 8, ""),
    "a product of unknowns": (lambda n: n * (n * 128), ""),
    "a promise": (lambda n: pl.multiple_of(n, 256), ""),
    "too weak a promise": (lambda n: pl.multiple_of(n, 8), "!"),
    "a promise and a factor": (lambda n: pl.multiple_of(n, 8) * 16, ""),
    "a sum": (lambda n: n * 128 + 256, ""),
    "a sum of remainders": (lambda n: n * 128 + 100 + 28, ""),
    "a sum that is off": (lambda n: n * 128 + 8, "!"),
    "a difference": (lambda n: 384 - n * 128, ""),
    "a remainder": (lambda n: n * 128 % 512, ""),
    "a minimum": (lambda n: jnp.minimum(n * 128, 384), ""),
    "a minimum that is off": (lambda n: jnp.minimum(n * 128, 380), "!"),
    "a select": (lambda n: jnp.where(n > 0, 128, 256), ""),
    "a quotient": (lambda n: lax.div(n * 256, 2), ""),
    "a quotient that is off": (lambda n: lax.div(n * 128, 2), "!"),
    "a maximum": (lambda n: jnp.maximum(n * 128, 0), "?"),
    "a shift": (lambda n: n << 7, "?"),
    "a mask": (lambda n: n & -128, "?"),
}


@pytest.mark.parametrize("name", STARTS)
@pytest.mark.parametrize("rule", ["lane-offset", "lane-slice"])
def test_what_the_compiler_can_prove_of_a_lane_index(name, rule):
    start, verdict = STARTS[name]
    found = read(lambda n: (pl.ds(0, 8), pl.ds(start(n), 128)), dma=rule == "lane-slice")
    assert found == ([rule + verdict.strip("!")] if verdict else [])


@pytest.mark.parametrize(
    ("unroll", "step", "expected"),
    [(False, 128, []), (False, 96, ["lane-offset"]), (True, 96, [])],
)
def test_an_unrolled_loop_has_constant_offsets(unroll, step, expected):
    def kernel(x_ref, o_ref):
        @pl.loop(0, 4, unroll=unroll)
        def _(i):
            o_ref[...] += x_ref[:, pl.ds(i * step, 128)]

    assert broken(pl.pallas_call(kernel, array(8, 128)), array(8, 512)) == expected


def test_a_carried_offset_is_beyond_the_proof():
    def kernel(x_ref, o_ref):
        def step(_, start):
            o_ref[...] += x_ref[:, pl.ds(start, 128)]
            return start + 128

        lax.fori_loop(0, 4, step, 0)

    assert broken(pl.pallas_call(kernel, array(8, 128)), array(8, 512)) == ["lane-offset?"]


def test_constants_need_alignment_in_a_slice_but_not_in_a_load():
    assert read(lambda n: (pl.ds(0, 8), pl.ds(3, 128))) == []
    assert read(lambda n: (pl.ds(0, 8), pl.ds(3, 128)), dma=True) == ["lane-slice"]
    assert read(lambda n: (pl.ds(0, 8), pl.ds(0, 64)), out=(8, 64), dma=True) == ["lane-slice"]
    assert read(lambda n: (n,), shape=(4, 8, 100), out=(8, 100), dma=True) == []


@pytest.mark.parametrize("dma", [False, True])
def test_rows(dma):
    def rows(start, size=8, width=256, dtype="float32"):
        return read(lambda n: pl.ds(start(n), size), (64, width), dtype, (size, width), dma)

    warned = ["row-slice?" if dma else "row-offset?"]
    assert rows(lambda n: n) == rows(lambda n: n, width=128, dtype="bfloat16") == warned
    assert rows(lambda n: n * 8) == rows(lambda n: n, width=128) == rows(lambda n: n, size=1) == []


def test_one_axis():
    assert read(lambda n: pl.ds(n, 128), (4096,), out=(128,)) == ["lane-offset"]
    assert read(lambda n: pl.ds(n * 128, 128), (4096,), out=(128,)) == []
    assert read(lambda n: pl.ds(n * 128, 128), (4096,), "bfloat16", (128,)) == ["row-offset?"]
    assert read(lambda n: pl.ds(n * 8, 8), (4096,), out=(8,), dma=True) == ["row-slice?"]


def test_strides():
    assert read(lambda n: (pl.ds(0, 8), pl.ds(0, 128, 2))) == ["lane-stride"]
    assert read(lambda n: pl.ds(0, 8, 2), out=(8, 512)) == ["row-stride?"]
    assert read(lambda n: pl.ds(0, 8, 2), (64, 128)) == []


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        (lambda ref: ref.reshape(64, 200), []),
        (lambda ref: ref.reshape(128, 100), ["ref-reshape"]),
        (lambda ref: ref.reshape(16, 4, 200), ["ref-reshape?"]),
        (lambda ref: ref.at[:, :8].reshape(32, 200), ["ref-reshape"]),
        (lambda ref: ref.at[:2].reshape(32, 200), []),
    ],
)
def test_reshapes_of_refs(view, expected):
    def kernel(x_ref, o_ref):
        o_ref[...] = jnp.broadcast_to(view(x_ref)[...].sum(), o_ref.shape)

    assert broken(pl.pallas_call(kernel, array(8, 128)), array(4, 16, 200)) == expected


@pytest.mark.parametrize(
    ("old", "new", "chip", "warns"),
    [
        ((8, 150), (12, 100), "v5e", True),
        ((4, 8, 150), (32, 150), "v4", False),
        ((8, 256), (16, 128), "v4", False),
        ((32, 8000), (32, 16, 500), "v5e", False),
        ((32, 8000), (32, 16, 500), "v4", True),
        ((32, 16, 500), (32, 8000), "v5e", False),
        ((8, 100), (1, 8, 1, 100), "v5e", False),
    ],
)
def test_reshapes_of_values(old, new, chip, warns):
    assert computed(lambda x: x.reshape(new), array(*old), topology=chip) == ["reshape?"] * warns


def test_types():
    def added(dtype, *shape, **options):
        return computed(lambda x: x + x, array(*shape, dtype=dtype), **options)

    assert added("int8", 32, 128) == ["narrow-integer"] and added("int16", 32, 128) == []
    assert added("int16", 1, space=SMEM) == ["scalar-integer"]
    assert added("int32", 1, space=SMEM) == added("bfloat16", 16, 128) == []
    assert added("float16", 16, 128) == ["float16?"]
    assert computed(jnp.exp, array(1, dtype="bfloat16"), space=SMEM) == ["scalar-float?"]
    with jax.enable_x64():
        assert added("float64", 8, 128) in (["64-bit"], ["lowering"], ["lowering", "64-bit"])


@pytest.mark.parametrize(
    ("left", "right", "result", "warned_on"),
    [
        ("int8", "int8", "int32", ["v4"]),
        ("int8", "int4", "int32", ["v4", "v5e"]),
        ("int32", "int32", "int32", ["v4", "v5e"]),
        ("bfloat16", "float8_e4m3b11fnuz", "float32", ["v4", "tpu7x"]),
        ("bfloat16", "float8_e4m3fn", "float32", []),
    ],
)
def test_matmul_operands(left, right, result, warned_on):
    def product(a, b):
        return lax.dot(a, b, preferred_element_type=result)

    inputs = array(128, 128, dtype=left), array(128, 128, dtype=right)
    for chip in ("v4", "v5e", "tpu7x"):
        assert computed(product, *inputs, topology=chip) == ["matmul?"] * (chip in warned_on)


def test_operations_of_later_chips():
    def gathered(shape, axis, chip):
        def take(x, indices):
            return jnp.take_along_axis(x, indices, axis)

        return computed(take, array(*shape), array(*shape, dtype="int32"), topology=chip)

    assert gathered((8, 128), 0, "v4") == gathered((8, 256), 1, "v5e") == ["gather?"]
    assert gathered((8, 128), 0, "v5e") == gathered((8, 128), 1, "v4") == []
    small = array(32, 128, dtype="int8")
    assert computed(lambda x: jnp.where(x > 0, x, 0), small, topology="v4") == ["generation?"]
    assert computed(lambda x: jnp.where(x > 0, x, 0), small) == []


def test_a_regular_semaphore_on_a_dma():
    def kernel(x_ref, o_ref, sem):
        pltpu.async_copy(x_ref, o_ref, sem)
        pl.semaphore_wait(sem)

    x = array(8, 128)
    call = pl.pallas_call(kernel, x, in_specs=[HBM], scratch_shapes=[pltpu.SemaphoreType.REGULAR])
    assert (broken(call, x), broken(call, x, topology="v6e")) == (["dma-semaphore?"], [])


def test_tall_tiles():
    assert broken(*blocked(copy, 8, dtype="int8")) == ["tall-tile?"]
    assert broken(*blocked(copy, 8, dtype="bfloat16"), topology="tpu7x") == ["tall-tile?"]
    assert broken(*blocked(copy, 32, dtype="int8")) == broken(*blocked(copy, 8, dtype="bfloat16"))


def copy(x_ref, o_ref):
    o_ref[...] = x_ref[...]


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


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("shape", [(1, 128), (2, 256), (4, 128), (12, 128), (32, 64), (256,)])
def test_the_block_rule_agrees_with_this_jax_and_its_hint_repairs(shape, dtype):
    def report(shape):
        x = array(*(64, 8192)[-len(shape) :], dtype=dtype)
        spec = pl.BlockSpec(shape, lambda i: (i,) * len(shape))
        call = pl.pallas_call(copy, x, grid=(2,), in_specs=[spec], out_specs=spec)
        return lab.lint(call, x), call, x

    first, call, x = report(shape)
    traced = trace(call, [x])
    assert bool(quick_errors(convert(traced), traced.topology)) == (not first.ok)
    if not first.ok:
        [finding] = first.findings
        assert "Pallas says" in finding.message
        nearest = re.search(r"is \(([\d, ]+)\)\.$", finding.hint)[1]
        assert report(tuple(map(int, re.findall(r"\d+", nearest))))[0].ok


def test_every_problem_is_reported_at_once():
    def kernel(x_ref, far_ref, o_ref, scratch):
        x = x_ref[...]
        ordered = jnp.sort(x, axis=1)
        flipped = x[::-1]
        o_ref[0, 0] = ordered.sum()
        o_ref[...] = flipped + far_ref[:8, :64]
        pltpu.sync_copy(far_ref.at[:8, 64:192], scratch.at[:8])

    def second(x_ref, o_ref):
        o_ref[...] = lax.cummax(x_ref[...], axis=0)

    def fn(x):
        spec = pl.BlockSpec((8, 64), lambda i: (0, i))
        scratch = [pltpu.VMEM((2**20, 128), jnp.float32)]
        options = {"in_specs": [spec, HBM], "out_specs": spec, "scratch_shapes": scratch}
        return pl.pallas_call(second, x)(pl.pallas_call(kernel, x, grid=(4,), **options)(x, x))

    report = lab.lint(fn, array(8, 256))
    texts = ("jnp.sort", "::-1", "[0, 0]", "flipped +", "sync_copy", "def kernel")
    lines = [line_of(kernel, text) for text in texts]
    lines += [line_of(second, "cummax"), line_of(fn, "BlockSpec")]
    assert sorted(finding.locations[0].line for finding in report.findings) == sorted(lines)
    assert report.verdict == "rejected" and not report.log.warnings


def test_hints_follow_the_cause_and_not_the_type():
    def product(a):
        return jnp.einsum("abij,abjk->abik", a, a, preferred_element_type=jnp.float32)

    def kernel(x_ref, o_ref):
        o_ref[...] = product(x_ref[...])

    x = array(2, 2, 128, 128, dtype="bfloat16")
    findings = lab.lint(pl.pallas_call(kernel, array(2, 2, 128, 128)), x).findings
    if jax.__version_info__ < (0, 11):
        [finding] = findings
        assert "batch" in finding.message and "Merge the batch axes" in finding.hint
        assert finding.locations[0].line == line_of(product, "einsum")
    words = "'tpu.matmul' op Not implemented: Up to 1 batch dim supported"
    hint = hints.for_words(words, Var(x.shape, x.dtype), lab.Topology("v5e"))
    assert "Merge the batch axes" in hint and "32-bit" not in hint


def test_a_clean_answer_says_what_it_leaves_open():
    report = lab.lint(*blocked(double, 2048), topology="v6e")
    assert report.ok and not report.checked and not report.findings
    assert (
        report.headline == "lowers; buffers take 4 of 32 MiB; temporaries and layouts not checked"
    )
    assert report.headline in repr(report)


def test_the_manual_has_every_rule():
    package = Path(lab.__file__).parent
    source = "".join(path.read_text() for path in (package / "linter").glob("*.py"))
    named = re.findall(r'(?:yield |[Pp]roblem\(\s*|_unproved\(|rule = )"([\w-]+)"', source)
    listed = re.findall(r"^\| `([\w-]+)` \|", (package.parent / "docs/lint.md").read_text(), re.M)
    assert set(listed) == {*named, "row-slice"}
