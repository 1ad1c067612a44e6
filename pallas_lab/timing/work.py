"""The time that passes before each site's event, and the source lines that it belongs to."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pallas_lab.program.ir import CoreKind, Frame, Op
from pallas_lab.record.sites import Site
from pallas_lab.timing import core_units, subcore_work, xla_work
from pallas_lab.timing.hardware import Hardware, hardware_of
from pallas_lab.topology import Topology

ADDED_BY_XLA = "added by XLA"
"""The name of an operation that the compiler inserts. See `site_costs`."""

_ISSUED = (
    "dma_start",
    "dma_wait",
    "semaphore_signal",
    "semaphore_wait",
    "block_copy",
    "block_wait",
)
_SMALLEST_SHARE = 0.1  # A lighter line's time is shared out among the others of its site.


class Part(NamedTuple):
    """Some of a site's time. `collective` is its kind, or empty for compute."""

    frames: tuple[Frame, ...]
    duration_ns: float
    collective: str = ""


class Costs(list[float]):
    """The nanoseconds before each site's event.

    Attributes:
      parts: For each site that has operations, whose time it is.
      hbm_bytes: What XLA's operations move at each site.
      model: Where the times of compute come from: `counts` or `bundles`.
      has_xla_collectives: Whether those that the partitioner inserts were asked for.
    """

    def __init__(self, count: int) -> None:
        super().__init__([0.0] * count)
        self.parts: list[list[Part]] = [[] for _ in range(count)]
        self.hbm_bytes = [0.0] * count
        self.model, self.has_xla_collectives = "counts", False


def flops(op: Op) -> int:
    """The operations of a matmul; the vector unit's are not counted towards the roofline."""
    shape = core_units.matmul_shape(op)
    return 2 * math.prod(shape) if shape else 0


def _by_line(ops: Sequence[Op], cycles: Sequence[float], total_ns: float) -> list[Part]:
    frames: dict[tuple[Frame, ...], tuple[Frame, ...]] = {}
    spent: collections.defaultdict[tuple[Frame, ...], float] = collections.defaultdict(float)
    for op, own in zip(ops, cycles, strict=True):
        frames.setdefault(op.frames[:1], op.frames)
        spent[op.frames[:1]] += own + 1e-9
    least = min(_SMALLEST_SHARE * sum(spent.values()), max(spent.values()))
    kept = {line: own for line, own in spent.items() if own >= least}
    return [Part(frames[line], total_ns * own / sum(kept.values())) for line, own in kept.items()]


def _run_cycles(first: Site, ops: Sequence[Op], chip: Hardware, topology: Topology) -> list[float]:
    """The cycles of each operation in one run of straight-line code."""
    if first.core_kind is not CoreKind.TENSOR:
        return [subcore_work.operation_cycles(op, first.core_kind, chip, topology) for op in ops]
    if first.kernel:
        works = core_units.run_work(ops, chip, first.unroll)
        total = core_units.run_cycles(ops, works, chip, first.unroll)
        weights = [core_units.weight(work, chip) + 1e-9 for work in works]
    else:
        generation = topology.generation
        total = xla_work.fusion_cycles(ops, first.share, chip, generation)
        weights = [xla_work.fusion_cycles([op], 1, chip, generation) + 1e-9 for op in ops]
    scale = total / sum(weights)
    return [weight * scale for weight in weights]


def site_before(added: Op, sites: Sequence[Site]) -> int | None:
    """The position of the site outside kernels and `shard_map` that an added operation joins."""

    def likeness(n: int) -> tuple[bool, bool]:
        lines = [sites[n].frames, *(op.frames for op in sites[n].ops)]
        return added.frames in lines, any(frames[:1] == added.frames[:1] for frames in lines)

    timed = [n for n, site in enumerate(sites) if site.segment >= 0 and not site.kernel]
    return max(timed, key=likeness, default=None)


def site_costs(
    sites: Sequence[Site], topology: Topology, refined: Mapping[Op, float] | None = None
) -> Costs:
    """`refined` gives the cycles of operations that the compiler has scheduled, or has added.

    One that it has added has the parameters `collective` and `hbm_bytes`.
    """
    chip, costs, refined = hardware_of(topology.generation.name), Costs(len(sites)), refined or {}
    fixed = {"step": chip.step_cycles, "enter": chip.launch_ns * chip.clock_ghz}
    fixed["subcore_launch"] = chip.subcore_launch_ns * chip.clock_ghz
    fixed |= dict.fromkeys(_ISSUED, chip.issue_cycles)
    segments: dict[int, list[int]] = collections.defaultdict(list)
    for n, site in enumerate(sites):
        costs[n] = fixed.get(site.name, 0) / chip.clock_ghz
        if site.core_kind is not CoreKind.TENSOR:
            costs[n] = subcore_work.fixed_ns(site, chip)
        if site.ops:
            segments[site.segment if site.segment >= 0 else -1 - n].append(n)
    for members in segments.values():
        first, ops = sites[members[0]], [op for n in members for op in sites[n].ops]
        if all(op in refined for op in ops):
            cycles, costs.model = [refined[op] for op in ops], "bundles"
        else:
            cycles = _run_cycles(first, ops, chip, topology)
        if not first.kernel:
            costs.hbm_bytes[members[-1]] = xla_work.hbm_bytes(ops) * first.share
        start = 0
        for n in members:
            own = cycles[start : start + len(sites[n].ops)]
            start += len(own)
            costs[n] += sum(own) / chip.clock_ghz
            costs.parts[n] = _by_line(sites[n].ops, own, costs[n])
    for op, cycles_added in refined.items():
        if op.name == ADDED_BY_XLA:
            costs.has_xla_collectives |= bool(op.params["collective"])
            if cycles_added and (at := site_before(op, sites)) is not None:
                duration_ns = cycles_added / chip.clock_ghz
                costs[at] += duration_ns
                costs.hbm_bytes[at] += op.params["hbm_bytes"]
                costs.parts[at].append(Part(op.frames, duration_ns, op.params["collective"]))
    return costs
