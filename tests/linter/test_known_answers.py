"""Lint on the test kernels, whose fate at the compiler is known."""

from pathlib import Path

import jax
import numpy as np
import pytest

import pallas_lab as lab
from tests.compiler.samples import blocked, double
from tests.kernels import cases

ACCEPTED = cases.collect([cases.HERE / name for name in ("correct", "faulty", "production")])
REJECTED = cases.collect([cases.HERE / "rejected"])


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def report_of(tool, path):
    case = cases.load(path)
    topology = lab.Topology(case.TOPOLOGY)
    fn, args = case.build(topology.mesh(case.MESH) if case.MESH else None)
    return tool(fn, *args, topology=topology)


@each(ACCEPTED)
def test_what_the_compiler_accepts_has_no_finding(path):
    assert report_of(lab.lint, path).findings == []


@each(REJECTED)
def test_what_it_rejects_is_found_on_its_line(path):
    [finding] = report_of(lab.lint, path).findings
    assert finding.kind == "compile-error" and Path(finding.locations[0].file) == path
    assert finding.locations[0].line in cases.fault_lines(path)


@pytest.mark.libtpu
@each(ACCEPTED + REJECTED)
def test_lint_agrees_with_libtpu(path):
    linted, compiled = report_of(lab.lint, path), report_of(lab.compile, path)
    assert compiled.ok == (not linted.findings), (linted, compiled)
    assert compiled.verdict != "not checked"


def test_a_host_callback_does_not_hide_the_kernel():
    call, x = blocked(double, 12)
    report = lab.lint(lambda x: jax.pure_callback(np.sin, x, call(x)), x)
    assert report.findings[0].details["rule"] == "block-shape"
