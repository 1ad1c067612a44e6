"""The real parts that these tests launch on: an sshd, a link that can drop, chips, kernels."""

import contextlib
import getpass
import os
import queue
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path

import psutil
import pytest
from jupyter_client import KernelManager

from pallas_lab.launch import targets
from pallas_lab.launch.hosts import Host, add_host
from tests.browser import DEADLINE_S, wait_until


class Sshd:
    """OpenSSH's server on a loopback port, with its own keys, behind a link that can be cut.

    Each connection gets an `sshd -i`, so the port is bound once and never raced for.
    Setting `cut_after_bytes` cuts the link once that much more has crossed it.
    """

    def __init__(self, home):
        self.home, self.up, self.connections, self.servers = home, True, [], []
        self.cut_after_bytes = None
        self.program = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
        if self.program is None:
            pytest.fail("Install openssh-server, or pass --ignore tests/launch.")
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        for key in ("host_key", "user_key", "other_key"):
            subprocess.run(["ssh-keygen", "-qN", "", "-t", "ed25519", "-f", home / key], check=True)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        (home / "sshd_config").write_text(
            f"HostKey {home}/host_key\nAuthorizedKeysFile {home}/user_key.pub\n"
            "StrictModes no\nUsePAM no\nPasswordAuthentication no\nAllowTcpForwarding no\n"
            f"SetEnv JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 HOME={home} TEST_HOST={home}"
            f" PALLAS_LAB_SYSTEM_ROOT={home}/system\n"
        )
        (home / ".bashrc").write_text("echo 'A login script that prints.'\n")
        (home / "known_hosts").write_text(f"test {(home / 'host_key.pub').read_text()}")
        self.config = home / "ssh_config"
        self.config.write_text(
            f"Host stranger\n HostKeyAlias unknown\nHost locked\n IdentityFile {home}/other_key\n"
            f"Host tpu tpu-b\n IdentityFile {home}/user_key\n"
            f"Host *\n HostName 127.0.0.1\n Port {self.port}\n User {getpass.getuser()}\n"
            f" HostKeyAlias test\n UserKnownHostsFile {home}/known_hosts\n"
            " IdentitiesOnly yes\n IdentityAgent none\n"
        )
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self.listener.accept()
                if not self.up:
                    connection.close()
                    continue
                self.connections.append(connection)
                command = [self.program, "-i", "-f", self.home / "sshd_config"]
                command += ["-E", self.home / "sshd.log"]
                with socket.create_server(("127.0.0.1", 0)) as inner:
                    near = socket.create_connection(inner.getsockname())
                    far, _ = inner.accept()
                with far:
                    self.servers.append(subprocess.Popen(command, stdin=far, stdout=far))
                self.connections.append(near)
                for ends in ((connection, near), (near, connection)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, destination):
        with contextlib.suppress(OSError):
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**16):
                destination.sendall(data)
                if self.cut_after_bytes is not None:
                    self.cut_after_bytes -= len(data)
                    if self.cut_after_bytes <= 0:
                        self.cut_after_bytes = None
                        self.cut()
        with contextlib.suppress(OSError):
            destination.shutdown(socket.SHUT_WR)

    def provide_uv(self):
        """Gives logins the real uv, kept offline: dependencies come from this environment."""
        tools = Path(__file__).parents[2] / ".tools/bin"
        uv = shutil.which("uv", path=f"{tools}:{os.environ['PATH']}")
        assert uv, "Run dev.py build, which installs uv."
        (self.home / "uv.toml").write_text("offline = true\n[pip]\nno-deps = true\n")
        path = f"{Path(uv).parent}:{Path(sys.executable).resolve().parent}:/usr/bin:/bin"
        config = self.home / "sshd_config"
        more = f"PATH={path} UV_CONFIG_FILE={self.home}/uv.toml"
        more += f" PYTHONPATH={sysconfig.get_path('purelib')}"
        config.write_text(config.read_text().replace("SetEnv", f"SetEnv {more}"))

    def cut(self):
        """Resets every connection, and refuses new ones until `up` is set again."""
        self.up = False
        while self.connections:
            with self.connections.pop() as connection, contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def processes(self):
        """What runs "on the host": everything that a login started."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("TEST_HOST") == str(self.home)
        ]

    def wait_until_empty(self):
        wait_until(lambda: not self.processes(), "the host's processes to end")

    def stop(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
        self.cut()
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for server in self.servers:
            server.kill()
            server.wait()


def lay_out_chips(root, count=4, model="0x0063", subsystem="0x0000"):
    """A sysfs and /dev tree with TPUs, and with Google's network card, which is not one."""
    cards = {f"0000:00:{4 + n:02x}.0": model for n in range(count)} | {"0000:00:01.0": "0x0042"}
    (root / "dev/vfio").mkdir(parents=True)
    for group, (address, device) in enumerate(cards.items(), 10):
        pci = root / "sys/bus/pci/devices" / address
        pci.mkdir(parents=True)
        (pci / "vendor").write_text("0x1ae0\n")
        (pci / "device").write_text(f"{device}\n")
        (pci / "subsystem_device").write_text(f"{subsystem}\n")
        (pci / "iommu_group").symlink_to(f"../../../kernel/iommu_groups/{group}")
        (root / f"dev/vfio/{group}").touch()


@contextlib.contextmanager
def holding(device, metrics_port):
    """A process, not a kernel, that has a chip's device open."""
    with device.open() as opened:
        process = subprocess.Popen(
            [sys.executable, "-c", "print(flush=True); input()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[opened.fileno()],
            env=os.environ | {"TPU_RUNTIME_METRICS_PORTS": str(metrics_port)},
        )
    with process:
        process.stdout.readline()
        try:
            yield process
        finally:
            process.kill()


def write_script(path, line):
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)
    return path


def write_gcloud(path):
    program = [sys.executable, Path(__file__).with_name("fake_gcloud.py"), path.parent]
    return write_script(path, f'exec {shlex.join(map(str, program))} "$@"')


def write_files(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def register(**settings):
    """Adds the sshd as the host `tpu`, and returns its kernel's name."""
    defaults = {"ssh": "tpu", "python": sys.executable, "grace_seconds": 600}
    add_host(Host.parse("tpu", defaults | settings))
    targets.refresh_targets()
    return "pallas-host-tpu"


class Kernel:
    """A kernel started from its spec, as nbclient starts one."""

    def __init__(self, name, notebook="test.ipynb", **options):
        self.manager = KernelManager(kernel_name=name, **options)
        self.manager.start_kernel(env=os.environ | {"JPY_SESSION_NAME": notebook})
        self.client = None
        self._connect()

    def _connect(self):
        if self.client:
            self.client.stop_channels()
        self.client = self.manager.client()
        self.client.start_channels(hb=False)
        self.client.wait_for_ready(DEADLINE_S)

    def begin(self, code):
        self.request = self.client.execute(code, stop_on_error=False)

    def read(self, until=None):
        """The cell's output, errors included, to its end or until that text has appeared."""
        text = ""
        while until is None or until not in text:
            try:
                message = self.client.get_iopub_msg(timeout=DEADLINE_S)
            except queue.Empty:
                pytest.fail(f"The kernel fell silent after {text!r}")
            content = message["content"]
            if message["parent_header"].get("msg_id") != self.request:
                continue
            if content.get("execution_state") == "idle":
                assert until is None, text
                break
            text += content.get("text", "") + content.get("data", {}).get("text/plain", "")
            if "ename" in content:
                text += f"{content['ename']}: {content['evalue']}"
        return text.strip()

    def run(self, code):
        self.begin(code)
        return self.read()

    def restart(self):
        self.manager.restart_kernel()
        self._connect()

    def stop(self):
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel()
