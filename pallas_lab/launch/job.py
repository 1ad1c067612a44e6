"""One process on a remote host, seen from here: started, signalled and reconnected over SSH."""

import asyncio
import contextlib
import secrets
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from pallas_lab.errors import PallasLabError
from pallas_lab.launch import preflight, ssh
from pallas_lab.launch.channel import GREETING, Channel, Stream
from pallas_lab.launch.file_service import FileService
from pallas_lab.launch.hosts import Host
from pallas_lab.launch.supervisor import GONE_STATUS

_LOGIN_DEADLINE_S = 45
_START_DEADLINE_S = 120
_STOP_DEADLINE_S = 3
_FIRST_STREAM = 2**32  # The host counts its own streams from 0.

MIRROR = "module_mirror.py"
"""Sent with each job, into its directory."""


class RemoteJob:
    """A process under a `supervisor`.

    Args:
      files: Answers the job's requests for modules, and takes what it sends back.
      on_link: Told when the link drops (False) and comes back (True).

    Attributes:
      directory: A private directory on the host, for the job's files and sockets.
      ended: Resolves to a sentence that says how the job ended.
      status: The job's exit status, where the host could report one.
    """

    def __init__(
        self, host: Host, worker: int, files: FileService, on_link: Callable[[bool], None]
    ) -> None:
        self.host, self.worker = host, worker
        self._files, self._on_link, self._is_down = files, on_link, False
        self.directory = f"/tmp/pallas-lab-{secrets.token_hex(8)}"
        self.channel = Channel(self._connect, _FIRST_STREAM)
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.status: int | None = None
        self._ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._local_ports: Mapping[str, int] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def start(
        self,
        arguments: Sequence[str],
        *,
        files: Mapping[str, str],
        env: Mapping[str, str],
        expect: Sequence[str] = (),
        local_ports: Mapping[str, int] | None = None,
    ) -> None:
        """Runs the host's Python, or raises with what is missing over there.

        Args:
          files: Texts to write into `directory`. They pass through no command line.
          expect: Sockets in `directory` that the job has made once it is ready.
          local_ports: Sockets to make in `directory`, each leading to a loopback port here.
        """
        self._local_ports = local_ports or {}
        self.channel.note(
            arguments=arguments,
            files={**files, MIRROR: Path(__file__).with_name(MIRROR).read_text()},
            env={**env, "PALLAS_LAB_JOB": self.directory},
            expect=expect,
            listen=["files", *self._local_ports],
            alone=len(self.host.ssh) == 1,
            directory=self.host.directory,
            grace_seconds=self.host.grace_seconds,
        )
        self._tasks = [asyncio.create_task(work) for work in (self._link(), self._read_notes())]
        outcomes: list[asyncio.Future] = [self._ready, self.ended]
        await asyncio.wait(outcomes, timeout=_START_DEADLINE_S, return_when="FIRST_COMPLETED")
        if self._ready.done():
            return
        reason = self.ended.result() if self.ended.done() else "It did not become ready in time."
        await self.stop()
        checks = await asyncio.to_thread(preflight.check_worker, self.host, self.worker)
        failed = [str(check) for check in checks if check.status == "error"]
        where = self.host.ssh[self.worker]
        raise PallasLabError(f"Cannot start on {where}. " + ("\n".join(failed) or reason))

    def signal(self, name: str) -> None:
        self.channel.note(signal=name)

    async def stop(self) -> None:
        """Kills the job. With the link down, the host does so itself after the grace period."""
        self.signal("SIGKILL")
        await asyncio.wait([self.ended], timeout=_STOP_DEADLINE_S)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _connect(self, name: str) -> Stream:
        if name == "files":
            return await self._files.connect(self.worker)
        return await asyncio.open_connection("127.0.0.1", self._local_ports[name])

    def _end(self, reason: str) -> None:
        if not self.ended.done():
            self.ended.set_result(reason)

    async def _read_notes(self) -> None:
        while "ready" in (note := await self.channel.notes.get()):
            self._ready.set_result(None)
        self.status = note["status"]
        self._end(f"It ended with status {self.status}.\n{note['log']}".strip())

    async def _link(self) -> None:
        await self._log_in("start")
        if not self._ready.done():
            self._end("SSH did not bring up the link.")
        while not self.ended.done():
            self._set_down(True)
            if time.monotonic() - self.channel.heard > self.host.grace_seconds:
                self._end(f"Its link was down for over {self.host.grace_seconds} s.")
            elif await self._log_in("attach") == GONE_STATUS:
                self._end("It ended while its link was down.")
            else:
                await asyncio.sleep(1)

    def _set_down(self, is_down: bool) -> None:
        if is_down != self._is_down:
            self._is_down = is_down
            self._on_link(not is_down)

    async def _log_in(self, action: str) -> int | None:
        """Carries the channel for as long as one SSH connection lasts."""
        arguments = ("-m", "pallas_lab.launch.supervisor", action, self.directory)
        command = ssh.python_command(self.host, self.worker, *arguments)
        pipe = asyncio.subprocess.PIPE
        try:
            process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
        except OSError:
            return None
        assert process.stdin and process.stdout
        try:
            async with asyncio.timeout(_LOGIN_DEADLINE_S):
                await process.stdout.readuntil(GREETING)
            self._set_down(False)
            await self.channel.run(process.stdout, process.stdin)
            await asyncio.sleep(0)  # A last note, which explains the end, is read first.
        except (TimeoutError, EOFError, asyncio.LimitOverrunError):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), 1)
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
        return process.returncode


def follow_parent(send: Callable[[str], None]) -> asyncio.Future[None]:
    """Passes on the signal names that the parent writes to our stdin.

    The result resolves at `SIGKILL`, or when stdin closes because the parent has gone.
    """
    loop = asyncio.get_running_loop()
    finished: asyncio.Future[None] = loop.create_future()

    def read() -> None:
        with contextlib.suppress(RuntimeError), open(sys.stdin.fileno(), closefd=False) as lines:
            for line in lines:
                if line.strip() == "SIGKILL":
                    break
                loop.call_soon_threadsafe(send, line.strip())
            loop.call_soon_threadsafe(finished.set_result, None)

    threading.Thread(target=read, daemon=True).start()
    return finished
