"""The load that a reshard puts on links and memories, and the time that it implies."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pallas_lab.sharding.placement import Placement
from pallas_lab.text import size_text
from pallas_lab.timing.hardware import hardware_of


class Move(NamedTuple):
    """One piece of one device's new tile.

    Attributes:
      kind: `alias`, `copy`, `host`, `ici` or `dcn`.
      source, target: Positions in `topology.devices`.
      index: The piece, in the whole array.
      links: Its route, as indices into `topology.links`.
    """

    kind: str
    source: int
    target: int
    index: tuple[slice, ...]  # type: ignore[assignment]
    size_bytes: int
    links: tuple[int, ...]
    crosses_hosts: bool


class Traffic:
    """Everything moves at once, so the busiest resource sets the time.

    A piece that several devices need leaves its sender, and crosses each ICI link, only once, as in
    an all-gather.

    Attributes:
      link_bytes: For each of `topology.links`.
      dcn_bytes: For each pair of slices, from and to.
      seconds: An estimate.
      bottleneck: The busiest resource in words; empty if nothing moves.
    """

    def __init__(self, source: Placement, target: Placement, moves: Sequence[Move]) -> None:
        topology = source.topology
        chip = hardware_of(topology.generation.name)
        links, hbm = [0] * len(topology.links), [0] * len(topology.chips)
        up, down, sent, received = ([0] * len(topology.chips) for _ in range(4))
        reads = hbm if source.memory_kind == "device" else up
        writes = hbm if target.memory_kind == "device" else down
        self.dcn_bytes: dict[tuple[int, int], int] = collections.Counter()
        crossed: dict[tuple[int, ...], set[int]] = {}
        latency_ns = 0.0
        for move in moves:
            if move.kind == "alias":
                continue
            a, b, size = (
                topology.devices[move.source],
                topology.devices[move.target],
                move.size_bytes,
            )
            piece = (a.id, *(part.start for part in move.index))
            if piece not in crossed:
                crossed[piece] = set()
                reads[a.chip] += size
            writes[b.chip] += size
            for link in set(move.links) - crossed[piece]:
                links[link] += size
            crossed[piece].update(move.links)
            wait_ns = chip.dma_latency_ns
            if move.kind == "dcn":
                sent[a.chip] += size
                received[b.chip] += size
                self.dcn_bytes[a.slice_index, b.slice_index] += size
                wait_ns = chip.dcn_latency_ns
            elif move.links:
                wait_ns = chip.remote_latency_ns + len(move.links) * chip.hop_ns
            latency_ns = max(latency_ns, wait_ns)
        self.link_bytes = np.array(links, float)
        resources = [
            (links, chip.ici_gb_s, "the link from chip {0[0]} to chip {0[1]}", topology.links),
            (sent, chip.dcn_gb_s, "DCN out of chip {0}", None),
            (received, chip.dcn_gb_s, "DCN into chip {0}", None),
            (up, chip.pcie_gb_s, "PCIe from the host to chip {0}", None),
            (down, chip.pcie_gb_s, "PCIe from chip {0} to the host", None),
            (hbm, chip.hbm_gb_s * chip.hbm_efficiency, "the HBM of chip {0}", None),
        ]
        loads, rate, words, names = max(resources, key=lambda r: max(r[0], default=0) / r[1])
        most = max(loads, default=0)
        self.seconds, self.bottleneck = (latency_ns + most / rate) * 1e-9, ""
        if most:
            busiest = loads.index(most)
            name = words.format(names[busiest] if names else busiest)
            self.bottleneck = (
                "latency" if latency_ns > most / rate else f"{name} ({size_text(most)})"
            )
