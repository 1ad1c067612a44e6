"""Lowers on a TPU VM without taking its chips."""

import contextlib
import threading
from collections.abc import Iterator

import jax
from jax.extend.backend import clear_backends

from pallas_lab.frontend.private_jax import xla_bridge
from pallas_lab.tpu_presence import has_tpu

_starting = threading.RLock()


@contextlib.contextmanager
def chips_left_alone() -> Iterator[None]:
    """If JAX has started no backend, it starts only the CPU's inside, and forgets it afterwards.

    Lowering asks for the default backend, and JAX then starts them all. libtpu would hold every
    chip until the process ends, or fail because another process holds one.
    """
    with _starting:
        platforms = jax.config.jax_platforms
        would_take_chips = "tpu" in platforms if platforms else has_tpu()
        if would_take_chips and not xla_bridge.backends_are_initialized():
            jax.config.update("jax_platforms", "cpu")
            try:
                yield
            finally:
                jax.config.update("jax_platforms", platforms)
                if xla_bridge.backends_are_initialized():
                    clear_backends()
            return
    yield
