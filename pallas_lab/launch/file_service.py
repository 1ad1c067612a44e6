"""This machine's answers to a kernel on a host: the notebook's modules, and room for results.

A request is one line of JSON on a stream of its own, and so is the reply. `module_mirror` asks for
modules. `fetching` lists files and their sizes, and sends their bytes once the list is accepted.
"""

import asyncio
import base64
import contextlib
import hashlib
import itertools
import json
import socket
import tempfile
import time
from pathlib import Path, PurePosixPath

import msgspec

from pallas_lab.errors import PallasLabError
from pallas_lab.launch.channel import Stream
from pallas_lab.launch.hosts import Host
from pallas_lab.launch.source_files import Sources, read_sources
from pallas_lab.text import size_text

MOST_FETCHED_BYTES = 4 * 2**30
MOST_FETCHED_FILES = 10_000
_LONGEST_REQUEST_BYTES = 2**24


class _Modules(msgspec.Struct, tag_field="want", tag="modules"):
    """`state` names what the host has, if anything."""

    state: str | None


class _Fetch(msgspec.Struct, tag_field="want", tag="fetch"):
    """`files` are paths that start with `name`, with their sizes in bytes."""

    name: str
    files: list[tuple[str, int]]


class FileService:
    """Serves every worker of one host. It listens on no port: `connect` gives a stream to it."""

    def __init__(self, host: Host, root: Path) -> None:
        self._host, self._root = host, root
        self._sources, self._read_at = Sources(), float("-inf")
        self._reading = asyncio.Lock()
        self._sent: dict[int, dict[str, str]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def connect(self, worker: int) -> Stream:
        ours, theirs = socket.socketpair()
        stream = await asyncio.open_connection(sock=ours, limit=_LONGEST_REQUEST_BYTES)
        task = asyncio.create_task(self._answer(worker, stream))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return await asyncio.open_connection(sock=theirs)

    async def _answer(self, worker: int, stream: Stream) -> None:
        reader, writer = stream
        with contextlib.closing(writer):
            try:
                request = msgspec.json.decode(await reader.readline(), type=_Modules | _Fetch)
                if isinstance(request, _Modules):
                    reply = await self._modules(worker, request.state)
                else:
                    reply = {"path": str(await self._receive(worker, request, stream))}
            except (PallasLabError, OSError, ValueError, msgspec.DecodeError) as error:
                reply = {"error": str(error)}
            with contextlib.suppress(OSError):
                writer.write(json.dumps(reply).encode() + b"\n")
                await writer.drain()

    async def _modules(self, worker: int, state: str | None) -> dict[str, object]:
        asked_at = time.monotonic()
        async with self._reading:
            # A slice's workers ask together, and share a reading that began after they asked.
            if self._host.send_modules and self._read_at < asked_at:
                self._read_at = time.monotonic()
                self._sources = await asyncio.to_thread(read_sources, self._root)
        files = self._sources.files
        digests = {name: hashlib.sha256(source).hexdigest() for name, source in files.items()}
        before = self._sent.get(worker, {})
        theirs = before if state == _state(before) else {}
        self._sent[worker] = digests
        reply: dict[str, object] = {"state": _state(digests), "problems": self._sources.problems}
        if reply["state"] == state:
            return reply
        changed = {
            name: base64.b64encode(source).decode()
            for name, source in files.items()
            if theirs.get(name) != digests[name]
        }
        return reply | {"root": str(self._root), "names": list(files), "changed": changed}

    async def _receive(self, worker: int, request: _Fetch, stream: Stream) -> Path:
        """Into a folder named for the host, whole or not at all, and over nothing that is there."""
        reader, writer = stream
        _check(request)
        folder = self._root / f"from-{self._host.name}"
        if len(self._host.ssh) > 1:
            folder /= f"worker-{worker}"
        folder.mkdir(parents=True, exist_ok=True)
        writer.write(b"{}\n")
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as partial:
            for name, size_bytes in request.files:
                path = Path(partial, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("xb") as file:
                    while left := size_bytes - file.tell():
                        if not (chunk := await reader.read(min(left, 2**20))):
                            raise PallasLabError(f"{name} did not arrive whole.")
                        file.write(chunk)
            return Path(partial, request.name).rename(_unused(folder / request.name))


def _state(digests: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(digests).encode()).hexdigest()


def _check(request: _Fetch) -> None:
    sizes = [size_bytes for _, size_bytes in request.files]
    if not sizes:
        raise PallasLabError("It holds no file.")
    if len(sizes) > MOST_FETCHED_FILES or sum(sizes) > MOST_FETCHED_BYTES or min(sizes) < 0:
        raise PallasLabError(
            f"It is over the limit of {MOST_FETCHED_FILES:,} files and "
            f"{size_text(MOST_FETCHED_BYTES)}."
        )
    for name, _ in request.files:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or path.parts[:1] != (request.name,):
            raise PallasLabError(f"{name!r} is not inside {request.name!r}.")


def _unused(path: Path) -> Path:
    numbered = (path.with_stem(f"{path.stem}-{n}") for n in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not each.exists())
