"""What has to move for an array to go from one placement to another."""

import collections
import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from pallas_lab.errors import PallasLabError
from pallas_lab.results.display import Viewed
from pallas_lab.sharding.layouts import shape_text
from pallas_lab.sharding.placement import Placement, topology_text
from pallas_lab.sharding.traffic import Move, Traffic
from pallas_lab.text import plural, size_text, table_text, time_text

if TYPE_CHECKING:
    import pandas as pd

MOST_MOVES = 1 << 18
KINDS = {
    "alias": "stays, and can be aliased",
    "copy": "copied on its chip",
    "host": "to or from host memory",
    "ici": "over ICI links",
    "dcn": "between slices, over DCN",
}


def _overlaps(source: Placement, wanted: tuple[slice, ...]) -> list[range]:
    """Along each dimension, the source's tiles that hold part of `wanted`."""
    return [
        range(part.start // step, -(-part.stop // step)) if part.stop > part.start else range(0)
        for part, step in zip(wanted, source.shard_shape, strict=True)
    ]


def _pieces(source: Placement, wanted: tuple[slice, ...]) -> Iterator[tuple[int, Any]]:
    """Each source tile's number, and the part of `wanted` in it."""
    choices = [
        [
            (
                n * math.prod(source.grid[axis + 1 :]),
                slice(max(part.start, n * step), min(part.stop, (n + 1) * step)),
            )
            for n in tiles
        ]
        for axis, (part, step, tiles) in enumerate(
            zip(wanted, source.shard_shape, _overlaps(source, wanted), strict=True)
        )
    ]
    for choice in itertools.product(*choices):
        yield sum(n for n, _ in choice), tuple(part for _, part in choice)


def missing_bytes(source: Placement, target: Placement) -> int:
    """What the target's devices do not hold already, in the same kind of memory. Needs no plan."""
    if (source.device_ids, source.assignment, source.memory_kind) == (
        target.device_ids,
        target.assignment,
        target.memory_kind,
    ):
        return 0
    held = source.indices if source.memory_kind == target.memory_kind else {}
    total = 0
    for device, wanted in target.indices.items():
        total += target.bytes_in([part.stop - part.start for part in wanted])
        if device in held:
            pairs = zip(held[device], wanted, strict=True)
            total -= target.bytes_in(
                [max(min(a.stop, b.stop) - max(a.start, b.start), 0) for a, b in pairs]
            )
    return total


class _Senders:
    """Picks the nearest device that holds a tile, and of those the one that has sent least."""

    def __init__(self, source: Placement) -> None:
        topology = source.topology
        self._holders = [np.array(ids) for ids in source.holders]
        self._held = {d: tile for tile, ids in enumerate(source.holders) for d in ids}
        self._coords = np.array([device.coords for device in topology.devices])
        self._slices = np.array([device.slice_index for device in topology.devices])
        wraps = (*topology.wraparound, False)[:3]
        self._round = np.where(wraps, topology.bounds, 1 << 20)
        self._sent = np.zeros(len(topology.devices))

    def pick(self, tile: int, target: int, size_bytes: int) -> int:
        if self._held.get(target) == tile:
            return target
        ids = self._holders[tile]
        if len(ids) == 1:
            return int(ids[0])
        apart = np.abs(self._coords[ids] - self._coords[target])
        hops = np.minimum(apart, self._round - apart).sum(axis=1)
        hops[self._slices[ids] != self._slices[target]] = 1 << 20
        nearest = ids[hops == hops.min()]
        chosen = int(nearest[self._sent[nearest].argmin()])
        self._sent[chosen] += size_bytes
        return chosen


def _moves(source: Placement, target: Placement) -> Iterator[Move]:
    topology, senders = source.topology, _Senders(source)
    same_memory = source.memory_kind == target.memory_kind
    same_buffer = (source.shard_shape, source.layout) == (target.shard_shape, target.layout)
    uses_pcie = (source.memory_kind == "device") != (target.memory_kind == "device")
    for wanted, receivers in enumerate(target.holders):
        for tile, index in _pieces(source, target.index(wanted)):
            size = source.bytes_in([part.stop - part.start for part in index])
            for receiver in receivers:
                a, b = (topology.devices[n] for n in (senders.pick(tile, receiver, size), receiver))
                links: tuple[int, ...] = ()
                if a.slice_index != b.slice_index:
                    kind = "dcn"
                elif a.chip != b.chip:
                    kind, links = "ici", topology.route(a.chip, b.chip)
                elif a is b and same_memory and same_buffer:
                    kind = "alias"
                else:
                    kind = "host" if uses_pcie else "copy"
                yield Move(kind, a.id, b.id, index, size, links, a.process_index != b.process_index)


class ReshardPlan(Viewed):
    """At the end of a cell it displays as the traffic on the chips.

    Attributes:
      moves: Together they fill every device's new tile, each element once.
      bytes_by_kind: The bytes that arrive by each kind of move.
      traffic: The load on each link and chip.
    """

    def __init__(self, source: Placement, target: Placement) -> None:
        if source.assignment.unreduced or target.assignment.unreduced:
            raise PallasLabError("An unreduced array needs sums, not only copies: it has no plan.")
        count = target.replicas * sum(
            math.prod(map(len, _overlaps(source, target.index(tile))))
            for tile in range(len(target.holders))
        )
        if count > MOST_MOVES:
            raise PallasLabError(
                f"This plan has {count:,} moves, and the limit is {MOST_MOVES:,}. "
                "Try the same shardings on a smaller mesh."
            )
        self.source, self.target = source, target
        self.moves = tuple(_moves(source, target))
        self.bytes_by_kind = dict.fromkeys(KINDS, 0)
        for move in self.moves:
            self.bytes_by_kind[move.kind] += move.size_bytes
        self.traffic = Traffic(source, target, self.moves)

    @property
    def moved_bytes(self) -> int:
        """The bytes that arrive from another chip, or from another kind of memory."""
        return sum(self.bytes_by_kind[kind] for kind in ("host", "ici", "dcn"))

    @property
    def estimated_seconds(self) -> float:
        return self.traffic.seconds

    @property
    def table(self) -> "pd.DataFrame":
        """One row a move."""
        import pandas as pd

        return pd.DataFrame(list(self.moves), columns=list(Move._fields))

    def headline(self) -> str:
        before, after = self.source, self.target
        ends = [str(end.assignment) for end in (before, after)]
        if before.memory_kind != after.memory_kind:
            ends = [f"{ends[0]} in {before.memory_kind}", f"{ends[1]} in {after.memory_kind}"]
        if before.asked_layout != after.asked_layout:
            ends = [f"{ends[0]} {before.layout}", f"{ends[1]} {after.layout}"]
        if before.device_ids != after.device_ids:
            same = set(before.device_ids) == set(after.device_ids)
            ends[1] += " in another device order" if same else " on other devices"
        return (
            f"{shape_text(before.dtype, before.shape)} from {ends[0]} to {ends[1]}, "
            f"on {topology_text(before.topology)}"
        )

    def rows(self) -> list[tuple[str, str, str]]:
        """Each kind of move that occurs, with its count and bytes."""
        counts = collections.Counter(move.kind for move in self.moves)
        rows = [
            (text, plural(counts[kind], "piece"), f"{size_text(self.bytes_by_kind[kind])} in all")
            for kind, text in KINDS.items()
            if counts[kind]
        ]
        if far := [move.size_bytes for move in self.moves if move.crosses_hosts]:
            amounts = plural(len(far), "piece"), f"{size_text(sum(far))} in all"
            rows.append(("of those, between hosts", *amounts))
        return rows

    def verdict(self) -> str:
        if not self.traffic.bottleneck:
            return "Nothing moves."
        return f"Estimated {time_text(self.estimated_seconds)}, bound by {self.traffic.bottleneck}."

    def __repr__(self) -> str:
        parts = self.headline(), table_text(self.rows(), right=(1, 2)), self.verdict()
        return "\n\n".join(filter(None, parts))
