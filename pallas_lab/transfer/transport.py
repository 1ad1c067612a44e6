"""This process's ends of `jax.experimental.transfer`."""

import threading
from typing import Any

from jax.experimental import transfer
from jax.experimental.layout import Layout

from pallas_lab.transfer.wire import endpoint

# Measured to be faster on CPUs than JAX's 256 MiB. A TPU keeps JAX's size, for want of figures.
_CPU_CHUNK_BYTES = 1 << 20
_lock = threading.Lock()
_servers: dict[tuple[Any, str], Any] = {}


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


def raw_server(client: Any, host: str) -> Any:
    """One for each backend and local address. JAX cannot close one, so it is kept for reuse."""
    with _lock:
        if (client, host) not in _servers:
            # JAX 0.10 to 0.12 abort the sender at the first pull if the list is left out.
            address = endpoint(host, 0)
            options = {"transfer_size": _CPU_CHUNK_BYTES} if client.platform == "cpu" else {}
            start: Any = transfer.start_transfer_server
            _servers[client, host] = start(client, address, [address], **options)
        return _servers[client, host]
