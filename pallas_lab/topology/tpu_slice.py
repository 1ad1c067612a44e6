"""`Topology`: one or more slices of TPU chips."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from pallas_lab import tpu_presence
from pallas_lab.errors import PallasLabError
from pallas_lab.text import plural
from pallas_lab.topology import meshes, names
from pallas_lab.topology.devices import Chip, StandInDevice, number_of
from pallas_lab.topology.generations import Generation, generation_of_kind
from pallas_lab.tpu_presence import has_tpu

MAX_CHIPS = 65_536


class Topology:
    """A slice of TPU chips, or several joined by the data-centre network.

    Args:
      name: A generation and shape (`"v5e:2x4"`, `"v5p:2x2x1"`) or a Cloud name (`"v5litepod-8"`).
      slices: How many such slices.

    Attributes:
      name: The name in the form `v5e:2x4`.
      generation: The kind of chip.
      shape: Chips along each axis of one slice.
      wraparound: Whether each axis is a ring.
    """

    def __init__(self, name: str, *, slices: int = 1) -> None:
        self._lay_out(*names.parse(name), slices)

    def _lay_out(self, generation: Generation, shape: tuple[int, ...], slices: int) -> None:
        self.generation, self.shape = generation, shape
        tpu_presence.note_generation(generation.name)
        most = MAX_CHIPS // math.prod(self.shape)
        if isinstance(slices, bool) or not isinstance(slices, int) or not 1 <= slices <= most:
            raise PallasLabError(f"slices must be a whole number from 1 to {most}, not {slices!r}.")
        self.name = f"{self.generation.name}:{names.shape_text(self.shape)}"
        self.slices = slices
        self.wraparound = self.generation.wraparound(self.shape)
        self._real_devices: tuple[Any, ...] = ()
        self._only_runs = False
        self._routes: dict[tuple[int, int], tuple[int, ...]] = {}

    @classmethod
    def attached(cls) -> "Topology":
        """The TPU that this process runs on. Its meshes hold real devices."""
        instead = "Name one to simulate instead, as in Topology('v5e:2x2')."
        if not _may_have_tpu():
            raise PallasLabError(f"No TPU is attached to this machine. {instead}")
        try:
            devices = [device for device in jax.devices() if device.platform == "tpu"]
        except RuntimeError as error:
            raise PallasLabError(f"JAX could not open this machine's TPU: {error}") from error
        if not devices:
            raise PallasLabError(
                "This machine has a TPU, but JAX is not using it: check JAX_PLATFORMS, that libtpu "
                f"is installed, and that no other process holds the chips. {instead}"
            )
        return cls.of_devices(devices)

    @classmethod
    def of_devices(cls, devices: Sequence[Any]) -> "Topology":
        """The attached topology that consists of exactly these TPU devices."""
        generation = generation_of_kind(devices[0].device_kind) or _unmodelled(devices)
        extent = np.ptp([device.coords for device in devices], axis=0) + 1
        shape = tuple(map(int, extent))[: generation.dimensions]
        topology = cls.__new__(cls)
        topology._lay_out(generation, shape, len({_slice_of(device) for device in devices}))
        if len(devices) != len(topology.devices):
            raise PallasLabError(
                f"JAX sees {plural(len(devices), 'device')}, but {topology.name} has "
                f"{len(topology.devices)}. Only whole slices in their default mode are modelled."
            )
        topology._real_devices = tuple(
            sorted(devices, key=lambda d: (_slice_of(d), *d.coords[::-1], d.core_on_chip))
        )
        return topology

    @classmethod
    def smallest(cls, device_count: int) -> "Topology":
        """The smallest v5e slice with at least this many devices."""
        for shape in names.FLAT_SHAPES:
            if math.prod(shape) >= device_count:
                return cls(f"v5e:{names.shape_text(shape)}")
        raise PallasLabError(
            f"No v5e slice has {device_count:,} devices. Name a topology, such as 'v5p:8x8x8'."
        )

    def check_modelled(self) -> None:
        """Raises if anything but running is asked of a chip that we do not model."""
        if not (self.generation.is_modelled or self._only_runs):
            raise PallasLabError(
                f"Pallas Lab does not model the {self.generation.device_kind}. lab.run runs "
                "there, unchecked. To simulate, name another chip, as in Topology('v5e:2x2')."
            )

    @property
    def is_attached(self) -> bool:
        return bool(self._real_devices)

    @property
    def bounds(self) -> tuple[int, int, int]:
        """`shape`, always with three axes."""
        x, y, z = (*self.shape, 1)[:3]
        return x, y, z

    @property
    def host_bounds(self) -> tuple[int, int, int]:
        """The box of chips on one host."""
        x, y, z = self.bounds
        return (x, y, 1) if x * y * z <= self.generation.chips_per_host else (2, 2, 1)

    @functools.cached_property
    def chips(self) -> tuple[Chip, ...]:
        """Slice by slice, with x changing fastest."""
        (nx, ny, nz), (hx, hy, _) = self.bounds, self.host_bounds
        return tuple(
            Chip(n, (x, y, z), s, ((s * nz + z) * (ny // hy) + y // hy) * (nx // hx) + x // hx)
            for n, (s, z, y, x) in enumerate(np.ndindex(self.slices, nz, ny, nx))
        )

    @functools.cached_property
    def devices(self) -> tuple[StandInDevice, ...]:
        """Stand-ins in the order of libtpu's device ids, on an attached topology too."""
        places = itertools.product(self.chips, range(self.generation.devices_per_chip))
        return tuple(
            StandInDevice(self, n, chip.index, chip.coords, core, chip.slice_index, chip.host)
            for n, (chip, core) in enumerate(places)
        )

    @functools.cached_property
    def links(self) -> tuple[tuple[int, int], ...]:
        """Each direction of each ICI link, as indices into `chips`."""
        return tuple(
            (chip.index, self._step(chip.index, axis, direction))
            for chip in self.chips
            for axis, size in enumerate(self.shape)
            for direction in (1, -1)
            if self.wraparound[axis] or 0 <= chip.coords[axis] + direction < size
        )

    @functools.cached_property
    def _link_index(self) -> dict[tuple[int, int], int]:
        return {link: n for n, link in enumerate(self.links)}

    def _step(self, chip: int, axis: int, direction: int) -> int:
        at = self.chips[chip].coords[axis]
        return chip + ((at + direction) % self.shape[axis] - at) * math.prod(self.shape[:axis])

    def route(self, chip_a: int, chip_b: int) -> tuple[int, ...]:
        """Indices into `links` from one chip to another: along x, then y, then z.

        A ring is taken the shorter way round, and upwards if both ways are equal.
        """
        if (known := self._routes.get((chip_a, chip_b))) is not None:
            return known
        if not (0 <= chip_a < len(self.chips) and 0 <= chip_b < len(self.chips)):
            raise PallasLabError(
                f"{self.name} has chips 0 to {len(self.chips) - 1}, not {chip_a} and {chip_b}."
            )
        start, end = self.chips[chip_a], self.chips[chip_b]
        if start.slice_index != end.slice_index:
            raise PallasLabError(
                f"Chips {chip_a} and {chip_b} are in different slices, which no ICI link joins."
            )
        at, hops = chip_a, []
        for axis, size in enumerate(self.shape):
            distance = end.coords[axis] - start.coords[axis]
            if self.wraparound[axis]:
                distance = size // 2 - (size // 2 - distance) % size
            for _ in range(abs(distance)):
                previous, at = at, self._step(at, axis, 1 if distance > 0 else -1)
                hops.append(self._link_index[previous, at])
        self._routes[chip_a, chip_b] = route = tuple(hops)
        return route

    def mesh(
        self,
        shape: Mapping[str, int],
        *,
        devices: Sequence[Any] | None = None,
        axis_types: AxisType | Sequence[AxisType] = AxisType.Auto,
        contiguous_submeshes: bool = False,
    ) -> Mesh:
        """A mesh for `jax.shard_map`, laid on the chips as `jax.make_mesh` lays it.

        Args:
          shape: The size of each named axis. A mesh smaller than the slice takes the first
            devices, host by host. One that is larger takes whole slices.
          devices: Devices of this topology, or their ids, to use in exactly this order.
          axis_types: One `jax.sharding.AxisType` for all axes, or one for each.
          contiguous_submeshes: Keep each host's devices together in the mesh.
        """
        sizes = meshes.axis_sizes(shape)
        kinds = meshes.axis_kinds(axis_types, len(sizes))
        count, per_slice = math.prod(sizes), len(self.devices) // self.slices
        self.check_fits(count)
        pool = self._real_devices or self.devices
        if devices is not None:
            chosen = self.positions(list(np.asarray(devices, dtype=object).flat))
            if len(chosen) != count or len(set(chosen)) != count:
                raise PallasLabError(
                    f"The mesh {dict(shape)} needs {count} different devices, "
                    f"but devices= lists {len(chosen)}, of which {len(set(chosen))} differ."
                )
            array = np.array([pool[n] for n in chosen], dtype=object).reshape(sizes)
            return Mesh(array, tuple(shape), axis_types=kinds)
        by_host = [pool[d.id] for d in sorted(self.devices, key=lambda d: d.process_index)]
        if count <= per_slice:
            array = meshes.arrange(sizes, by_host[:count], contiguous_submeshes)
        elif count % per_slice:
            raise PallasLabError(
                f"A mesh over several slices takes whole slices of {plural(per_slice, 'device')}, "
                f"and {dict(shape)} has {count}."
            )
        else:
            slices = [by_host[n : n + per_slice] for n in range(0, count, per_slice)]
            array = meshes.arrange_slices(sizes, slices, contiguous_submeshes)
        return Mesh(array, tuple(shape), axis_types=kinds)

    def check_fits(self, device_count: int) -> None:
        """Raises unless the topology has this many devices."""
        if device_count > len(self.devices):
            raise PallasLabError(
                f"The mesh needs {plural(device_count, 'device')}, but {self!r} has "
                f"{len(self.devices)}. Use a smaller mesh or a larger topology."
            )

    def positions(self, devices: Sequence[Any]) -> list[int]:
        """Where each device is in `self.devices`.

        Stand-ins must be this topology's, real TPU devices go by their coordinates, and CPU
        devices by their position in `jax.devices("cpu")`.
        """
        self.check_fits(len(devices))
        return [self._position(device) for device in devices]

    def _position(self, device: Any) -> int:
        if isinstance(device, StandInDevice):
            if (device.topology.name, device.topology.slices) != (self.name, self.slices):
                raise PallasLabError(
                    f"The mesh was made for {device.topology!r}, not {self!r}. Build it with this "
                    "topology's mesh(), or leave topology= out."
                )
            return device.id
        if getattr(device, "platform", None) == "tpu":
            if device in self._real_devices:
                return self._real_devices.index(device)
            position = self._by_place.get(
                (_slice_of(device), tuple(device.coords), device.core_on_chip), -1
            )
        else:
            position = number_of(device)
        if not isinstance(position, int | np.integer) or not 0 <= position < len(self.devices):
            raise PallasLabError(
                f"{self!r} has no place for device {device!r}: "
                f"its devices are 0 to {len(self.devices) - 1}."
            )
        return int(position)

    @functools.cached_property
    def _by_place(self) -> dict[tuple[int, tuple[int, ...], int], int]:
        return {(d.slice_index, d.coords, d.core_on_chip): d.id for d in self.devices}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Topology) and (self.name, self.slices, self.is_attached) == (
            other.name,
            other.slices,
            other.is_attached,
        )

    def __hash__(self) -> int:
        return hash((self.name, self.slices))

    def __reduce__(self) -> tuple[Any, ...]:
        # Real devices belong to one process, so a copy is of the description alone.
        return functools.partial(Topology, slices=self.slices), (self.name,)

    def __repr__(self) -> str:
        slices = f", slices={self.slices}" if self.slices > 1 else ""
        text = f"Topology({self.name!r}{slices})"
        return f"<attached {text}>" if self.is_attached else text


def _may_have_tpu() -> bool:
    # Pathways reaches its chips through a proxy, so they are on no bus of this machine.
    return has_tpu() or "proxy" in (jax.config.jax_platforms or "")


def topology_to_run_on(*, required: bool) -> Topology | None:
    """The attached TPU, modelled or not. None if JAX is using none, and none is `required`."""
    if not required and not (_may_have_tpu() and jax.devices()[0].platform == "tpu"):
        return None
    topology = Topology.attached()
    topology._only_runs = True
    return topology


def _unmodelled(devices: Sequence[Any]) -> Generation:
    """As much of a generation as its devices tell, which is enough to lay a mesh on them."""
    first = devices[0]
    per_chip = 1 + max(device.core_on_chip for device in devices)
    on_host = sum(device.process_index == first.process_index for device in devices)
    return Generation(
        name=first.device_kind.removeprefix("TPU ").replace(" ", "").lower(),
        device_kind=first.device_kind,
        cores_per_chip=first.num_cores * per_chip,
        devices_per_chip=per_chip,
        chips_per_host=on_host // per_chip,
        dimensions=3,
        max_chips=len(devices) // per_chip,
        is_modelled=False,
    )


def _slice_of(device: Any) -> int:
    return getattr(device, "slice_index", 0)
