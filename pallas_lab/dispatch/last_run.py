"""The last clean run, so that a rerun which records the same events need not be analysed again.

New values rarely change what a kernel copies and awaits. Its ordering and its timeline depend on
the events alone, so those are compared, one by one.
"""

import dataclasses

from pallas_lab.record.run_record import Record
from pallas_lab.results.trace import Trace


def signature(record: Record, *settings: object) -> tuple[object, ...]:
    """Equal for two finished runs of one program only if they recorded the same."""
    tables = record.buffers, record.semaphores, record.meetings, record.open_calls
    return *settings, *tables, [log.events for log in record.cores]


@dataclasses.dataclass
class _LastRun:
    held: tuple[object, tuple[object, ...], Trace] | None = None

    def keep(self, program: object, events: tuple[object, ...], trace: Trace) -> None:
        self.held = program, events, trace

    def take(self, program: object, events: tuple[object, ...]) -> Trace | None:
        """The trace of the last run if it was the same. Either way that run is forgotten."""
        held, self.held = self.held, None
        return held[2] if held and held[0] is program and held[1] == events else None


last_run = _LastRun()
