"""HBM, the DMA engines and DCN as queues, and the times of signals and collectives."""

import functools

from pallas_lab.record.run_record import Record
from pallas_lab.timing.hardware import Hardware

# How many times a collective's operand, on one device, crosses that device's links, for n devices.
_TRAFFIC = {
    "all_gather": lambda n: n - 1,
    "reduce_scatter": lambda n: (n - 1) / n,
    "all_to_all": lambda n: (n - 1) / 2,
    "ragged_all_to_all": lambda n: (n - 1) / 2,
    "pbroadcast": lambda n: 1,
}


class Network:
    """Transfers must be booked in the order of their start times."""

    def __init__(self, record: Record, chip: Hardware) -> None:
        topology = self._topology = record.topology
        self._chip = chip
        self._chips = [topology.devices[lane.device].chip for lane in record.cores]
        self._memories = [lane.device for lane in record.cores]
        self._hbm_rate = chip.hbm_gb_s * chip.hbm_efficiency / topology.generation.devices_per_chip
        self._engine_rate = min(chip.core_dma_gb_s, self._hbm_rate)
        self._latency = chip.dma_latency_ns
        self._hbm_free = dict.fromkeys(self._memories, 0.0)
        self._engine_free = [0.0] * len(record.cores)
        self._dcn_free = dict.fromkeys(self._chips, 0.0)
        self.route = functools.cache(self._route)

    def _route(self, core: int, peer: int) -> tuple[int, ...] | None:
        """The links from one core to another; None if they are in different slices."""
        a, b = self._chips[core], self._chips[peer]
        if self._topology.chips[a].slice_index != self._topology.chips[b].slice_index:
            return None
        return self._topology.route(a, b)

    def copy(
        self, now: float, core: int, peer: int, size_bytes: int, uses_hbm: bool
    ) -> tuple[float, float, float] | None:
        """When a DMA's data starts to move, has left, and has arrived; None if it takes ICI."""
        route = () if core == peer else self.route(core, peer)
        if route == ():
            start = now + self._latency
            if start < (free := self._engine_free[core]):  # Twice as fast as max().
                start = free
            if uses_hbm:
                memory = self._memories[core]
                if start < (free := self._hbm_free[memory]):
                    start = free
                self._hbm_free[memory] = start + size_bytes / self._hbm_rate
            end = self._engine_free[core] = start + size_bytes / self._engine_rate
            return start, end, end
        if route is None:
            start = max(now, self._dcn_free[self._chips[core]])
            end = self._dcn_free[self._chips[core]] = start + size_bytes / self._chip.dcn_gb_s
            return start, end, end + self._chip.dcn_latency_ns
        return None

    def signal_ns(self, core: int, peer: int) -> float:
        route = () if core == peer else self.route(core, peer)
        if route is None:
            return self._chip.dcn_latency_ns
        return self._chip.signal_ns + len(route) * self._chip.hop_ns if route else 0.0

    def meeting_ns(
        self, kind: str, cores: tuple[int, ...], size_bytes: int, sender: int | None, core: int
    ) -> float:
        """How long a barrier or a collective takes once everyone has come."""
        chip, count = self._chip, len(cores)
        if kind == "ppermute":
            route = () if sender is None else self.route(sender, core)
            if route is None:
                return chip.dcn_latency_ns + size_bytes / chip.dcn_gb_s
            return chip.collective_step_ns + len(route) * size_bytes / chip.ici_gb_s
        hops, rate = self._spread(cores)
        if not kind:
            return chip.signal_ns + hops * chip.hop_ns if hops else 0.0
        rounds = 1 if kind in _TRAFFIC else 2  # A reduction scatters, then gathers.
        crossings = _TRAFFIC[kind](count) if kind in _TRAFFIC else 2 * (count - 1) / count
        return (
            rounds * min(count - 1, 2 * max(hops, 1)) * chip.collective_step_ns
            + crossings * size_bytes / rate
        )

    def _spread(self, cores: tuple[int, ...]) -> tuple[int, float]:
        """The most hops from a group's first core, and the bandwidth of its worst-linked device."""
        routes = [self.route(cores[0], core) for core in cores]
        hops = max(len(route) for route in routes if route is not None)
        chips = {self._chips[core] for core in cores}
        if None in routes:
            return hops, self._chip.dcn_gb_s * len(chips) / len(
                {self._topology.chips[c].slice_index for c in chips}
            )
        if len(chips) == 1:
            return 0, self._engine_rate
        degrees = dict.fromkeys(chips, 0)
        for a, b in self._topology.links:
            if a in chips and b in chips:
                degrees[a] += 1
        nearest = min(len(route) for route in routes if route)
        return hops, self._chip.ici_gb_s * (min(degrees.values()) or 1 / nearest)
