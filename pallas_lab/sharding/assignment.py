"""Which tile of an array each device holds, whatever notation said so."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.partitioning.jax_shardings import hlo_text, partitions_of
from pallas_lab.text import plural

Axes = tuple[tuple[Any, int], ...]


class SubAxis(NamedTuple):
    """A factor of a mesh axis, which only the compiler uses. `before` is the size outside it."""

    name: str
    before: int
    size: int

    def __repr__(self) -> str:
        return f"{self.name!r}:({self.before}){self.size}"


@dataclasses.dataclass(frozen=True)
class Assignment:
    """Devices are counted in the order of their mesh.

    Attributes:
      grid: How many tiles each dimension is cut into.
      tiles: For each device, the row-major number of its tile, or -1 if it has none.
      hlo: The same as an HLO sharding.
      axes: The mesh's names and sizes, if there is a mesh.
      spec: For each dimension, the mesh axes that cut it, the outermost first.
      unreduced: Mesh axes along which the devices hold partial sums.
    """

    grid: tuple[int, ...]
    tiles: tuple[int, ...]
    hlo: str
    axes: Axes = ()
    spec: tuple[tuple[Any, ...], ...] = ()
    unreduced: tuple[Any, ...] = ()

    def __str__(self) -> str:
        if not self.axes:
            return self.hlo
        parts = [repr(names[0] if len(names) == 1 else names or None) for names in self.spec]
        if self.unreduced:
            parts.append(f"unreduced={{{', '.join(map(repr, self.unreduced))}}}")
        return f"P({', '.join(parts)})"


def from_spec(spec: PartitionSpec, axes: Axes, rank: int) -> Assignment:
    """An unconstrained dimension counts as whole."""
    parts = partitions_of(spec)
    dimensions = [
        tuple(part) if isinstance(part, tuple | list) else (part,)
        for part in (() if p is None or p is PartitionSpec.UNCONSTRAINED else p for p in parts)
    ]
    return from_axes(dimensions, axes, rank, tuple(sorted(spec.unreduced, key=str)))


def from_axes(
    dimensions: Sequence[Sequence[Any]], axes: Axes, rank: int, unreduced: tuple[Any, ...] = ()
) -> Assignment:
    sizes = dict(axes)
    if any(dimensions[rank:]):
        raise PallasLabError(
            f"The sharding has {plural(len(dimensions), 'dimension')}, but the array has {rank}."
        )
    spec = (*map(tuple, dimensions[:rank]), *[()] * (rank - len(dimensions)))
    count = math.prod(sizes.values())
    where = dict(zip(sizes, np.indices(tuple(sizes.values())).reshape(-1, count), strict=True))
    tiles, grid = np.zeros(count, int), [1] * rank
    for dimension, entries in enumerate(spec):
        for entry in entries:
            name = entry.name if isinstance(entry, SubAxis) else entry
            if name not in sizes:
                known = ", ".join(map(repr, sizes))
                raise PallasLabError(f"The mesh has no axis {name!r}. Its axes are {known}.")
            before, size = entry[1:] if isinstance(entry, SubAxis) else (1, sizes[name])
            if not before * size or sizes[name] % (before * size):
                raise PallasLabError(f"{entry!r} is no part of an axis of {sizes[name]}.")
            tiles = tiles * size + where[name] // (sizes[name] // (before * size)) % size
            grid[dimension] *= size
    used = [*(entry for entries in spec for entry in entries), *unreduced]
    if len(set(used)) < len(used) or len(np.unique(tiles)) < math.prod(grid):
        raise PallasLabError("A mesh axis can cut only one dimension, and only once.")
    if any(isinstance(entry, SubAxis) for entry in used):
        hlo = _listed(grid, tiles)
    else:
        kind = AxisType.Explicit if unreduced else AxisType.Auto
        mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes))
        named = NamedSharding(mesh, PartitionSpec(*spec, unreduced=frozenset(unreduced)))
        hlo = hlo_text(named, rank)
    return Assignment(tuple(grid), tuple(tiles.tolist()), hlo, axes, spec, unreduced)


def _listed(grid: Sequence[int], tiles: np.ndarray) -> str:
    copies = len(tiles) // math.prod(grid)
    sizes, tail = ([*grid, copies], " last_tile_dim_replicate") if copies > 1 else (grid, "")
    devices = ",".join(map(str, np.argsort(tiles, kind="stable")))
    return f"{{devices=[{','.join(map(str, sizes))}]{devices}{tail}}}"
