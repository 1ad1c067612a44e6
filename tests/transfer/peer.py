"""The other process. With no argument it serves, and prints its address."""

import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np

import pallas_lab as lab
from pallas_lab.transfer import pulling

WEIGHTS = np.arange(64 * 32, dtype=np.float32).reshape(64, 32)
DTYPES = ("bool", "int4", "int8", "float8_e4m3fn", "bfloat16", "complex64")


def assorted():
    numbers = {dtype: np.arange(-3, 4).astype(jnp.dtype(dtype)) for dtype in DTYPES}
    return {"numbers": numbers, "odd": [1.5, (np.zeros((0, 3), np.float32), None)]}


def serve():
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(4, 2), ("x", "y"))
    rows = jax.NamedSharding(mesh, jax.P("x"))
    tree = {"w": jax.device_put(WEIGHTS, rows), "step": jnp.int32(7)}
    with lab.transfer.serve("model", tree) as server:
        server.serve("assorted", assorted()).serve(12, jax.random.split(jax.random.key(3)))
        print(server.address, flush=True)
        sys.stdin.read()


def die(*_):
    os._exit(3)


def stall(sender, pieces, _):
    """Once bytes flow, hangs up and stops, with JAX's own connections still open."""
    pieces[0].data.block_until_ready()
    sender._channel.socket.close()
    os.kill(os.getpid(), signal.SIGSTOP)


def break_off(how, address, name):
    pulling._Sender.wait = {"die": die, "stall": stall}[how]
    lab.transfer.pull(address, name)


if __name__ == "__main__":
    break_off(*sys.argv[1:]) if sys.argv[1:] else serve()
