"""This process's ends of `jax.experimental.transfer`."""

import collections
import datetime
import secrets
import threading
from typing import Any

from jax.experimental import transfer
from jax.experimental.layout import Layout

from pallas_lab.transfer.wire import endpoint

# Measured to be faster on CPUs than JAX's 256 MiB. A TPU keeps JAX's size, for want of figures.
_CPU_CHUNK_BYTES = 1 << 20
_KEPT_CONNECTIONS = 256
_lock = threading.Lock()
_ends: dict[tuple[Any, str], "End"] = {}


def client_of(array: Any) -> Any:
    """The backend of an array or a sharded `ShapeDtypeStruct`."""
    return next(iter(array.sharding.device_set)).client


def default_layout(array: Any) -> Any:
    """How the bytes of such an array lie on its one device, unless a layout is asked for."""
    (device,) = array.sharding.device_set
    return device.client.get_default_layout(array.dtype, array.shape, device)


def layout_text(array: Any) -> str:
    """Equal to `str(default_layout(array))` only if that is how the array's bytes lie."""
    default, actual = default_layout(array), array.format.layout
    return str(default if Layout.from_pjrt_layout(default) == actual else actual)


class End:
    """One of JAX's transfer servers, with its connections. It closes when nothing refers to it."""

    def __init__(self, client: Any, host: str) -> None:
        address = endpoint(host, 0)
        options = {"transfer_size": _CPU_CHUNK_BYTES} if client.platform == "cpu" else {}
        start: Any = transfer.start_transfer_server
        # JAX 0.10 to 0.12 abort the sender at the first pull if the list is left out.
        self._server = start(client, address, [address], **options)
        self._place = client, host
        self._name = secrets.token_hex(8)  # Tells it from an earlier end that had its port.
        self._connections: collections.OrderedDict[tuple[Any, ...], Any] = collections.OrderedDict()

    def offer(self, arrays: list[Any], seconds: float) -> dict[str, Any]:
        """The ticket with which another end can pull `arrays`, once."""
        number = secrets.randbits(63)
        expiry = datetime.datetime.now() + datetime.timedelta(seconds=seconds)
        self._server.await_pull(number, arrays, timeout=expiry)
        return {"address": self._server.address(), "end": self._name, "id": number}

    def pull(self, ticket: dict[str, Any], key: str, specs: list[Any]) -> list[Any]:
        """Arrays that become ready as their bytes arrive. `key` is that of the ticket's server."""
        link = ticket["address"], ticket.get("end"), key
        with _lock:
            if link not in self._connections:
                self._connections[link] = self._server.connect(ticket["address"])
                if len(self._connections) > _KEPT_CONNECTIONS:
                    self._connections.popitem(last=False)
            connection = self._connections[link]
        return list(connection.pull(ticket["id"], specs))

    def retire(self) -> None:
        """Leaves later transfers to a new end, after one that broke off.

        An end has eight staging buffers and one thread each way. A peer that dies or stalls can
        keep them all for good, and JAX has no way to take them back.
        """
        with _lock:
            if _ends.get(self._place) is self:
                del _ends[self._place]


def end_at(client: Any, host: str) -> End:
    """One for each backend and local address, since each sets its staging buffers aside."""
    with _lock:
        if (client, host) not in _ends:
            _ends[client, host] = End(client, host)
        return _ends[client, host]
