"""The kernel provisioner for a TPU VM reached over SSH."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
from typing import Any

import traitlets

from pallas_lab.errors import PallasLabError
from pallas_lab.launch import ssh
from pallas_lab.launch.hosts import hosts_path
from pallas_lab.launch.provisioner import Provisioner


class SshProvisioner(Provisioner):
    """Starts `relay` in the kernel's place, so no SSH work happens in Jupyter's own process."""

    host = traitlets.Unicode(help="A name in the hosts file.").tag(config=True)
    hosts_file = traitlets.Unicode(help="The hosts file, if not the usual one.").tag(config=True)
    process: Any

    async def launch(self, cmd: list[str], **kwargs: Any) -> None:
        ssh.refuse_windows()
        relay = [sys.executable, "-P", "-m", "pallas_lab.launch.relay", self.host]
        relay += [self.hosts_file or str(hosts_path()), self.connection_file]
        kwargs |= {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        await self.start_process(relay, **kwargs)
        try:
            error = json.loads(await self._first_line()).get("error")
        except BaseException:
            await self.kill()
            raise
        if error:
            await self.wait()
            raise PallasLabError(error)

    async def _first_line(self) -> bytes:
        os.set_blocking(self.process.stdout.fileno(), False)
        line = b""
        while not line.endswith(b"\n"):
            await asyncio.sleep(0.02)
            ended = self.process.poll() is not None
            line += self.process.stdout.read() or b""
            if ended and not line.endswith(b"\n"):
                raise PallasLabError(f"The relay to {self.host} failed. See Jupyter's log.")
        return line

    async def send_signal(self, signum: int) -> None:
        if self.has_placeholder:
            await super().send_signal(signum)
        elif self.process:
            with contextlib.suppress(BrokenPipeError):
                os.write(self.process.stdin.fileno(), f"{signal.Signals(signum).name}\n".encode())

    def resolve_path(self, path_str: str) -> str | None:
        return None  # The kernel's files are on another machine.
