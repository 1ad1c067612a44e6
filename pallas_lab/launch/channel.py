"""Many byte streams over one link that may drop and come back.

Both ends run a `Channel`. Frames are counted, and kept until the other end acknowledges them, so a
new link carries on exactly where the old one stopped. The kernel's sockets never see the drop, and
no output is lost.
"""

import asyncio
import collections
import contextlib
import itertools
import json
import struct
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]

GREETING = b"pallas-lab link 1\n"
"""Ends whatever a login script prints. The number is the version of this protocol."""

SILENCE_S = 15
_HEADER = struct.Struct("<BQI")  # Kind; stream number, or count of frames received; length.
_ACKNOWLEDGE, _NOTE, _OPEN, _DATA, _CLOSE = range(5)
_CHUNK_BYTES = 2**16
_WINDOW_BYTES = 2**22


class Channel:
    """One end of the link.

    Args:
      connect: Makes the connection that the other end has asked for by name.
      first_stream: Where the numbers of the streams that this end opens start. If both ends open
        streams, theirs must be far apart.

    Attributes:
      notes: JSON messages from the other end, in order.
      heard: When a frame last arrived, by `time.monotonic`.
    """

    def __init__(self, connect: Callable[[str], Awaitable[Stream]], first_stream: int = 0) -> None:
        self.notes: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        self.heard = time.monotonic()
        self._connect = connect
        self._link: asyncio.StreamWriter | None = None
        self._unacknowledged: collections.deque[bytes] = collections.deque()
        self._unacknowledged_bytes = self._acknowledged = self._received = 0
        self._progress = asyncio.Event()
        self._inboxes: dict[int, asyncio.Queue[bytes]] = {}
        self._numbers = itertools.count(first_stream)
        self._tasks: set[asyncio.Task[None]] = set()

    def note(self, **message: Any) -> None:
        self._send(_NOTE, 0, json.dumps(message).encode())

    def open(self, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Joins a connection to the one that the other end's `connect(name)` makes."""
        number = next(self._numbers)
        self._inboxes[number] = asyncio.Queue()
        self._send(_OPEN, number, name.encode())
        self._spawn(self._pump(number, reader, writer))

    async def delivered(self) -> None:
        """Waits until the other end has everything sent so far."""
        await self._backlog_within(0)

    async def run(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Uses this link until it closes or falls silent."""
        self._acknowledge(writer)
        pulse = asyncio.create_task(self._pulse(writer))
        try:
            while True:
                async with asyncio.timeout(SILENCE_S):
                    kind, number, size = _HEADER.unpack(await reader.readexactly(_HEADER.size))
                    body = await reader.readexactly(size)
                self.heard = time.monotonic()
                if kind != _ACKNOWLEDGE:
                    self._received += 1
                    self._dispatch(kind, number, body)
                    if kind == _NOTE or self._received % 16 == 0:
                        self._acknowledge(writer)
                    continue
                self._release(number)
                if self._link is not writer:
                    self._link = writer
                    writer.write(b"".join(self._unacknowledged))
        except (OSError, EOFError):
            pass
        finally:
            pulse.cancel()
            if self._link is writer:
                self._link = None
            writer.close()

    def _acknowledge(self, writer: asyncio.StreamWriter) -> None:
        if not writer.is_closing():
            writer.write(_HEADER.pack(_ACKNOWLEDGE, self._received, 0))

    async def _pulse(self, writer: asyncio.StreamWriter) -> None:
        while True:
            await asyncio.sleep(0.5)
            self._acknowledge(writer)

    def _send(self, kind: int, number: int, body: bytes = b"") -> None:
        frame = _HEADER.pack(kind, number, len(body)) + body
        self._unacknowledged.append(frame)
        self._unacknowledged_bytes += len(frame)
        if self._link and not self._link.is_closing():
            self._link.write(frame)

    def _release(self, count: int) -> None:
        while self._acknowledged < count:
            self._unacknowledged_bytes -= len(self._unacknowledged.popleft())
            self._acknowledged += 1
        self._progress.set()

    async def _backlog_within(self, size_bytes: int) -> None:
        while self._unacknowledged_bytes > size_bytes:
            self._progress.clear()
            await self._progress.wait()

    def _dispatch(self, kind: int, number: int, body: bytes) -> None:
        if kind == _NOTE:
            self.notes.put_nowait(json.loads(body))
        elif kind == _OPEN:
            self._inboxes[number] = asyncio.Queue()
            self._spawn(self._accept(number, body.decode()))
        elif number in self._inboxes:
            self._inboxes[number].put_nowait(body)  # That of a close is empty.

    async def _accept(self, number: int, name: str) -> None:
        try:
            reader, writer = await self._connect(name)
        except OSError:
            del self._inboxes[number]
            self._send(_CLOSE, number)
        else:
            await self._pump(number, reader, writer)

    async def _pump(
        self, number: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        async def inward(inbox: asyncio.Queue[bytes]) -> None:
            with contextlib.suppress(OSError):
                while data := await inbox.get():
                    writer.write(data)
                    await writer.drain()
            writer.close()

        delivery = asyncio.create_task(inward(self._inboxes[number]))
        with contextlib.suppress(OSError):
            while data := await reader.read(_CHUNK_BYTES):
                self._send(_DATA, number, data)
                await self._backlog_within(_WINDOW_BYTES)
        delivery.cancel()
        writer.close()
        del self._inboxes[number]
        self._send(_CLOSE, number)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
