"""What the author's code is told when it asks which device it runs on.

Kernel libraries choose block sizes by `device_kind`, and their tests skip unless the platform is
`tpu`. They get the simulated chip's answers. JAX, which has to compile for the CPU, and Pallas Lab
itself get the true ones, so each answer depends on who asks.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax

from pallas_lab.frontend.patches import Patches
from pallas_lab.frontend.private_jax import Point, xla_bridge
from pallas_lab.frontend.tracing.sources import is_authors
from pallas_lab.topology import Topology

_PRIVATE = os.path.join(os.path.dirname(jax.__file__), "_src")
# Parts of JAX that ask for the author: its test helpers, and a TensorCoreMesh with no core count.
_CORE_MESHES = os.path.join(_PRIVATE, "pallas", "mosaic", "core.py")
_ASK_FOR_THE_AUTHOR = os.path.join(_PRIVATE, "test_util.py"), _CORE_MESHES
_patches = Patches[Topology]()
# JAX caches `get_tpu_info()`, so the chip must be part of its keys.
_chip_in_keys = jax.make_user_context(default_value=None)


def _pretended() -> Topology | None:
    """The slice to describe to the caller of the function that calls this."""
    if (topology := _patches.state) is None:
        return None
    file = sys._getframe(2).f_code.co_filename
    return topology if is_authors(file) or file in _ASK_FOR_THE_AUTHOR else None


@_patches.replaces("platform")
@_patches.replaces("device")
def _attribute(point: Point, true: Any) -> property:
    def get(instance: Any) -> Any:
        if topology := _pretended():
            return _answer(topology, instance, point.key)
        if true is None:
            raise AttributeError(point.key)  # A real chip's then comes from `__getattr__`.
        return true.__get__(instance, point.owner)

    return property(get)


def _answer(topology: Topology, device: Any, name: str) -> Any:
    if name == "platform":
        return "tpu"
    if name in ("coords", "core_on_chip") and device.platform == "tpu":
        raise AttributeError(name)
    return getattr(topology.devices[device.id % len(topology.devices)], name)


@_patches.replaces("device lists")
def _taking_tpu(_: Point, function: Callable[..., Any]) -> Callable[..., Any]:
    """Where there is no TPU, `jax.devices("tpu")` and its like give the CPU's answer."""

    @functools.wraps(function)
    def ask(*args: Any, **options: Any) -> Any:
        if _pretended() and xla_bridge.default_backend() != "tpu":
            args = tuple("cpu" if arg == "tpu" else arg for arg in args)
            options = {key: "cpu" if arg == "tpu" else arg for key, arg in options.items()}
        return function(*args, **options)

    return ask


@_patches.replaces("default backend")
def _default_backend(_: Point, true: Callable[[], str]) -> Callable[[], str]:
    return lambda: "tpu" if _pretended() else true()


@_patches.replaces("current mesh")
def _current_mesh(_: Point, true: Callable[[], Any]) -> Callable[[], Any]:
    """A TensorCoreMesh counts the cores of the current mesh's device, and a CPU has none."""

    def get_abstract_mesh() -> Any:
        if _patches.state and sys._getframe(1).f_code.co_filename == _CORE_MESHES:
            return jax.sharding.AbstractMesh((), ())
        return true()

    return get_abstract_mesh


@_patches.wraps("chip kind")
def _chip_kind(topology: Topology, _: object) -> str:
    return topology.generation.device_kind


@_patches.wraps("chip cores")
def _chip_cores(topology: Topology, _: object) -> int:
    return topology.generation.cores_per_device


@contextlib.contextmanager
def as_chip(topology: Topology) -> Iterator[None]:
    """Inside, `pltpu.get_tpu_info()` and JAX's devices describe the topology's chip."""
    with _patches.applied(topology), _chip_in_keys(topology.generation.name):
        yield
