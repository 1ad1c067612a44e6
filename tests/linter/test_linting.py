"""What a report says, and what the manual says of its rules."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from pallas_lab.linter import hints
from pallas_lab.program.ir import Var
from tests.compiler.samples import array, blocked, double, line_of
from tests.linter.kernels import HBM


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
