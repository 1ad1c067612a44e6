"""Hosts that still run release 0.1.0, and kernel specs that it installed."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pallas_lab.launch import preflight
from pallas_lab.launch.hosts import Host, add_host, find_host
from tests.launch.parts import lay_out_chips, register, write_files, write_script

RELEASE = "218dff2"


@pytest.fixture
def released_python(tmp_path):
    """A Python whose Pallas Lab is the release, taken from the repository's history."""
    repository = Path(__file__).parents[2]
    command = ["git", "archive", f"--output={tmp_path}/release.tar", RELEASE, "pallas_lab"]
    if subprocess.run(command, cwd=repository).returncode:
        pytest.skip("needs a clone with its history")
    shutil.unpack_archive(tmp_path / "release.tar", tmp_path / "release", filter="data")
    script = f'PYTHONPATH={tmp_path}/release exec {sys.executable} "$@"'
    return write_script(tmp_path / "python", script)


def test_a_released_host_works_and_is_told_to_upgrade(sshd, start_kernel, folder, released_python):
    write_files(folder, {"mine.py": "x = 1"})
    kernel = start_kernel(register(python=released_python))
    assert kernel.run("import mine, pallas_lab; mine.x") == "1"
    assert "/release/pallas_lab/" in kernel.run("pallas_lab.__file__")
    check = next(c for c in preflight.check_host(find_host("tpu")) if c.name == "pallas_lab")
    assert (check.status, check.fix) == ("warning", "pallas-lab targets install tpu")
    assert "Upgrade it" in check.detail


def test_kernel_specs_that_the_release_installed_start(
    sshd, start_kernel, tmp_path, released_python
):
    lay_out_chips(tmp_path / "system")
    add_host(Host("one", ("tpu",), python=sys.executable))
    add_host(Host("pod", ("tpu", "tpu-b"), python=str(released_python)))
    code = "from pallas_lab.launch import targets; assert not targets.refresh_targets()[1]"
    subprocess.run([released_python, "-c", code], check=True)
    assert "encryption" not in (tmp_path / "data/kernels/pallas-host-one/kernel.json").read_text()
    assert start_kernel("pallas-chips-2").run("%env TPU_VISIBLE_CHIPS") == "'0,1'"
    assert start_kernel("pallas-host-one").run("%env TEST_HOST") == repr(str(sshd.home))
    assert start_kernel("pallas-host-pod").run("%px print(6 * 7)").count("42") == 2
