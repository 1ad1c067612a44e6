"""A suite with a known fault, and then with a new one of the same kind."""

import json
import os
from pathlib import Path

import jsonschema
import pytest

import pallas_lab as lab

KERNELS = """
import numpy as np
from jax.experimental import pallas as pl

X = np.ones((8, 128), np.float32)

def known(x, out):
    out[:4] = x[:4]

def new(x, out):
    out[4:] = x[4:]

def commented(x, out):  # pallas-lab: allow uninitialized-read
    out[:2] = x[:2]  # pallas-lab: allow race

def sorting(x, out):
    out[...] = x[...].sort()

def untested(x, out):
    out[...] = x[...]  # pallas-lab: allow deadlock
"""
SUITE = """
import pytest
from kernels import *

def test_known():
    pl.pallas_call(known, X)(X)

def test_new():
    pl.pallas_call(new, X)(X)

def test_commented():
    pl.pallas_call(commented, X)(X)

@pytest.mark.pallas_lab_allow("uninitialized-read", "deadlock")
def test_marked():
    pl.pallas_call(new, X)(X)

def test_sorting():
    pl.pallas_call(sorting, X)(X)
"""
SIMULATED = "--pallas-lab=v5e:1x1"


@pytest.fixture
def suite(pytester):
    pytester.makepyfile(kernels=KERNELS, test_suite=SUITE)
    return pytester


def test_a_baseline_allows_one_finding_and_the_reports_say_so(suite):
    baseline = "--pallas-lab-baseline=baseline.json"
    first = suite.runpytest_subprocess(
        SIMULATED, baseline, "--pallas-lab-update-baseline", "-k", "known"
    )
    first.assert_outcomes(passed=1)
    [accepted] = json.loads((suite.path / "baseline.json").read_text())["findings"]

    suite.makepyfile(kernels="# Edited.\n" * 3 + KERNELS, test_suite="# Edited.\n" + SUITE)
    options = (
        "--pallas-lab-report=out/r.sarif",
        "--pallas-lab-report=r.json",
        "--pallas-lab-save=runs",
    )
    result = suite.runpytest_subprocess(
        SIMULATED, baseline, "--pallas-lab-lint-errors", *options, "-n2"
    )
    result.assert_outcomes(passed=3, failed=2)
    result.stdout.fnmatch_lines(
        ["*simulated 5 kernel calls in 5 tests*", "*allows nothing*allow race"]
    )

    report = json.loads((suite.path / "r.json").read_text())
    found = {one["tests"][0].partition("::test_")[2]: one for one in report["findings"]}
    assert {test: one["allowed_by"] for test, one in found.items()} == {
        "known": "baseline",
        "new": None,
        "commented": "comment",
        "marked": "marker",
        "sorting": None,
    }
    assert found["known"]["id"] == accepted["id"] != found["new"]["id"] and not report["ok"]
    assert found["new"]["id"] in result.stdout.str()
    unused = " ".join(report["unused_allowances"])
    assert "allow race" in unused and "pallas_lab_allow('deadlock')" in unused
    assert "allow deadlock" not in unused and "baseline: " not in unused

    [run] = json.loads((suite.path / "out/r.sarif").read_text())["runs"]
    kinds = sorted(
        (one["ruleId"], [s["kind"] for s in one["suppressions"]]) for one in run["results"]
    )
    assert kinds == [
        ("compile-error", []),
        *(("uninitialized-read", how) for how in ([], ["external"], ["inSource"], ["inSource"])),
    ]
    [place] = run["results"][0]["locations"]
    assert place["physicalLocation"]["artifactLocation"]["uri"] == "kernels.py"
    [saved] = (suite.path / "runs").glob("*test_new*.plrun")
    assert lab.load(saved).findings[0].kind == "uninitialized-read"


@pytest.mark.skipif("SARIF_SCHEMA" not in os.environ, reason="SARIF_SCHEMA names no schema")
@pytest.mark.parametrize("tests", ["test_", "nothing"])
def test_sarif_follows_its_schema(suite, tests):
    schema = json.loads(Path(os.environ["SARIF_SCHEMA"]).read_text(encoding="utf-8"))
    suite.runpytest_subprocess(SIMULATED, "--pallas-lab-report=r.sarif", "-k", tests)
    report = json.loads((suite.path / "r.sarif").read_text())
    assert len(report["runs"][0]["results"]) == (5 if tests == "test_" else 0)
    jsonschema.validate(report, schema, format_checker=jsonschema.FormatChecker())


def test_a_report_needs_the_simulator(suite):
    result = suite.runpytest_subprocess("--pallas-lab-report=r.sarif")
    assert result.ret == 4 and "needs --pallas-lab=" in result.stderr.str()
