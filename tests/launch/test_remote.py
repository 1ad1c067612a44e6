import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest

from pallas_lab.errors import PallasLabError
from pallas_lab.launch import preflight
from pallas_lab.launch.hosts import Host
from tests.browser import wait_until
from tests.launch.parts import lay_out_chips, register

# Holds the interpreter lock and ignores every signal that can be ignored.
NATIVE_HANG = """
import ctypes, signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
libc = ctypes.PyDLL(None)
mutex = ctypes.create_string_buffer(64)
libc.pthread_mutex_lock(mutex)
libc.creat(b'hanging', 0o600), libc.pthread_mutex_lock(mutex)
"""


def test_launch_interrupt_restart_and_shut_down(sshd, start_kernel):
    directory = sshd.home / "a; b"
    directory.mkdir()
    kernel = start_kernel(register(directory="~/a; b"))
    assert kernel.run("import os; print(os.getcwd())") == str(directory)
    assert kernel.run("print('x' * 5_000_000)") == "x" * 5_000_000

    key = kernel.manager.session.key.decode()
    relay = psutil.Process(kernel.manager.provisioner.pid)
    for process in [relay, *relay.children(), *sshd.processes()]:
        assert key not in " ".join(process.cmdline())
        assert {socket.laddr.ip for socket in process.net_connections()} <= {"127.0.0.1"}

    kernel.begin("import time\nopen('looping', 'w').close()\nwhile True: time.sleep(0.01)")
    wait_until((directory / "looping").exists)
    kernel.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in kernel.read()

    hung = psutil.Process(int(kernel.run("os.getpid()")))
    kernel.begin(NATIVE_HANG)
    wait_until((directory / "hanging").exists)
    kernel.restart()
    wait_until(lambda: not hung.is_running(), "the hung kernel to end")
    assert kernel.run("'os' in dir()") == "False"

    kernel.run("import subprocess; child = subprocess.Popen(['sleep', '600'])")
    private = Path(kernel.run("import sys; print(sys.argv[-1])")).parent
    assert private.stat().st_mode & 0o777 == 0o700
    kernel.stop()
    sshd.wait_until_empty()
    assert not private.exists()


def test_one_worker_of_a_slice_waits_for_no_other(sshd, start_kernel):
    lay_out_chips(sshd.home / "system")
    kernel = start_kernel(register())
    bounds = [kernel.run(f"%env TPU_{name}_BOUNDS") for name in ("PROCESS", "CHIPS_PER_PROCESS")]
    assert bounds == ["'1,1,1'", "'2,2,1'"]


@pytest.mark.parametrize("name", ["pallas-simulator", "pallas-chips-1", "pallas-host-tpu"])
def test_kernels_start_where_encryption_is_required(sshd, start_kernel, tmp_path, name):
    lay_out_chips(tmp_path / "system")
    register()
    kernel = start_kernel(name, transport_encryption="required")
    assert kernel.manager.curve_publickey and kernel.run("1 + 1") == "2"


def test_on_windows_a_host_says_that_it_cannot_work(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    (check,) = preflight.check_host(Host("a", ("a",)))
    assert check.status == "error" and "Run Jupyter under WSL" in check.detail


def test_a_short_drop_loses_neither_state_nor_output(sshd, start_kernel):
    kernel = start_kernel(register())
    kernel.begin(
        "import os, time\nkept = 42\nprint('waiting', flush=True)\n"
        "while not os.path.exists('go'): time.sleep(0.01)\n"
        "print('said during the drop', flush=True)\nopen('said', 'w').close()"
    )
    kernel.read(until="waiting")
    sshd.cut()
    (sshd.home / "go").touch()
    wait_until((sshd.home / "said").exists)
    sshd.up = True
    assert kernel.read() == "said during the drop"
    assert kernel.run("kept") == "42"


def test_a_long_drop_ends_the_kernel_at_both_ends(sshd, start_kernel):
    kernel = start_kernel(register(grace_seconds=10))
    sshd.cut()
    sshd.wait_until_empty()
    wait_until(lambda: not kernel.manager.is_alive(), "the relay to give up")
    with pytest.raises(PallasLabError, match="Is the host running"):
        kernel.restart()
    sshd.up = True
    kernel.restart()
    assert kernel.run("1 + 1") == "2"


def test_the_kernel_ends_with_a_client_that_crashes(sshd):
    code = (
        "import jupyter_client, sys\n"
        f"manager = jupyter_client.KernelManager(kernel_name={register()!r})\n"
        "manager.start_kernel(); print('started', flush=True); sys.stdin.read()"
    )
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe) as client:
        assert client.stdout.readline() == b"started\n"
        assert sshd.processes()
        client.kill()
    sshd.wait_until_empty()


def test_a_failed_launch_says_what_is_missing(sshd, start_kernel):
    with pytest.raises(PallasLabError, match=r"~/absent does not exist.*mkdir -p ~/absent"):
        start_kernel(register(directory="~/absent"))
    sshd.wait_until_empty()


@pytest.mark.parametrize(
    ("settings", "name", "detail", "fix"),
    [
        ({"ssh": "stranger"}, "login", "host key is not known", "stranger"),
        ({"ssh": "locked"}, "login", "refused your key", "ssh-copy-id"),
        (
            {"ssh": "tpu", "python": "absent; touch ran"},
            "Python",
            "does not run",
            "targets install a",
        ),
    ],
)
def test_preflight_names_the_first_obstacle(sshd, settings, name, detail, fix):
    last = preflight.check_host(Host.parse("a", settings))[-1]
    assert (last.name, last.status) == (name, "error")
    assert detail in last.detail
    assert fix in last.fix
    assert not (sshd.home / "ran").exists()


def test_preflight_of_a_bare_python_and_of_a_ready_host(sshd):
    venv.create(sshd.home / "bare", symlinks=True)
    bare = preflight.check_host(Host("a", ("tpu", "tpu"), python="~/bare/bin/python"))
    lacking = {check.name: check.fix for check in bare if check.status != "ok"}
    assert list(lacking) == ["pallas_lab", "libtpu", "ipyparallel"]
    assert set(lacking.values()) == {"pallas-lab targets install a"}

    lay_out_chips(sshd.home / "system")
    ready = preflight.check_host(Host("a", ("tpu",), python=sys.executable))
    assert "error" not in {check.status for check in ready}
    assert str(ready[-1]) == "chips: 4 x v5e."
