"""Runs on the remote host: keeps one job alive across short drops of its link, and no longer.

`ssh` runs `python -m pallas_lab.launch.supervisor start DIRECTORY`, and `attach DIRECTORY` after a
drop. Both only copy bytes between SSH and the supervisor, a detached process that listens on a Unix
socket in that private directory. The job, with its key, arrives over the link.
"""

import asyncio
import contextlib
import functools
import os
import shutil
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any

from pallas_lab.launch import chips
from pallas_lab.launch.channel import GREETING, Channel

GONE_STATUS = 75
"""`attach` ends with this when the supervisor no longer exists."""

_JOB_DEADLINE_S = 60
_LOG_TAIL_BYTES = 2000


class Supervisor:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.channel = Channel(lambda name: asyncio.open_unix_connection(directory / name))
        self.link: asyncio.Task[None] | None = None
        self.log = b""

    def attach(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self.link:
            self.link.cancel()  # After a silent drop, the old link still looks open.
        self.link = asyncio.create_task(self.channel.run(reader, writer))

    async def serve(self, listener: socket.socket) -> None:
        await asyncio.start_unix_server(self.attach, sock=listener)
        job = await asyncio.wait_for(self.channel.notes.get(), _JOB_DEADLINE_S)
        try:
            status = await self.run(job)
        except OSError as error:
            status, self.log = 1, str(error).encode()
        self.channel.note(status=status, log=self.log.decode(errors="replace"))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.channel.delivered(), 2)

    async def run(self, job: dict[str, Any]) -> int:
        for name, text in job["files"].items():
            (self.directory / name).write_text(text)
        for name in job["listen"]:
            joiner = functools.partial(self.channel.open, name)
            await asyncio.start_unix_server(joiner, self.directory / name)
        bounds = chips.lone_host_variables() if job.get("alone") else {}
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            *job["arguments"],
            cwd=os.path.expanduser(job["directory"]),
            env=os.environ | bounds | job["env"] | {"JPY_PARENT_PID": str(os.getpid())},
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,
        )

        def send(number: int) -> None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

        async def obey() -> None:
            while True:
                send(signal.Signals[(await self.channel.notes.get())["signal"]])

        async def keep_log() -> None:
            while process.stdout and (data := await process.stdout.read(2**16)):
                self.log = (self.log + data)[-_LOG_TAIL_BYTES:]

        for number in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, send, signal.SIGKILL)
        orders, logging = asyncio.create_task(obey()), asyncio.create_task(keep_log())
        ready = False
        try:
            while process.returncode is None:
                if not ready and all((self.directory / name).exists() for name in job["expect"]):
                    ready = True
                    self.channel.note(ready=True)
                if time.monotonic() - self.channel.heard > job["grace_seconds"]:
                    send(signal.SIGKILL)
                await asyncio.sleep(0.05)
        finally:
            orders.cancel()
            send(signal.SIGKILL)  # Whatever the job started goes with it.
        await asyncio.wait([logging], timeout=1)
        return process.returncode


def _start(directory: Path) -> None:
    directory.mkdir(mode=0o700)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(directory / "link"))
        listener.listen()
        if os.fork():
            return
        try:
            os.setsid()
            for descriptor in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            asyncio.run(Supervisor(directory).serve(listener))
        finally:
            shutil.rmtree(directory, ignore_errors=True)
            os._exit(0)


def _attach(directory: Path) -> None:
    link = socket.socket(socket.AF_UNIX)
    try:
        if directory.stat().st_uid != os.getuid():
            sys.exit(GONE_STATUS)
        link.connect(str(directory / "link"))
    except OSError:
        sys.exit(GONE_STATUS)

    def inward() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(0, 2**16):
                link.sendall(data)
            link.shutdown(socket.SHUT_WR)

    threading.Thread(target=inward, daemon=True).start()
    data = b"\n" + GREETING
    with contextlib.suppress(OSError):
        while data:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
            data = link.recv(2**16)
    os._exit(0)


if __name__ == "__main__":
    if sys.argv[1] == "start":
        _start(Path(sys.argv[2]))
    _attach(Path(sys.argv[2]))
