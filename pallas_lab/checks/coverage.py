"""The lines of kernels that no core ran, and so that no check has seen."""

from pallas_lab.program.ir import Frame
from pallas_lab.record.run_record import Record
from pallas_lab.results.finding import Location


def entered_branches(record: Record) -> set[int]:
    patterns = {bytes(log.ran) for log in record.cores}
    return {n for pattern in patterns for n, ran in enumerate(pattern) if ran}


def never_ran(record: Record) -> tuple[Location, ...]:
    """A helper that ran elsewhere is named by the call of it that did not."""
    entered = entered_branches(record)
    if len(entered) == len(record.branches):
        return ()
    stacks: dict[bool, set[tuple[Frame, ...]]] = {True: set(), False: set()}
    for n, branch in enumerate(record.branches):
        stacks[n in entered].update(op.frames for op in branch.op.blocks[branch.index].ops)
    ran = {frame for stack in stacks[True] for frame in stack}
    idle = (next((frame for frame in stack if frame not in ran), None) for stack in stacks[False])
    return tuple(Location.at(*frame) for frame in sorted(set(filter(None, idle))))
