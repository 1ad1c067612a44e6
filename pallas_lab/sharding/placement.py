"""`Placement`: the tiles of one array, and the devices that hold them."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import PartitionSpec

from pallas_lab.errors import PallasLabError
from pallas_lab.results.display import Viewed
from pallas_lab.sharding.assignment import Assignment, from_spec
from pallas_lab.sharding.layouts import MemoryLayout, bits_of, layout_of, shape_text
from pallas_lab.text import plural, size_text, slice_text, table_text
from pallas_lab.topology import Topology

_TILES_PRINTED = 16
_DEVICES_PRINTED = 8


def index_text(index: Sequence[slice], shape: Sequence[int]) -> str:
    return slice_text([end for part in index for end in (part.start, part.stop)], shape) or "[...]"


def topology_text(topology: Topology) -> str:
    return topology.name if topology.slices == 1 else f"{topology.slices} slices of {topology.name}"


@dataclasses.dataclass(frozen=True, repr=False)
class Placement(Viewed):
    """At the end of a cell it displays as the tiles beside the chips.

    Attributes:
      memory_kind: `device`, `pinned_host` or `unpinned_host`.
      device_ids: Positions in `topology.devices`, in the order of the mesh.
      asked_layout: The JAX `Layout` that was given, if any.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    topology: Topology
    device_ids: tuple[int, ...]
    assignment: Assignment
    memory_kind: str = "device"
    asked_layout: Any = None

    @property
    def grid(self) -> tuple[int, ...]:
        """How many tiles each dimension is cut into."""
        return self.assignment.grid

    @functools.cached_property
    def shard_shape(self) -> tuple[int, ...]:
        return tuple(-(-size // cuts) for size, cuts in zip(self.shape, self.grid, strict=True))

    @functools.cached_property
    def layout(self) -> MemoryLayout:
        return layout_of(self.shard_shape, self.dtype, self.asked_layout)

    @property
    def size_bytes(self) -> int:
        """Of one copy of the whole array, without padding."""
        return self.bytes_in(self.shape)

    @property
    def bytes_per_device(self) -> int:
        """With the padding of the TPU's memory tiles."""
        return self.layout.size_bytes(self.shard_shape)

    @property
    def xla_shape(self) -> str:
        """Of one device's part, with its layout."""
        return shape_text(self.dtype, self.shard_shape) + str(self.layout)

    @property
    def hlo_sharding(self) -> str:
        return self.assignment.hlo

    @functools.cached_property
    def holders(self) -> tuple[tuple[int, ...], ...]:
        """For each tile in row-major order, the devices that hold it."""
        found: list[list[int]] = [[] for _ in range(math.prod(self.grid))]
        for device, tile in zip(self.device_ids, self.assignment.tiles, strict=True):
            if tile >= 0:
                found[tile].append(device)
        return tuple(map(tuple, found))

    @property
    def replicas(self) -> int:
        """How many devices hold each tile."""
        return len(self.holders[0])

    @property
    def indices(self) -> dict[int, tuple[slice, ...]]:
        """For each device's id, the part of the array that it holds."""
        return {d: self.index(tile) for tile, ids in enumerate(self.holders) for d in ids}

    def index(self, tile: int) -> tuple[slice, ...]:
        position = np.unravel_index(tile, self.grid) if self.grid else ()
        return tuple(
            slice(min(int(n) * step, size), min((int(n) + 1) * step, size))
            for n, step, size in zip(position, self.shard_shape, self.shape, strict=True)
        )

    def bytes_in(self, shape: Sequence[int]) -> int:
        return -(-math.prod(shape) * bits_of(self.dtype) // 8)

    def with_spec(self, spec: PartitionSpec) -> "Placement":
        """The same array on the same mesh, cut another way."""
        if not self.assignment.axes:
            raise PallasLabError("This placement has no mesh with named axes to take a spec.")
        assignment = from_spec(spec, self.assignment.axes, len(self.shape))
        return dataclasses.replace(self, assignment=assignment).evenly_cut()

    def evenly_cut(self) -> "Placement":
        """Raises where JAX would. The compiler alone may cut unevenly."""
        for axis, (size, cuts) in enumerate(zip(self.shape, self.grid, strict=True)):
            if size % cuts:
                raise PallasLabError(
                    f"{self.assignment} cuts dimension {axis} into {cuts} tiles, but its size, "
                    f"{size}, does not divide by {cuts}."
                )
        return self

    def headline(self) -> str:
        return (
            f"{shape_text(self.dtype, self.shape)} as {self.assignment} "
            f"on {topology_text(self.topology)}"
        )

    def facts(self) -> list[tuple[str, str]]:
        """The labelled lines that every form of the view shows."""
        tiles = f"{len(self.holders):,} of {shape_text(self.dtype, self.shard_shape)}"
        tiles += f", each on {plural(self.replicas, 'device')}"
        if self.assignment.unreduced:
            tiles += f" (partial sums over {', '.join(map(str, self.assignment.unreduced))})"
        size = f"{size_text(self.bytes_per_device)} of {self.memory_kind} memory"
        if padding := self.bytes_per_device - self.bytes_in(self.shard_shape):
            size += f", of which {size_text(padding)} is padding"
        total = size_text(self.bytes_per_device * self.replicas * len(self.holders))
        mesh = ", ".join(f"{name}={count}" for name, count in self.assignment.axes)
        return [
            *([("Mesh", mesh)] if mesh else []),
            ("Tiles", tiles),
            ("Per device", size),
            ("In all", f"{total}, for an array of {size_text(self.size_bytes)}"),
            ("XLA shape", self.xla_shape),
            ("HLO sharding", self.hlo_sharding),
        ]

    def _ipython_display_(self) -> None:
        self._view().display()

    def __repr__(self) -> str:
        rows = [("tile", "devices")]
        for tile, ids in enumerate(self.holders[:_TILES_PRINTED]):
            more = ", ..." if len(ids) > _DEVICES_PRINTED else ""
            listed = ", ".join(map(str, sorted(ids)[:_DEVICES_PRINTED])) + more
            rows.append((index_text(self.index(tile), self.shape), listed))
        rest = len(self.holders) - _TILES_PRINTED
        tiles = table_text(rows) + (f"\nand {rest:,} more" if rest > 0 else "")
        return "\n\n".join([self.headline(), table_text(self.facts()), tiles])
