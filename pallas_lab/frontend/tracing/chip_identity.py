"""What the author's code is told when it asks which device it runs on.

Kernel libraries choose block sizes by `device_kind`, and their tests skip unless the platform is
`tpu`. They get the simulated chip's answers. JAX, which has to compile for the CPU, and Pallas Lab
itself get the true ones, so each answer depends on who asks.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import xla_bridge
from jax._src.pallas.mosaic import tpu_info

from pallas_lab.frontend.tracing.sources import is_authors
from pallas_lab.topology import Topology

_JAX_TEST_HELPERS = os.path.join(os.path.dirname(jax.__file__), "_src", "test_util.py")
_MISSING = object()
_lock = threading.Lock()
_topologies: list[Topology] = []
_undo: list[tuple[Any, str, Any]] = []


def _pretended() -> Topology | None:
    """The slice to describe to the caller of the function that calls this."""
    file = sys._getframe(2).f_code.co_filename
    told = is_authors(file) or file == _JAX_TEST_HELPERS
    return next(reversed(_topologies), None) if told else None


def _attribute(owner: type, name: str, answer: Callable[[Topology, Any], Any]) -> property:
    true = vars(owner).get(name)

    def get(instance: Any) -> Any:
        if topology := _pretended():
            return answer(topology, instance)
        if true is None:
            raise AttributeError(name)  # A real chip's attribute then comes from `__getattr__`.
        return true.__get__(instance, owner)

    return property(get)


def _of_stand_in(name: str) -> Callable[[Topology, Any], Any]:
    def answer(topology: Topology, device: Any) -> Any:
        if device.platform == "tpu":
            raise AttributeError(name)
        return getattr(topology.devices[device.id % len(topology.devices)], name)

    return answer


def _taking_tpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Where there is no TPU, `jax.devices("tpu")` and its like give the CPU's answer."""

    @functools.wraps(function)
    def ask(*args: Any, **options: Any) -> Any:
        if _pretended() and xla_bridge.default_backend() != "tpu":
            args = tuple("cpu" if arg == "tpu" else arg for arg in args)
            options = {key: "cpu" if arg == "tpu" else arg for key, arg in options.items()}
        return function(*args, **options)

    return ask


def _default_backend() -> str:
    return "tpu" if _pretended() else xla_bridge.default_backend()


@functools.cache
def _replacements() -> list[tuple[Any, str, Any]]:
    device, client = jax.Device, xla_bridge.xla_client.Client
    answers: list[tuple[type, str, Callable[[Topology, Any], Any]]] = [
        (client, "platform", lambda *_: "tpu"),
        (device, "platform", lambda *_: "tpu"),
        (device, "device_kind", lambda topology, _: topology.generation.device_kind),
        (device, "num_cores", lambda topology, _: topology.generation.cores_per_device),
        *((device, name, _of_stand_in(name)) for name in ("coords", "core_on_chip")),
    ]
    pallas = sys.modules[tpu_info.TpuInfo.__module__]  # JAX 0.12 moved it.
    counts = "devices", "local_devices", "device_count", "local_device_count"
    return [
        *((owner, name, _attribute(owner, name, answer)) for owner, name, answer in answers),
        *((jax, name, _taking_tpu(getattr(jax, name))) for name in counts),
        (jax, "default_backend", _default_backend),
        (pallas, "get_device_kind", lambda: _topologies[-1].generation.device_kind),
        (pallas, "get_num_device_cores", lambda: _topologies[-1].generation.cores_per_device),
    ]


@contextlib.contextmanager
def as_chip(topology: Topology) -> Iterator[None]:
    """Inside, `pltpu.get_tpu_info()` and JAX's devices describe the topology's chip."""
    with _lock:
        _topologies.append(topology)
        if len(_topologies) == 1:
            for owner, name, replacement in _replacements():
                _undo.append((owner, name, vars(owner).get(name, _MISSING)))
                setattr(owner, name, replacement)
    try:
        yield
    finally:
        with _lock:
            while len(_topologies) == 1 and _undo:
                owner, name, before = _undo.pop()
                if before is _MISSING:
                    delattr(owner, name)
                else:
                    setattr(owner, name, before)
            # Blocks in different threads may end in any order.
            del _topologies[max(n for n, each in enumerate(_topologies) if each is topology)]
