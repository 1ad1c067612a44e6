"""The receiver's side."""

import contextlib
import socket
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.sharding import Sharding

from pallas_lab.frontend.tracing.tracer import no_mesh
from pallas_lab.transfer import history, trees
from pallas_lab.transfer.assembly import Incoming, Piece
from pallas_lab.transfer.serving import checked_name
from pallas_lab.transfer.transport import End, client_of, default_layout, end_at
from pallas_lab.transfer.wire import (
    VERSION,
    Channel,
    Deadline,
    TransferError,
    endpoint,
    split_address,
)

_POLL_SECONDS = 0.002


class _Sender:
    """The conversation with one sender. Whatever goes wrong in it becomes a `TransferError`."""

    def __init__(self, address: Any, deadline: Deadline) -> None:
        self._host, self._port, self._key = split_address(address)
        self.name, self._deadline = endpoint(self._host, self._port), deadline
        self._channel: Channel | None = None
        self._end: End | None = None

    @contextlib.contextmanager
    def talking(self) -> Iterator[Channel]:
        try:
            if self._channel is None:
                where = self._host, self._port
                self._channel = Channel(socket.create_connection(where, self._deadline.left()))
            yield self._channel
        except TimeoutError:
            raise TransferError(
                f"The sender at {self.name} did not finish within {self._deadline.seconds:g} s. "
                "If it is only slow, raise timeout_seconds."
            ) from None
        except OSError as error:
            what = "went away" if self._channel else "cannot be reached"
            raise TransferError(f"The sender at {self.name} {what}: {error.strerror}.") from None
        except jax.errors.JaxRuntimeError as error:
            raise TransferError(f"The transfer from {self.name} failed: {error}") from None
        except (ValueError, KeyError, TypeError):
            raise TransferError(f"{self.name} does not answer as a lab.transfer server.") from None

    def ask(self, message: dict[str, Any]) -> dict[str, Any]:
        with self.talking() as channel:
            channel.send(message, self._deadline)
            reply = channel.receive(self._deadline)
        if "error" in reply:
            raise TransferError(f"{self.name} refused. {reply['error']!s:.2000}")
        return reply

    def offer(self, name: str) -> dict[str, Any]:
        hello = dict(version=VERSION, key=self._key, name=name, seconds=self._deadline.seconds)
        with self.talking():
            reply = self.ask(hello)
            types = [[x[k] for k in ("path", "shape", "dtype", "key")] for x in reply["leaves"]]
            return {"outline": reply["outline"], "leaves": reply["leaves"], "types": types}

    def agree(self, pieces: list[Piece]) -> None:
        """The bytes are copied as they lie in memory, so they must lie alike on both sides."""
        with self.talking():
            layouts = self.ask({"pieces": [(piece.leaf, piece.box) for piece in pieces]})["layouts"]
            for piece, theirs in zip(pieces, layouts, strict=True):
                if (ours := str(default_layout(piece.spec))) != theirs:
                    raise TransferError(
                        f"{self.name} holds an array in the layout {theirs}, and this process "
                        f"would read it as {ours}. Use one kind of device, and default layouts."
                    )

    def start(self, pieces: list[Piece]) -> None:
        with self.talking() as channel:
            ticket = self.ask({"start": True})
            if not pieces:
                return
            # The sender connects back, so we listen on the interface that faces it.
            self._end = end_at(client_of(pieces[0].spec), channel.socket.getsockname()[0])
            arrays = self._end.pull(ticket, self._key, [piece.spec for piece in pieces])
        for piece, array in zip(pieces, arrays, strict=True):
            piece.data = array

    def wait(self, pieces: list[Piece], entry: history.Transfer) -> None:
        with self.talking() as channel:
            for piece in pieces:
                while not piece.data.is_ready():
                    channel.pause(min(_POLL_SECONDS, self._deadline.left()))
                piece.data.block_until_ready()
                entry.arrived(piece.data.nbytes)

    def finish(self, error: BaseException | None) -> None:
        if error is not None and self._end is not None:
            self._end.retire()
        if self._channel is not None:
            last = {"done": True} if error is None else {"error": history.describe(error)}
            with contextlib.suppress(OSError):
                self._channel.send(last, Deadline(1))
            self._channel.socket.close()


def _expected(like: Any, paths: list[str]) -> list[Any]:
    if like is None or isinstance(like, Sharding):
        return [like] * len(paths)
    asked = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(like)}
    if extra := sorted(asked.keys() - set(paths)):
        served = ", ".join(f"tree{path}" for path in paths[:8]) + (", ..." * (len(paths) > 8))
        raise TransferError(f"like= has tree{extra[0]}, but what is served has {served or 'none'}.")
    if missing := [path for path in paths if path not in asked]:
        raise TransferError(f"What is served has tree{missing[0]}, but like= does not.")
    return [asked[path] for path in paths]


def _pull(senders: list[_Sender], name: str, like: Any, entry: history.Transfer) -> Any:
    offers = [sender.offer(name) for sender in senders]
    if any(offer["types"] != offers[0]["types"] for offer in offers):
        raise TransferError(f"The senders serve different trees, shapes or dtypes as {name!r}.")
    paths = [path for path, *_ in offers[0]["types"]]
    arrays = [
        Incoming(n, [offer["leaves"][n] for offer in offers], one)
        for n, one in enumerate(_expected(like, paths))
    ]
    pieces = [piece for array in arrays for piece in array.pieces]
    if len({client_of(piece.spec) for piece in pieces}) > 1:
        raise TransferError("like= has arrays on both the CPU and the TPU. Pull them apart.")
    shares = {sender: [p for p in pieces if p.sender == n] for n, sender in enumerate(senders)}
    for sender, share in shares.items():
        sender.agree(share)
    entry.arrays = len(arrays)
    entry.size_bytes = sum(piece.spec.size * piece.spec.dtype.itemsize for piece in pieces)
    entry.begin()
    for sender, share in shares.items():
        sender.start(share)
    for sender, share in shares.items():
        sender.wait(share, entry)
    leaves = jax.block_until_ready([array.assembled() for array in arrays])
    if like is None or isinstance(like, Sharding):
        return trees.rebuild(offers[0]["outline"], iter(leaves))
    by_path = dict(zip(paths, leaves, strict=True))
    return jax.tree.map_with_path(lambda path, _: by_path[jax.tree_util.keystr(path)], like)


def pull(
    address: str | Sequence[str], name: str | int, like: Any = None, *, timeout_seconds: float = 60
) -> Any:
    """Fetches the tree that is served as `name`, and returns once all of it is here.

    Args:
      address: The sender's `server.address`. For arrays that span hosts, that of each host.
      name: As given to `serve`.
      like: A matching tree of arrays or `jax.ShapeDtypeStruct`s, whose shapes and dtypes are
        checked and whose shardings are used; or of shardings; or one sharding for every array.
        By default every array goes whole to the default device.
      timeout_seconds: For the whole transfer.

    Raises:
      TransferError: The name is unknown, the tree is not as expected, or a sender is dead or late.
    """
    name, deadline = checked_name(name), Deadline(timeout_seconds)
    addresses = list(address) if isinstance(address, list | tuple) and address else [address]
    senders = [_Sender(one, deadline) for one in addresses]
    failure = None
    try:
        peers = ", ".join(sender.name for sender in senders)
        with history.recording("pull", name, peers) as entry, no_mesh(), jax.core.eval_context():
            return _pull(senders, name, like, entry)
    except BaseException as error:
        failure = error
        raise
    finally:
        for sender in senders:
            sender.finish(failure)
