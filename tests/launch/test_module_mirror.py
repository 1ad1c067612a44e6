"""The notebook's modules on a host, and files brought back from it."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from pallas_lab import fetch
from tests.browser import wait_until
from tests.launch.parts import register, write_files

FETCH = "from pallas_lab import fetch\n"


def test_modules_and_their_edits_follow_the_notebook(sshd, start_kernel, folder):
    failing = "def fail():\n    raise ValueError('{}')\n"
    write_files(folder, {"mine.py": "x = 1", "ops/deep.py": failing.format("old"), ".env.py": ""})
    write_files(folder, {"-a b'.py": "x = 5", ".gitignore": "secret.py", "secret.py": ""})
    write_files(sshd.home, {"mine.py": "x = 'copied by hand'", "theirs.py": "x = 7"})
    kernel = start_kernel(register())
    kernel.run("%load_ext autoreload\n%autoreload 2 --full")
    assert "This host has a different mine.py" in kernel.run("import mine, ops.deep, theirs")
    assert kernel.run("mine.x, theirs.x, __import__('-a b\\'').x") == "(1, 7, 5)"
    assert "No module named 'secret'" in kernel.run("import secret")
    assert (sshd.home / "mine.py").read_text() == "x = 'copied by hand'"
    (sshd.home / "mine.py").unlink()

    for value in (2, 3):
        write_files(folder, {"mine.py": f"x = {value}"})
        assert kernel.run("mine.x") == str(value)
    write_files(folder, {"ops/deep.py": "\n\n" + failing.format("new"), "added.py": "x = 9"})
    shown = kernel.run(
        "import traceback\ntry: ops.deep.fail()\nexcept ValueError: print(traceback.format_exc())"
    )
    assert f"\"{folder}/ops/deep.py\", line 4, in fail\n    raise ValueError('new')" in shown, shown
    assert kernel.run("import added; added.x") == "9"

    copy = Path(kernel.run("print(mine.__file__)")).parent
    assert copy.parent.stat().st_mode & 0o777 == 0o700
    (folder / "added.py").unlink()
    write_files(folder, {"big.py": "#" * 2**23})
    assert "Not sent (over the limit of 8 MiB in all): big.py" in kernel.run("1")
    assert kernel.run("1") == "1"
    assert sorted(os.listdir(copy)) == ["-a b'.py", "mine.py", "ops"]
    kernel.stop()
    sshd.wait_until_empty()
    assert not copy.exists()


def test_it_can_be_turned_off(sshd, start_kernel, folder):
    write_files(folder, {"mine.py": "x = 1"})
    write_files(sshd.home, {"mine.py": "x = 2"})
    assert start_kernel(register(send_modules="no")).run("import mine; mine.x") == "2"


@pytest.fixture
def half_sent(sshd, start_kernel, folder):
    """A kernel whose link has dropped part of the way through a large edit of `mine.py`."""
    write_files(folder, {"mine.py": "x = 1"})
    kernel = start_kernel(register())
    kernel.run("%load_ext autoreload\n%autoreload 2\nimport mine, os")
    kernel.copy = Path(kernel.run("print(mine.__file__)"))
    kernel.process = psutil.Process(int(kernel.run("os.getpid()")))
    write_files(folder, {"mine.py": f"# {os.urandom(2**21).hex()}\nx = 2"})
    sshd.cut_after_bytes = 2**20
    kernel.begin("ran = True; mine.x")
    wait_until(lambda: not sshd.up, "the link to drop")
    return kernel


def test_a_drop_in_the_middle_leaves_the_old_module_whole_and_the_cell_waits(sshd, half_sent):
    assert half_sent.copy.read_text() == "x = 1"
    assert os.listdir(half_sent.copy.parent) == ["mine.py"]
    sshd.up = True
    assert half_sent.read() == "2"


def test_a_cell_that_is_interrupted_meanwhile_does_not_run_old_code(sshd, half_sent):
    half_sent.process.send_signal(signal.SIGINT)
    sshd.up = True
    assert "Interrupted while the notebook's modules were being sent" in half_sent.read()
    assert half_sent.run("'ran' in dir(), mine.x") == "(False, 2)"


def test_files_come_back_and_overwrite_nothing(sshd, start_kernel, folder):
    large = os.urandom(3 * 2**20).hex()
    write_files(sshd.home, {"-a b'.plrun": "first", "trace/deep/x.pb": large, "trace/empty": ""})
    kernel = start_kernel(register())
    back = folder / "from-tpu"
    assert kernel.run(FETCH + 'print(fetch("-a b\'.plrun"))') == str(back / "-a b'.plrun")
    write_files(sshd.home, {"-a b'.plrun": "second"})
    assert kernel.run('print(fetch("~/-a b\'.plrun"))') == str(back / "-a b'-2.plrun")
    kernel.run("fetch('trace/')")
    files = {str(p.relative_to(back)): p.read_text() for p in back.rglob("*") if p.is_file()}
    assert files == {
        "-a b'.plrun": "first",
        "-a b'-2.plrun": "second",
        "trace/deep/x.pb": large,
        "trace/empty": "",
    }
    assert "There is no file or folder" in kernel.run("fetch('absent')")
    with (sshd.home / "huge").open("wb") as sparse:
        sparse.truncate(2**32 + 1)
    assert "over the limit of 10,000 files and 4 GiB" in kernel.run("fetch('huge')")


def test_on_the_notebooks_own_machine_nothing_is_copied(folder):
    write_files(folder, {"a.plrun": ""})
    assert fetch("a.plrun") == folder / "a.plrun" and os.listdir(folder) == ["a.plrun"]
