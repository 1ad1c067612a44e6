"""Chips, and the objects that stand in for their JAX devices."""

import dataclasses
import sys
from typing import Any

import jax

from pallas_lab.errors import PallasLabError


@dataclasses.dataclass(frozen=True)
class Chip:
    """One chip.

    Attributes:
      index: Its position in `Topology.chips`.
      coords: `(x, y, z)` within its slice.
      slice_index: Which slice it is in.
      host: Which host it is on, counted across slices.
    """

    index: int
    coords: tuple[int, int, int]
    slice_index: int
    host: int


def number_of(device: Any) -> Any:
    """A CPU device's position in `jax.devices("cpu")`: each process's ids start 2048 further on."""
    if getattr(device, "platform", None) == "cpu" and device.process_index:
        return jax.devices("cpu").index(device)
    return getattr(device, "id", device)


_CANNOT_RUN = (
    "This mesh holds stand-ins for TPU devices, so JAX cannot run on it. Pass the function to "
    "lab.simulate, lab.compile or lab.run, or on a TPU build the mesh with "
    "Topology.attached().mesh(...)."
)


class _StandInClient:
    """The CPU client, except for what JAX asks of a client only when it is about to compile."""

    def __hash__(self) -> int:
        # JAX 0.12.2 fails on the devices before it asks anything, but looks in its cache first.
        if sys._getframe(1).f_code.co_name == "from_hlo":
            raise PallasLabError(_CANNOT_RUN)
        return id(self)

    def __getattr__(self, name: str) -> Any:
        if name in ("platform_version", "compile", "compile_and_load"):
            raise PallasLabError(_CANNOT_RUN)
        return getattr(jax.devices("cpu")[0].client, name)


class _Memory(str):
    """JAX 0.10 to 0.12 compare the memories of a foreign device, not their kinds, with a kind."""

    @property
    def kind(self) -> str | None:
        return str(self) or None


_CLIENT = _StandInClient()
_MEMORIES = tuple(map(_Memory, ("device", "pinned_host", "unpinned_host")))


@dataclasses.dataclass(frozen=True, repr=False)
class StandInDevice:
    """A TPU device that is not there. JAX traces and exports with it, but cannot run on it.

    Attributes:
      topology: The `Topology` that it belongs to.
      id: Its position in `topology.devices`.
      chip: The position of its chip in `topology.chips`.
    """

    topology: Any
    id: int
    chip: int = dataclasses.field(compare=False)
    coords: tuple[int, int, int] = dataclasses.field(compare=False)
    core_on_chip: int = dataclasses.field(compare=False)
    slice_index: int = dataclasses.field(compare=False)
    process_index: int = dataclasses.field(compare=False)

    platform = "tpu"

    @property
    def device_kind(self) -> str:
        return self.topology.generation.device_kind

    @property
    def num_cores(self) -> int:
        return self.topology.generation.cores_per_device

    @property
    def client(self) -> Any:
        return _CLIENT

    def addressable_memories(self) -> tuple[_Memory, ...]:
        return _MEMORIES

    def default_memory(self) -> _Memory:
        """One with no kind, so that a sharding names a memory only if its author did."""
        return _Memory()

    def __repr__(self) -> str:
        return f"StandInDevice({self.topology.name}, id={self.id}, coords={self.coords})"
