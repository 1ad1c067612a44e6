"""How long XLA's collectives take, and which links they use. Kinds have XLA's names."""

import functools
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from pallas_lab.timing.hardware import hardware_of
from pallas_lab.topology import Topology

XLA_NAMES = {
    "psum": "all-reduce",
    "pmax": "all-reduce",
    "pmin": "all-reduce",
    "all_gather": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "all_to_all": "all-to-all",
    "ragged_all_to_all": "ragged-all-to-all",
    "ppermute": "collective-permute",
    "pbroadcast": "collective-broadcast",
}
# How many times the operand of one device crosses that device's links, in a group of n.
_CROSSINGS = {
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-gather": lambda n: n - 1,
    "reduce-scatter": lambda n: (n - 1) / n,
    "collective-broadcast": lambda n: 1,
}


class CollectiveCosts:
    """Devices are positions in `topology.devices`, and sizes are of one device's operand."""

    def __init__(self, topology: Topology) -> None:
        self._topology, self._chip = topology, hardware_of(topology.generation.name)
        self.route = functools.cache(self._route)
        self._spread = functools.cache(self._spread_of)

    def _route(self, source: int, target: int) -> tuple[int, ...] | None:
        """The links from one device to another; None if they are in different slices."""
        a, b = self._topology.devices[source], self._topology.devices[target]
        return self._topology.route(a.chip, b.chip) if a.slice_index == b.slice_index else None

    def barrier_ns(self, group: tuple[int, ...]) -> float:
        hops, _ = self._spread(group)
        return self._chip.signal_ns + hops * self._chip.hop_ns if hops else 0.0

    def permute_ns(self, source: int, target: int, size_bytes: float) -> float:
        chip, route = self._chip, self.route(source, target)
        if route is None:
            return chip.dcn_latency_ns + size_bytes / chip.dcn_gb_s
        return chip.collective_step_ns + len(route) * size_bytes / chip.ici_gb_s

    def group_ns(self, kind: str, group: tuple[int, ...], size_bytes: float) -> float:
        count, (hops, rate) = len(group), self._spread(group)
        rounds = 2 if kind == "all-reduce" else 1  # A reduction scatters, then gathers.
        latency_ns = rounds * min(count - 1, 2 * max(hops, 1)) * self._chip.collective_step_ns
        if kind in _CROSSINGS:
            return latency_ns + _CROSSINGS[kind](count) * size_bytes / rate
        at_the_ends, at_the_cut = (count - 1) / rate, self._busiest_cut(group) / self._chip.ici_gb_s
        return latency_ns + size_bytes / count * max(at_the_ends, at_the_cut)

    def _busiest_cut(self, group: tuple[int, ...]) -> float:
        """How many pieces of an all-to-all the busiest link carries, by the shortest routes."""
        devices = [self._topology.devices[n] for n in group]
        if len({device.slice_index for device in devices}) > 1:
            return 0.0
        coords, most = np.array([device.coords for device in devices]), 0.0
        for axis, wraps in enumerate(self._topology.wraparound):
            lines = len(np.unique(np.delete(coords, axis, 1), axis=0))
            places = np.unique(coords[:, axis])
            is_ring = wraps and 2 * (places[-1] - places[0]) >= self._topology.shape[axis]
            before = (coords[:, axis] < places[:, None]).sum(axis=1)
            crossing = (before * (len(group) - before)).max()
            most = max(most, float(crossing) / (lines * (2 if is_ring else 1)))
        return most

    def _spread_of(self, group: tuple[int, ...]) -> tuple[int, float]:
        """The most hops from a group's first device, and the bandwidth of its worst-linked one."""
        topology, chip = self._topology, self._chip
        routes = [self.route(group[0], device) for device in group]
        hops = max(len(route) for route in routes if route is not None)
        chips = {topology.devices[device].chip for device in group}
        if None in routes:
            slices = {topology.chips[n].slice_index for n in chips}
            return hops, chip.dcn_gb_s * len(chips) / len(slices)
        if len(chips) == 1:
            hbm_gb_s = chip.hbm_gb_s * chip.hbm_efficiency / topology.generation.devices_per_chip
            return 0, min(chip.core_dma_gb_s, hbm_gb_s)
        degrees = dict.fromkeys(chips, 0)
        for a, b in topology.links:
            if a in chips and b in chips:
                degrees[a] += 1
        nearest = min(len(route) for route in routes if route)
        return hops, chip.ici_gb_s * (min(degrees.values()) or 1 / nearest)

    def links_of_pairs(self, pairs: Iterable[tuple[int, int]]) -> set[int]:
        return {link for pair in pairs for link in self.route(*pair) or ()}

    def links_of_groups(self, groups: Sequence[Sequence[int]]) -> set[int]:
        """The links between members, and routes that join the parts of a group which they miss."""
        topology = self._topology
        home = {topology.devices[d].chip: n for n, group in enumerate(groups) for d in group}
        inside = {
            n for n, (a, b) in enumerate(topology.links) if a in home and home[a] == home.get(b)
        }
        parts = {chip: {chip} for chip in home}
        for link in inside:
            small, large = sorted((parts[chip] for chip in topology.links[link]), key=len)
            if small is not large:
                large |= small
                parts.update(dict.fromkeys(small, large))
        apart = [
            (a, b)
            for group in groups
            for a, b in itertools.pairwise(group)
            if topology.devices[b].chip not in parts[topology.devices[a].chip]
        ]
        return inside | self.links_of_pairs([*apart, *(pair[::-1] for pair in apart)])
