"""HBM, the DMA engines and DCN as queues, and the times of signals and collectives."""

import functools

from pallas_lab.record.run_record import Record
from pallas_lab.timing.collective_costs import XLA_NAMES, CollectiveCosts
from pallas_lab.timing.hardware import Hardware


class Network:
    """Transfers must be booked in the order of their start times."""

    def __init__(self, record: Record, chip: Hardware) -> None:
        topology = record.topology
        self._chip = chip
        self._chips = [topology.devices[lane.device].chip for lane in record.cores]
        self._memories = [lane.device for lane in record.cores]
        self._hbm_rate = chip.hbm_gb_s * chip.hbm_efficiency / topology.generation.devices_per_chip
        self._engine_rate = min(chip.core_dma_gb_s, self._hbm_rate)
        self._latency = chip.dma_latency_ns
        self._hbm_free = dict.fromkeys(self._memories, 0.0)
        self._was_written = dict.fromkeys(self._memories, False)
        self._engine_free = [0.0] * len(record.cores)
        self._dcn_free = dict.fromkeys(self._chips, 0.0)
        self._collectives = CollectiveCosts(topology)
        self.route = functools.cache(self._route)

    def _route(self, core: int, peer: int) -> tuple[int, ...] | None:
        """The links from one core to another; None if they are in different slices."""
        return self._collectives.route(self._memories[core], self._memories[peer])

    def copy(
        self,
        now: float,
        core: int,
        peer: int,
        size_bytes: int,
        uses_hbm: bool,
        writes_hbm: bool = False,
    ) -> tuple[float, float, float] | None:
        """When a DMA's data starts to move, has left, and has arrived; None if it takes ICI."""
        route = () if core == peer else self.route(core, peer)
        if route == ():
            start = now + self._latency
            if start < (free := self._engine_free[core]):  # Twice as fast as max().
                start = free
            if uses_hbm:
                memory = self._memories[core]
                free = self._hbm_free[memory]
                if writes_hbm is not self._was_written[memory]:
                    self._was_written[memory] = writes_hbm
                    free = max(free, self._engine_free[core]) + self._chip.hbm_turnaround_ns
                if start < free:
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
        if kind == "ppermute":
            source = self._memories[core if sender is None else sender]
            return self._collectives.permute_ns(source, self._memories[core], size_bytes)
        group = tuple(self._memories[member] for member in cores)
        if not kind:
            return self._collectives.barrier_ns(group)
        return self._collectives.group_ns(XLA_NAMES[kind], group, size_bytes)
