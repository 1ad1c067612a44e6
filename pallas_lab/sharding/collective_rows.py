"""All the communication of a function: XLA's own, that in `shard_map`, and kernels' copies."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.sharding import AbstractMesh

from pallas_lab.frontend.partitioning.partitioner import partition
from pallas_lab.frontend.tracing.tracer import Traced
from pallas_lab.program.ir import Block, Frame, MeshLayout, Op, View, Window, bits
from pallas_lab.results.finding import Location
from pallas_lab.sharding.hlo_collectives import collectives_in
from pallas_lab.text import size_text, time_text
from pallas_lab.timing.collective_costs import XLA_NAMES, CollectiveCosts
from pallas_lab.topology import Topology

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ("collective", "axes", "result per device", "estimated", "times", "from", "line")
_PAIRWISE = ("collective-permute", "remote-copy")


@dataclasses.dataclass(frozen=True)
class Collective:
    """Attributes:
    kind: XLA's name, such as `all-reduce`; or `remote-copy` for a kernel's DMA.
    axes: The mesh axes along which data moves.
    size_bytes: Of its result on one device; None if that depends on values.
    estimated_seconds: For one time.
    count: How often each device runs it; None if that depends on values.
    origin: `XLA`, `shard_map` or `kernel`.
    groups: Of positions in `topology.devices`; for a permutation or a copy, source and target.
    """

    kind: str
    axes: tuple[str, ...]
    size_bytes: int | None
    estimated_seconds: float | None
    count: int | None
    origin: str
    frames: tuple[Frame, ...]
    groups: Sequence[Sequence[int]] = ()

    @functools.cached_property
    def location(self) -> Location | None:
        return Location.at(*self.frames[0]) if self.frames else None

    @property
    def is_pairwise(self) -> bool:
        return self.kind in _PAIRWISE

    def cells(self) -> tuple[str, ...]:
        """One for each of `COLUMNS`."""
        return (
            self.kind,
            ", ".join(self.axes),
            "varies" if self.size_bytes is None else size_text(self.size_bytes),
            "unknown" if self.estimated_seconds is None else time_text(self.estimated_seconds),
            "varies" if self.count is None else f"{self.count:,}",
            self.origin,
            str(self.location or ""),
        )

    def links(self, costs: CollectiveCosts) -> list[int]:
        """As positions in `topology.links`."""
        if self.is_pairwise:
            return sorted(costs.links_of_pairs((a, b) for a, b in self.groups))
        return sorted(costs.links_of_groups(self.groups))


def table_of(collectives: Sequence[Collective]) -> "pd.DataFrame":
    import pandas as pd

    names = "kind", "axes", "size_bytes", "estimated_seconds", "count", "origin"
    rows = [
        (*(getattr(one, name) for name in names), *(one.frames[0] if one.frames else (None, None)))
        for one in collectives
    ]
    return pd.DataFrame(rows, columns=[*names, "file", "line"])


def axes_between(layout: MeshLayout, groups: Sequence[Sequence[int]]) -> tuple[str, ...]:
    """The axes along which the members of some group differ. They are positions in the mesh."""
    sizes = [size for _, size in layout.axes]
    places = [np.unravel_index(np.asarray(group), sizes) for group in groups]
    return tuple(
        str(name)
        for n, (name, _) in enumerate(layout.axes)
        if any(np.ptp(place[n]) for place in places)
    )


def _described(
    kind: str,
    groups: Sequence[Sequence[int]],
    result_bytes: int,
    layout: MeshLayout,
    costs: CollectiveCosts,
) -> Collective:
    devices = [tuple(layout.devices[position] for position in group) for group in groups]
    if kind in _PAIRWISE:
        time_ns = max((costs.permute_ns(a, b, result_bytes) for a, b in devices), default=0)
    else:
        members = len(groups[0])
        scale = {"all-gather": 1 / members, "reduce-scatter": members}.get(kind, 1)
        time_ns = costs.group_ns(kind, devices[0], scale * result_bytes)
    axes = axes_between(layout, groups)
    return Collective(kind, axes, result_bytes, time_ns * 1e-9, 1, "", (), devices)


def added_by_xla(
    traced: Traced, mesh: AbstractMesh, layout: MeshLayout, topology: Topology
) -> list[Collective]:
    """Those that the partitioner inserts outside `shard_map`."""
    partitioned, costs, found = partition(traced, mesh), CollectiveCosts(topology), []
    for one in collectives_in(partitioned.hlo, mesh.size):
        mark = None if one.mark is None else partitioned.marks[one.mark]
        collective = _described(one.kind, one.groups, one.size_bytes, layout, costs)
        count, frames = (mark.count, mark.frames) if mark else (1, ())
        if collective.axes:
            found.append(dataclasses.replace(collective, origin="XLA", count=count, frames=frames))
    return found


def written_out(
    block: Block, topology: Topology, layout: MeshLayout | None = None, count: int | None = 1
) -> Iterator[Collective]:
    """The collectives of `shard_map` bodies, and what is known of remote copies before a run."""
    for op in block.ops:
        if op.name == "collective" and layout is not None:
            collective = _explicit(op, layout, CollectiveCosts(topology))
            if collective.axes:
                yield dataclasses.replace(
                    collective, origin="shard_map", count=count, frames=op.frames
                )
        elif op.name == "dma_start" and (peer := [a for a in op.params.get("peer", ()) if a]):
            axes = tuple(str(name) for names in peer for name in names)
            yield Collective(
                "remote-copy",
                axes,
                _view_bytes(op.views["source"]),
                None,
                None,
                "kernel",
                op.frames,
            )
        times = op.params["length"] if op.name == "scan" else 1
        repeats = None if count is None or op.name in ("while", "cond") else count * times
        inner = op.params["layout"] if op.name == "shard_map" and layout is None else layout
        for body in op.blocks:
            yield from written_out(body, topology, inner, repeats)


def _explicit(op: Op, layout: MeshLayout, costs: CollectiveCosts) -> Collective:
    names, sizes = [name for name, _ in layout.axes], [size for _, size in layout.axes]
    along = [names.index(axis) for axis in op.params["axes"]]
    positions = np.moveaxis(
        np.arange(len(layout.devices)).reshape(sizes), along, range(-len(along), 0)
    )
    rows = positions.reshape(-1, math.prod(sizes[axis] for axis in along))
    parts = op.params.get("perm") or op.params.get("axis_index_groups")
    groups = (
        [row[list(part)].tolist() for row in rows for part in parts] if parts else rows.tolist()
    )
    size_bytes = sum(math.prod(var.shape) * bits(var.dtype) // 8 for var in op.outputs)
    kind = XLA_NAMES[op.params["kind"]]
    if kind == "collective-permute" and not parts:
        groups = []
    return _described(kind, groups, size_bytes, layout, costs)


def _view_bytes(view: View) -> int | None:
    """Only indexing changes how many bytes a view has."""
    shape, width = list(view.base.shape), bits(view.base.dtype)
    for kind, argument in view.steps:
        if kind == "index":
            sizes = [dim.size.value for dim in argument if isinstance(dim, Window)]
            if any(size is None for size in sizes):
                return None
            shape = list(map(int, sizes))
        elif kind == "reshape":
            shape = list(argument)
        elif kind == "bitcast":
            shape[-2], width = shape[-2] * width // bits(argument), bits(argument)
    return math.prod(shape) * width // 8


def with_copies_made(
    collectives: Sequence[Collective], dmas: "pd.DataFrame", layout: MeshLayout
) -> list[Collective]:
    """Puts what a run recorded in the place of each line's remote copies.

    `dmas` has `source` and `target` devices, `frame`, `size_bytes` and `seconds`.
    """
    position = {device: n for n, device in enumerate(layout.devices)}
    found, seen = [], set()
    for one in collectives:
        if one.kind != "remote-copy":
            found.append(one)
        elif one.frames[:1] not in seen:
            seen.add(one.frames[:1])
            made = dmas[dmas["frame"].isin(one.frames[:1])]
            for size_bytes, rows in made.groupby("size_bytes"):
                pairs = sorted(set(zip(rows["source"], rows["target"], strict=True)))
                facts: dict[str, Any] = {
                    "axes": axes_between(layout, [[position[d] for d in pair] for pair in pairs]),
                    "size_bytes": int(size_bytes),
                    "estimated_seconds": float(rows["seconds"].mean()),
                    "count": int(rows["source"].value_counts().max()),
                }
                found.append(dataclasses.replace(one, groups=pairs, **facts))
    return found
