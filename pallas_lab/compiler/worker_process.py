"""Starts the compiler worker, keeps it warm, and replaces it when it dies or overruns."""

import atexit
import contextlib
import dataclasses
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pallas_lab.text import size_text
from pallas_lab.topology import Topology

MAX_DUMP_BYTES = 2 * 2**30
_POLL_SECONDS = 0.25
_MAX_OUTPUT_BYTES = 64 * 2**10
# These describe the notebook's own devices and caches, which the worker must not use.
_FOREIGN_VARIABLES = ("TPU_", "MEGASCALE_", "JAX_", "XLA_FLAGS", "CLOUD_TPU_", "PJRT_")


class WorkerLost(Exception):
    """The worker gave no answer, and has been stopped.

    Attributes:
      is_limit: Whether one of our bounds stopped it.
      output: The last that it printed.
    """

    def __init__(self, message: str, *, is_limit: bool = False, output: str = "") -> None:
        super().__init__(message)
        self.is_limit = is_limit
        self.output = output


@dataclasses.dataclass(frozen=True)
class Reply:
    """The worker's answer, what it printed meanwhile, and the folder of its dumps."""

    answer: dict[str, Any]
    output: str
    dumps: Path
    started_worker: bool


def target_of(topology: Topology) -> dict[str, Any]:
    """The arguments with which libtpu describes this topology."""
    target: dict[str, Any] = {
        "topology_name": topology.name,
        "chips_per_host_bounds": topology.host_bounds,
    }
    if topology.generation.name == "v4":
        target["chip_config_name"] = "megacore"
    if any(topology.wraparound):
        target["wrap"] = (*topology.wraparound, False)[:3]
    if topology.slices > 1:
        target["num_slices"] = topology.slices
    return target


def user_flags() -> str:
    """The notebook's own libtpu flags, which the worker obeys too."""
    return os.environ.get("LIBTPU_INIT_ARGS", "")


def _environment(folder: Path) -> dict[str, str]:
    flags = (
        user_flags(),
        f"--xla_jf_dump_to={folder}/dumps/llo",
        "--xla_jf_dump_llo_pass_label_regex=final_.*",
        "--xla_mosaic_enable_llo_source_annotations=true",
        f"--xla_mosaic_dump_to={folder}/dumps/mosaic",
        "--xla_mosaic_enable_dump_debug_info=true",
    )
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name == "TPU_LIBRARY_PATH" or not name.startswith(_FOREIGN_VARIABLES)
    }
    return inherited | {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "LIBTPU_INIT_ARGS": " ".join(flags).strip(),
        # Without this a second worker fails on libtpu's lock file.
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        # Told "disabled", libtpu 0.0.53 leaves its logs in the system's temporary directory.
        "TPU_LOG_DIR": str(folder),
        # These three keep libtpu from asking Cloud what machine it is on, whatever the target.
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "TPU_WORKER_HOSTNAMES": "localhost",
    }


class Supervisor:
    """One worker process, which serves one request at a time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._folder = Path()
        self._flags = ""
        self._owner = os.getpid()
        atexit.register(self.stop)

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @contextlib.contextmanager
    def ask(
        self, request: dict[str, Any], program: bytes = b"", *, timeout_seconds: float
    ) -> Iterator[Reply]:
        """Sends a request. The reply's dumps are deleted when the block ends.

        Raises:
          WorkerLost: The worker crashed, or overran the time or the room for dumps.
        """
        with self._lock:
            try:
                started = self._ensure_started()
                answer = self._exchange(request, program, timeout_seconds)
            except OSError as error:
                self.stop()
                raise WorkerLost(f"the compiler's process could not be run: {error}") from error
            except BaseException:
                # After an interrupt it is still compiling, and would answer the wrong request.
                self.stop()
                raise
            try:
                yield Reply(answer, self._take_output(), self._folder / "dumps", started)
            finally:
                self._clear_dumps()

    def start_early(self) -> None:
        """Lets the worker start while the caller does something else. `ask` reports a failure."""
        with self._lock, contextlib.suppress(OSError):
            self._ensure_started()

    def stop(self) -> None:
        """Ends the worker and deletes its files. The next request starts another."""
        process, self._process = self._process, None
        if process is None or self._owner != os.getpid():
            return
        process.kill()
        with contextlib.suppress(OSError), process:
            pass
        shutil.rmtree(self._folder, ignore_errors=True)

    def _ensure_started(self) -> bool:
        if (
            self._process is not None
            and self._owner == os.getpid()
            and self._process.poll() is None
            and self._flags == user_flags()
            and self._folder.is_dir()
        ):
            return False
        self.stop()
        # libtpu splits its flags at spaces, so the path of the dumps can have none.
        parent = "/tmp" if " " in tempfile.gettempdir() else None
        self._folder = Path(tempfile.mkdtemp(prefix="pallas-lab-compiler-", dir=parent))
        self._flags, self._owner = user_flags(), os.getpid()
        for name in ("llo", "mosaic"):
            (self._folder / "dumps" / name).mkdir(parents=True)
        with open(self._folder / "output", "ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("worker.py"), self._folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=_environment(self._folder),
                # Jupyter interrupts the kernel's whole process group, even when we are idle.
                start_new_session=True,
            )
        return True

    def _exchange(
        self, request: dict[str, Any], program: bytes, timeout_seconds: float
    ) -> dict[str, Any]:
        process = self._process
        assert process and process.stdin and process.stdout
        deadline = time.monotonic() + timeout_seconds
        (path := self._folder / "program").write_bytes(program)
        with contextlib.suppress(BrokenPipeError):  # Its end is reported below.
            process.stdin.write(json.dumps({**request, "program": str(path)}).encode() + b"\n")
            process.stdin.flush()
        readable = select.poll()
        readable.register(process.stdout, select.POLLIN)
        received = bytearray()
        while not received.endswith(b"\n"):
            left = deadline - time.monotonic()
            if left <= 0:
                raise WorkerLost(
                    f"the compiler was stopped after {timeout_seconds:g} s", is_limit=True
                )
            if readable.poll(1000 * min(left, _POLL_SECONDS)):
                if not (chunk := os.read(process.stdout.fileno(), 2**20)):
                    raise WorkerLost(_ending(process.wait()), output=self._take_output())
                received += chunk
            elif self._dump_bytes() > MAX_DUMP_BYTES:
                raise WorkerLost(
                    f"the compiler was stopped when its dumps passed {size_text(MAX_DUMP_BYTES)}",
                    is_limit=True,
                )
        return json.loads(received)

    def _dump_files(self) -> list[Path]:
        return [path for path in (self._folder / "dumps").rglob("*") if path.is_file()]

    def _dump_bytes(self) -> int:
        with contextlib.suppress(FileNotFoundError):
            return sum(path.stat().st_size for path in self._dump_files())
        return 0

    def _clear_dumps(self) -> None:
        for path in self._dump_files():
            path.unlink(missing_ok=True)

    def _take_output(self) -> str:
        with open(self._folder / "output", "r+b") as output:
            text = output.read(_MAX_OUTPUT_BYTES).decode(errors="replace")
            output.truncate(0)
        return text


def _ending(status: int) -> str:
    if status == -signal.SIGINT:
        return "the compiler's process was interrupted"
    if status == -signal.SIGKILL:
        return "the compiler's process was killed, perhaps for want of memory"
    if status < 0:
        return f"the compiler crashed ({signal.strsignal(-status)})"
    return f"the compiler's process exited with status {status}"
