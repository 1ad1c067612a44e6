"""The control connection: one JSON object a line, each read within a deadline."""

import json
import math
import re
import selectors
import socket
import time
from typing import Any

from pallas_lab.errors import PallasLabError

VERSION = 1
MOST_MESSAGE_BYTES = 64 << 20
_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):(\d{1,5})/([\w-]+)")


class TransferError(PallasLabError):
    """A transfer was refused, or failed. Both processes can go on."""


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: Any) -> tuple[str, int, str]:
    """The host, the port and the key."""
    match = _ADDRESS.fullmatch(address.strip()) if isinstance(address, str) else None
    if match is None or not 0 < int(match[3]) < 1 << 16:
        raise TransferError(
            "An address is the whole of the sender's `server.address`, in the form host:port/key."
        )
    return match[1] or match[2], int(match[3]), match[4]


class Deadline:
    def __init__(self, seconds: Any) -> None:
        if isinstance(seconds, bool) or not isinstance(seconds, int | float):
            seconds = math.nan
        if not 0 < seconds <= 86_400:
            raise TransferError("timeout_seconds must be a number above 0, and at most a day.")
        self.seconds, self._end = seconds, time.monotonic() + seconds

    def left(self) -> float:
        """Raises `TimeoutError` once it has passed."""
        if (left := self._end - time.monotonic()) <= 0:
            raise TimeoutError
        return left


class Channel:
    """Raises `OSError` if the peer is gone or late, and `ValueError` if it talks nonsense."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self._unread = connection, bytearray()

    def send(self, message: dict[str, Any], deadline: Deadline) -> None:
        self.socket.settimeout(deadline.left())
        self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, deadline: Deadline, most_bytes: int = MOST_MESSAGE_BYTES) -> dict[str, Any]:
        searched = 0
        while (end := self._unread.find(b"\n", searched)) < 0:
            searched = len(self._unread)
            if searched > most_bytes:
                raise ValueError("The message is too long.")
            self.socket.settimeout(deadline.left())
            if not (chunk := self.socket.recv(1 << 16)):
                raise ConnectionResetError(0, "The connection was closed")
            self._unread += chunk
        line, self._unread = self._unread[:end], self._unread[end + 1 :]
        try:
            message = json.loads(line)
        except RecursionError:
            message = None
        if not isinstance(message, dict):
            raise ValueError("The message is no JSON object.")
        return message

    def pause(self, seconds: float) -> None:
        """Waits while the peer has nothing to say, and raises at once if it hangs up."""
        with selectors.DefaultSelector() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            if selector.select(seconds):
                raise ConnectionResetError(0, "The connection was closed")
