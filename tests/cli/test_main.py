import os

import pytest
from click.testing import CliRunner

from pallas_lab.cli.main import main
from pallas_lab.launch import tutorials
from tests.launch.parts import lay_out_chips, write_gcloud


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = {
        "PALLAS_LAB_HOSTS": str(tmp_path / "hosts.ini"),
        "PALLAS_LAB_SSH_CONFIG": str(tmp_path / "ssh_config"),
        "PALLAS_LAB_SYSTEM_ROOT": str(tmp_path / "system"),
        "PALLAS_LAB_GCLOUD": str(write_gcloud(tmp_path / "gcloud")),
        "JUPYTER_DATA_DIR": str(tmp_path / "data"),
    }

    def run(*arguments, status=0):
        result = CliRunner(env=env).invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run


def test_opening_copies_the_tutorials_and_keeps_edits(cli, tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(tutorials, "SOURCE", tmp_path)
    (tmp_path / tutorials.FIRST).write_text("as shipped")
    monkeypatch.setattr(os, "execv", lambda _, command: commands.append(command))
    first = tmp_path / tutorials.DIRECTORY / tutorials.FIRST
    cli()
    assert first.read_text() == "as shipped"
    first.write_text("edited")
    cli("open", "--no-browser")
    assert first.read_text() == "edited"
    assert commands[1][3:5] == ["pallas_lab.cli.jupyterlab", str(first)]
    assert commands[1] == [*commands[0], "--no-browser"]
    cli("--no-browser")
    assert commands[2] == commands[1]
    assert "Commands:" in cli("--help") and "version" in cli("--version")


def test_targets_are_added_listed_and_removed(cli, tmp_path):
    lay_out_chips(tmp_path / "system")
    (tmp_path / "ssh_config").write_text("Host alias\n")
    assert "alias" in cli("targets", "discover")
    assert "STOPPED" in cli("targets", "discover", "--zone", "us-east5-b")
    cli("targets", "add", "alias", "--python", "~/venv/bin/python")
    cli("targets", "add", "pod", "--zone", "us-east5-b")
    listed = cli("targets")
    for text in ("pallas-simulator", "TPU v5e, 4 chips", "pallas-host-alias", "Slice of 2 hosts"):
        assert text in listed
    edited = cli("targets", "edit", "alias", "me@new", "--python", "", "--send-modules", "no")
    assert edited == cli("targets", "edit", "alias") == "ssh = me@new\nsend_modules = no\n"
    cli("targets", "remove", "pod")
    assert not (tmp_path / "data/kernels/pallas-host-pod").exists()
    assert (tmp_path / "data/kernels/pallas-host-alias/kernel.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["add", "a", "b; c"], "must be an alias"),
        (["add", "idle", "--zone", "us-east5-b"], "idle is STOPPED"),
        (["check", "absent"], "has no host 'absent'"),
    ],
)
def test_wrong_calls_get_a_message(cli, arguments, message):
    assert message in cli("targets", *arguments, status=1)


def test_doctor_reports_each_part_and_fails_on_a_broken_one(cli, tmp_path):
    lay_out_chips(tmp_path / "system")
    (tmp_path / "hosts.ini").write_text("broken")
    lines = cli("doctor", status=1).splitlines()
    errors = [line for line in lines if line.startswith("error")]
    assert len(errors) == 1, errors
    assert "hosts.ini, line 1" in errors[0]
    assert any("4 x v5e" in line for line in lines)
    assert any("server extension" in line and "Enabled" in line for line in lines)
