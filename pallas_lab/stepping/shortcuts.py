"""The grid steps that a replay can leave out, because nothing that they store is still there.

Most kernels start afresh for each output block. The run's record shows where.
"""

from collections.abc import Sequence
from typing import NamedTuple

from pallas_lab.program.ir import Kernel
from pallas_lab.record import regions
from pallas_lab.record.events import Clear, Copy, Event, Exit, Load, Step, Store
from pallas_lab.record.run_record import Record

_STATELESS = ("load", "store", "cond", "while", "scan", "multiple_of")


class Shortcut(NamedTuple):
    """Positions among one core's events.

    Attributes:
      steps: The `Step` of each body that is left out.
      resume: The `Step` of the first that is not.
      end: The call's `Exit`. Its outputs are incomplete, so the replay must stop there.
    """

    steps: list[int]
    resume: int
    end: int


def _only_loads_and_stores(kernel: Kernel) -> bool:
    """A store through a bitcast may cover a buffer and still fill only parts of its words."""
    return all(
        (op.compute or op.name in _STATELESS)
        and all(kind != "bitcast" for view in op.views.values() for kind, _ in view.steps)
        for op in kernel.walk()
    )


def _stay_private(record: Record, stored: set[int], events: Sequence[Event]) -> bool:
    """Whether what the bodies store comes back by no other way than a load of their own."""
    copies = [event for event in events if isinstance(event, Copy)]
    buffers = (record.buffers[buffer] for buffer in stored)
    return all(buffer.var.space == "vmem" and not buffer.shared for buffer in buffers) and {
        copy.target for copy in copies
    }.isdisjoint([*stored, *(copy.source for copy in copies)])


def shortcut_to(record: Record, core: int, position: int) -> Shortcut | None:
    """After it, the core's memory is as it was from the grid step that holds this position."""
    events = record.cores[core].events
    exits = [n for n, event in enumerate(events) if isinstance(event, Exit)]
    start = max((n for n in exits if n < position), default=0)
    end = min((n for n in exits if n >= position), default=None)
    steps = [n for n in range(start, position) if isinstance(events[n], Step)]
    if end is None or len(steps) < 2 or len({events[n].site for n in steps}) > 1:
        return None
    call = record.sites[events[steps[0]].site].kernel
    stored = {event.buffer for event in events[steps[0] : steps[-1]] if isinstance(event, Store)}
    if not (call and _only_loads_and_stores(call.params["kernel"])):
        return None
    if not _stay_private(record, stored, events[start:end]):
        return None
    needed = set(stored)
    for n in range(steps[-1], steps[0], -1):
        event = events[n]
        if isinstance(event, Step) and not needed:
            return Shortcut(steps[: steps.index(n)], n, end)
        if isinstance(event, Load | Store | Clear) and event.buffer in stored:
            is_whole = event.region == regions.whole(record.buffers[event.buffer].var.shape)
            replaces = is_whole and not isinstance(event, Load)
            (needed.discard if replaces else needed.add)(event.buffer)
    return None
