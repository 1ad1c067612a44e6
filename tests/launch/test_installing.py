import re
import sys

import pytest
from click.testing import CliRunner

from pallas_lab.cli.main import main
from pallas_lab.launch import installing, preflight
from pallas_lab.launch.hosts import find_host
from tests.launch.parts import register


def test_one_step_readies_a_host_after_showing_what_it_runs(sshd, start_kernel):
    sshd.provide_uv()
    kernel = register(python="absent")
    refused = CliRunner().invoke(main, ["targets", "install", "tpu"], input="\n")
    assert refused.exit_code == 1 and installing.script() in refused.output
    assert not (sshd.home / ".local").exists()

    done = CliRunner().invoke(main, ["targets", "install", "tpu"], input="y\n")
    assert done.exit_code == 0, done.output
    assert re.search(r"warning +install +Going on without libtpu. \S", done.output)
    version = "{}.{}".format(*sys.version_info)
    assert find_host("tpu").python == f"~/.local/share/pallas-lab/env-{version}/bin/python"
    checks = {check.name: check.status for check in preflight.check_host(find_host("tpu"))}
    assert checks["pallas_lab"] == "ok"
    where = start_kernel(kernel).run("import pallas_lab; print(pallas_lab.__file__)")
    assert where.startswith(f"{sshd.home}/.local/share/pallas-lab/")


def test_a_failure_gives_its_reason_and_changes_no_setting(sshd):
    sshd.provide_uv()
    (sshd.home / ".local").touch()
    register(python="mine")
    with pytest.raises(installing.PallasLabError, match=r"(?s)on tpu failed.*Not a directory"):
        installing.install(find_host("tpu"))
    assert find_host("tpu").python == "mine"
