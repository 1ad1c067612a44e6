"""The cycles of each operation, from the compiler's schedule.

The bundles are replayed once in order, which gives cycles for each source line. The run supplies
how often each line's operations are executed, so loops and branches need no more from the compiler.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from pallas_lab.program.ir import Frame, Op
from pallas_lab.record.sites import Site
from pallas_lab.timing import core_units
from pallas_lab.timing.hardware import Hardware

_VECTOR_UNITS = ("mxu", "vector", "load", "store")


def _cycles_by_line(
    bundles: Sequence[Any], known: set[Frame], chip: Hardware
) -> dict[Frame, float]:
    cycles: dict[Frame, float] = collections.defaultdict(float)
    free: dict[str, float] = collections.defaultdict(float)
    now = 0.0
    lines: list[Frame] = []
    for bundle in bundles:
        before, waiting = now, None
        for instruction in bundle.instructions:
            if instruction.opcode.startswith("vmatmul"):
                unit = instruction.opcode.rpartition(".mxu")[2][:1]
                if free[unit] > now:
                    now, waiting = free[unit], (instruction.file, instruction.line)
                free[unit] = now + _hold_cycles(instruction.opcode, chip)
        if waiting in known:
            cycles[waiting] += now - before
            before = now
        now += 1
        busy = [i for i in bundle.instructions if i.unit in _VECTOR_UNITS]
        own = [(i.file, i.line) for i in busy or bundle.instructions if (i.file, i.line) in known]
        # Spills and empty bundles belong to the code around them, unlike the grid's scalar code.
        if own or (bundle.instructions and not busy):
            lines = own
        for line in lines:
            cycles[line] += (now - before) / len(lines)
    return cycles


def _hold_cycles(opcode: str, chip: Hardware) -> float:
    return chip.matmul_hold_cycles / (2 if ".f32" in opcode else 1)


def _idle_share(sites: Mapping[Site, bool], bundles: Sequence[Any], chip: Hardware) -> float:
    """How much of the code that never ran is in the bundles, going by their matmuls.

    The compiler drops a branch that it can prove dead, and keeps one that it cannot.
    """
    expected = {True: 0.0, False: 0.0}
    for site, ran in sites.items():
        cycles = sum(core_units.mxu_cycles(op, chip) for op in site.ops)
        expected[ran] += site.unroll * cycles
    if not expected[False]:
        return 1
    opcodes = (instruction.opcode for bundle in bundles for instruction in bundle.instructions)
    held = sum(_hold_cycles(opcode, chip) for opcode in opcodes if opcode.startswith("vmatmul"))
    return min(max((held / chip.mxu_count - expected[True]) / expected[False], 0), 1)


def op_cycles(
    sites: Mapping[Site, bool], bundles: Sequence[Any], chip: Hardware
) -> dict[Op, float]:
    """For one kernel's sites, each with whether it ran. Empty if the bundles name no such line."""
    on_line: dict[Frame, list[tuple[Op, float]]] = collections.defaultdict(list)
    idle = _idle_share(sites, bundles, chip)
    for site, ran in sites.items():
        for op in site.ops:
            copies = site.unroll * (1 if ran else idle)
            on_line[op.frames[0] if op.frames else ("", -1)].append((op, copies))
    by_line = _cycles_by_line(bundles, set(on_line), chip)
    found = {}
    for line, ops in on_line.items() if by_line else ():
        weights = [core_units.weight(core_units.op_work(op, chip), chip) + 1e-3 for op, _ in ops]
        total = sum(weight * copies for weight, (_, copies) in zip(weights, ops, strict=True))
        for weight, (op, _) in zip(weights, ops, strict=True):
            found[op] = by_line.get(line, 0) * weight / (total or 1)
    return found
