import json
import subprocess
import sys
from pathlib import Path

import pytest

import pallas_lab as lab

SCRIPT = """
import sys
import numpy as np
from jax.experimental import pallas as pl

def kernel(x, out):
    out[: int(sys.argv[1])] = x[: int(sys.argv[1])]

x = np.ones((8, 128), np.float32)
print("own output", pl.pallas_call(kernel, x)(x).shape)
"""


def check(folder, source, *arguments):
    (folder / "script.py").write_text(source)
    command = [Path(sys.executable).with_name("pallas-lab"), "check", "script.py", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def layout(value):
    """The keys and types of a JSON value. Those of `details` were never fixed."""
    if isinstance(value, dict):
        return {key: key == "details" or layout(item) for key, item in value.items()}
    return [layout(item) for item in value[:1]] if isinstance(value, list) else type(value)


def test_a_baseline_and_a_report(tmp_path):
    options = "--baseline", "known.json", "--report", "found.sarif", "--topology", "v5e:1x1"
    assert check(tmp_path, SCRIPT, *options, "--update-baseline", "4").returncode == 0
    [result] = json.loads((tmp_path / "found.sarif").read_text())["runs"][0]["results"]
    assert result["ruleId"] == "uninitialized-read" and result["suppressions"]
    repaired = check(tmp_path, SCRIPT, *options, "8")
    assert repaired.returncode == 0 and "Allows nothing: baseline: uninit" in repaired.stdout


def test_a_fault_as_json_and_as_a_saved_run(tmp_path):
    done = check(tmp_path, SCRIPT, "--json", "--save", "bad.plrun", "--", "4")
    (run,) = json.loads(done.stdout)["runs"]
    assert done.returncode == 1 and run["findings"][0]["kind"] == "uninitialized-read"
    released = json.loads((Path(__file__).with_name("samples") / "check_v1.json").read_text())
    assert layout(json.loads(done.stdout)) == layout(released)
    assert "own output" in done.stderr and not lab.load(tmp_path / "bad.plrun").ok


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [(SCRIPT, 0, "0 errors"), ("1 / 0", 2, "ZeroDivisionError"), ("", 3, "no kernel was checked")],
    ids=["clean", "broken", "empty"],
)
def test_the_exit_status(tmp_path, source, status, words):
    done = check(tmp_path, source, "8")
    assert done.returncode == status and words in done.stdout
