"""The sender's side."""

import contextlib
import dataclasses
import hmac
import ipaddress
import secrets
import socket
import socketserver
import threading
from typing import Any

import jax

from pallas_lab.text import plural
from pallas_lab.transfer import history, trees
from pallas_lab.transfer.transport import client_of, end_at, layout_text
from pallas_lab.transfer.wire import VERSION, Channel, Deadline, TransferError, endpoint

MOST_CONNECTIONS = 256
_GREETING_SECONDS = 30
_GREETING_BYTES = 4096
_MOST_NAME_LENGTH = 200


def checked_name(name: Any) -> str:
    if not isinstance(name, str | int) or not 0 < len(str(name)) <= _MOST_NAME_LENGTH:
        raise TransferError(
            f"A name is a number or a string of 1 to {_MOST_NAME_LENGTH} characters, "
            f"not {name!r:.80}."
        )
    return str(name)


@dataclasses.dataclass(frozen=True)
class _Leaf:
    """`shards` has one copy of each part that this process holds."""

    path: str
    array: jax.Array
    key_kind: str | None
    shards: dict[trees.Box, jax.Array]

    @classmethod
    def of(cls, path: str, value: Any) -> "_Leaf":
        if isinstance(value, jax.core.Tracer):
            raise TransferError(f"tree{path} is being traced. Serve arrays outside jax.jit.")
        try:
            array = value if isinstance(value, jax.Array) else jax.device_put(value)
        except (TypeError, ValueError):
            raise TransferError(f"tree{path} is a {type(value).__name__}, not an array.") from None
        if array.is_deleted():
            raise TransferError(f"tree{path} has been deleted or donated.")
        if getattr(getattr(array.sharding, "spec", None), "unreduced", None):
            raise TransferError(f"tree{path} holds partial sums. Reduce it first.")
        key_kind = str(jax.random.key_impl(array)) if trees.is_key(array.dtype) else None
        array = jax.random.key_data(array) if key_kind else array
        shards = {trees.box_of(s.index, array.shape): s.data for s in array.addressable_shards}
        return cls(path, array, key_kind, shards)

    def described(self) -> dict[str, Any]:
        shape, dtype, boxes = self.array.shape, self.array.dtype.name, list(self.shards)
        return dict(path=self.path, shape=shape, dtype=dtype, key=self.key_kind, boxes=boxes)

    def piece(self, box: trees.Box) -> jax.Array:
        outer = next(held for held in self.shards if trees.overlap(held, box) == box)
        shard = self.shards[outer]
        if self.array.is_deleted() or shard.is_deleted():
            raise TransferError(f"tree{self.path} was deleted or donated after it was served.")
        if shard.sharding.memory_kind != "device":
            shard = jax.device_put(shard, shard.sharding.with_memory_kind("device"))
        return shard if box == outer else shard[trees.within(box, outer)]


class _Listener(socketserver.ThreadingTCPServer):
    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = MOST_CONNECTIONS


class Server:
    """Serves named pytrees until `close()`, or the end of a `with` block.

    Args:
      host: The address of this machine to listen on. By default, no other machine can connect.
      port: By default a free one.

    Attributes:
      address: What `pull` needs. It ends in a random key: whoever has it can read what is served.
    """

    def __init__(self, host: str = "127.0.0.1", port: int = 0) -> None:
        self._offers: dict[str, tuple[Any, list[_Leaf]]] = {}
        self._key, self._closed = secrets.token_urlsafe(18), False
        self._slots = threading.Semaphore(MOST_CONNECTIONS)
        if not isinstance(host, str) or not isinstance(port, int) or not 0 <= port < 1 << 16:
            raise TransferError(f"Cannot listen on host {host!r:.80} and port {port!r:.80}.")
        try:
            family, *_, where = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self._host = str(where[0])
            if ipaddress.ip_address(self._host).is_unspecified:
                raise TransferError(
                    f"{host} is every interface. Give the one address at which peers reach this "
                    "machine."
                )
            kind = type("Listener", (_Listener,), {"address_family": family})
            self._listener = kind((self._host, port), self._handle)
        except (OSError, UnicodeError) as error:
            raise TransferError(f"Cannot listen on {endpoint(host, port)}: {error}.") from None
        self._endpoint = endpoint(self._host, self._listener.server_address[1])
        self.address = f"{self._endpoint}/{self._key}"
        threading.Thread(target=self._listener.serve_forever, args=(0.05,), daemon=True).start()

    @property
    def names(self) -> list[str]:
        return list(self._offers)

    def serve(self, name: str | int, tree: Any) -> "Server":
        """Offers `tree` for any number of pulls, in place of what had this name. Copies nothing."""
        if self._closed:
            raise TransferError("This server is closed. Start another with lab.transfer.serve.")
        name = checked_name(name)
        leaves = [
            _Leaf.of(jax.tree_util.keystr(path), leaf)
            for path, leaf in jax.tree.leaves_with_path(tree)
        ]
        if len({client_of(leaf.array) for leaf in leaves}) > 1:
            raise TransferError(
                "The tree has arrays on both the CPU and the TPU. Serve them apart."
            )
        self._offers[name] = trees.outline(tree), leaves
        return self

    def withdraw(self, name: str | int) -> None:
        """Lets go of a tree. Pulls that have begun still finish."""
        if self._offers.pop(checked_name(name), None) is None:
            raise TransferError(self._unknown(str(name)))

    def close(self) -> None:
        """Stops listening and lets go of every tree. Pulls that have begun still finish."""
        if not self._closed:
            self._closed = True
            self._listener.shutdown()
            self._listener.server_close()
            self._offers.clear()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        # Not the key, which would stay in a saved notebook.
        state = "closed" if self._closed else f"serving {plural(len(self._offers), 'tree')}"
        return f"<Server on {self._endpoint}, {state}>"

    def _unknown(self, name: str) -> str:
        known = ", ".join(map(repr, self.names[:20])) or "nothing"
        return f"Nothing is served as {name!r}. The sender serves {known}."

    def _handle(self, connection: socket.socket, peer: Any, _: Any) -> None:
        channel = Channel(connection)
        allowed = self._slots.acquire(blocking=False)
        try:
            if not allowed:
                raise TransferError(f"The sender has {MOST_CONNECTIONS} connections already.")
            self._converse(channel, endpoint(*peer[:2]))
        except Exception as error:  # Nothing that a peer says or does may reach the sender's code.
            with contextlib.suppress(OSError):
                channel.send({"error": str(error)}, Deadline(_GREETING_SECONDS))
        finally:
            if allowed:
                self._slots.release()

    def _converse(self, channel: Channel, peer: str) -> None:
        hello = channel.receive(Deadline(_GREETING_SECONDS), _GREETING_BYTES)
        if not hmac.compare_digest(str(hello.get("key")).encode(), self._key.encode()):
            raise TransferError("The key is wrong. Use the whole of the current server.address.")
        if hello.get("version") != VERSION:
            raise TransferError("The two sides have versions of Pallas Lab that cannot talk.")
        name, deadline = checked_name(hello["name"]), Deadline(hello["seconds"])
        with history.recording("send", name, peer) as entry:
            if (offer := self._offers.get(name)) is None:
                raise TransferError(self._unknown(name))
            outline, leaves = offer
            channel.send({"outline": outline, "leaves": [x.described() for x in leaves]}, deadline)
            wanted = _next(channel, deadline)["pieces"]
            pieces = [leaves[n].piece(tuple(map(tuple, box))) for n, box in wanted]
            entry.arrays, entry.size_bytes = len(leaves), sum(piece.nbytes for piece in pieces)
            channel.send({"layouts": [layout_text(piece) for piece in pieces]}, deadline)
            _next(channel, deadline)
            end = end_at(client_of(pieces[0]), self._host) if pieces else None
            ticket = end.offer(pieces, deadline.left()) if end else {}
            entry.begin()
            try:
                channel.send(ticket, deadline)
                _next(channel, deadline)
            except Exception:
                if end:
                    end.retire()
                raise


def _next(channel: Channel, deadline: Deadline) -> dict[str, Any]:
    try:
        message = channel.receive(deadline)
    except TimeoutError:
        raise TransferError("The receiver did not finish in time.") from None
    except OSError:
        raise TransferError("The receiver went away.") from None
    if "error" in message:
        raise TransferError(f"The receiver gave up: {message['error']!s:.500}")
    return message


def serve(name: str | int, tree: Any, *, host: str = "127.0.0.1", port: int = 0) -> Server:
    """Starts a `Server` that serves `tree` as `name`. Give its `address` to the receiver."""
    server = Server(host, port)
    try:
        return server.serve(name, tree)
    except BaseException:
        server.close()
        raise
