"""The last clean run, so that a rerun which records the same events need not be analysed again.

New values rarely change what a kernel copies and awaits. Its ordering and its timeline depend on
the events alone, so those are compared, one by one.
"""

import array
import dataclasses
import itertools
from typing import Any

from pallas_lab.results.trace import Trace
from pallas_lab.simulator.memory import Buffer, Semaphore
from pallas_lab.simulator.record import Meeting, Record
from pallas_lab.timing.catalog import Numbering


def _describe(thing: Any) -> Any:
    """What the checks and the timing can learn of an event's field. Each run has new objects."""
    kind = type(thing)
    if kind is Buffer:
        var = thing.var
        flags = thing.on_device, thing.shared, thing.given
        return thing.key, thing.core, var.name, var.shape, var.space, var.semaphore, flags
    if kind is Semaphore:
        return _describe(thing.buffer), thing.position
    return (thing.cores, thing.size_bytes) if kind is Meeting else thing


def signature(record: Record, dma_order: str) -> tuple[Any, ...]:
    """Equal for two finished runs of one program only if they recorded the same."""
    numbering = Numbering(_describe)
    lanes = [
        array.array("i", map(numbering.__getitem__, itertools.chain.from_iterable(lane.events)))
        for lane in record.lanes
    ]
    return dma_order, record.mesh, record.open_calls, lanes, numbering.listed


@dataclasses.dataclass
class _LastRun:
    held: tuple[object, tuple[Any, ...], Trace] | None = None

    def keep(self, program: object, events: tuple[Any, ...], trace: Trace) -> None:
        self.held = program, events, trace

    def take(self, program: object, events: tuple[Any, ...]) -> Trace | None:
        """The trace of the last run if it was the same. Either way that run is forgotten."""
        held, self.held = self.held, None
        return held[2] if held and held[0] is program and held[1] == events else None


last_run = _LastRun()
