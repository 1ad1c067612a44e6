"""The waits after which each DMA is certainly done."""

import bisect
import collections
from collections.abc import Callable, Hashable

from pallas_lab.checks.ordering import Credit, Ledger, Ordering, Stamp
from pallas_lab.program.ir import CoreKind, Scope
from pallas_lab.record.events import Copy, Exit, Meet
from pallas_lab.record.run_record import Record

Queue = Callable[[Record, int, Copy], Hashable]
"""Copies with one answer are assumed to finish in the order that they start. None: in any order."""


def any_order(record: Record, core: int, copy: Copy) -> None:
    return None


def each_route(record: Record, core: int, copy: Copy) -> Hashable:
    return core, record.buffers[copy.target].core


def remote_routes(record: Record, core: int, copy: Copy) -> Hashable:
    return each_route(record, core, copy) if record.is_remote(core, copy) else None


def subcore_directions(record: Record, core: int, copy: Copy) -> Hashable:
    if record.cores[core].place.kind is CoreKind.TENSOR or record.is_remote(core, copy):
        return None
    return core, *(record.buffers[end].var.space for end in (copy.source, copy.target))


class Completion:
    """Attributes:
    arrived, departed: For a DMA, the waits after which its target is written, its source free.
    """

    def __init__(self, ordering: Ordering, queue: Queue = any_order) -> None:
        self.ordering, self._record = ordering, ordering.record
        self.arrived: dict[Stamp, tuple[Stamp, ...]] = {}
        self.departed: dict[Stamp, tuple[Stamp, ...]] = {}
        self._queues: dict[Stamp, Hashable] = {}
        for core, position in ordering.copies if queue is not any_order else ():
            copy = self._record.cores[core].events[position]
            if isinstance(copy, Copy) and (key := queue(self._record, core, copy)) is not None:
                self._queues[core, position] = key
        for semaphore, ledger in ordering.ledgers.items():
            if ledger.credits:
                self._complete(semaphore, ledger)
        self._follow_queues()

    def _finish(self, semaphore: int, credit: Credit, wait: Stamp) -> None:
        event = self._record.cores[credit.core].events[credit.position]
        if isinstance(event, Copy):
            ends = self.arrived if event.received == semaphore else self.departed
            ends.setdefault(credit[:2], (wait,))

    def _complete(self, semaphore: int, ledger: Ledger) -> None:
        """A DMA is done at a wait that needs every credit which it could have had.

        In a queue, it is also done if the wait cannot spare those that are behind it.
        """
        offered = self.ordering.offered(ledger)
        total = usable = done = longest = 0
        queued: dict[Hashable, collections.deque[Credit]] = {}
        lengths: collections.Counter[Hashable] = collections.Counter()
        for position, need in ledger.waits:
            while usable < len(offered) and offered[usable][0] < position:
                credit = offered[usable][1]
                usable, total = usable + 1, total + credit.amount
                if self._queues and (key := self._queues.get(credit[:2])) is not None:
                    queued.setdefault(key, collections.deque()).append(credit)
                    lengths[key] += credit.amount
                    longest = max(longest, lengths[key])
            spare, wait = total - need, (ledger.core, position)
            if not spare:
                for _, credit in offered[done:usable]:
                    self._finish(semaphore, credit, wait)
                done, longest = usable, 0
                queued.clear()
                lengths.clear()
            elif longest > spare:
                for key, credits in queued.items():
                    while credits and lengths[key] - credits[0].amount >= spare:
                        lengths[key] -= credits[0].amount
                        self._finish(semaphore, credits.popleft(), wait)

    def _follow_queues(self) -> None:
        """In a queue, a DMA is done when a later one is."""
        for ends in (self.arrived, self.departed):
            soonest: dict[Hashable, dict[int, int]] = collections.defaultdict(dict)
            for copy, key in reversed(self._queues.items()):
                known = soonest[key]
                for core, position in ends.get(copy, ()):
                    known[core] = min(position, known.get(core, position))
                ends[copy] = tuple(known.items())

    def delay_scatters(self) -> bool:
        """Takes a scatter's wait to free only its source, and it to land by the next barrier.

        Says whether there was any scatter.
        """
        record, found = self._record, False
        fences: dict[int, list[int]] = {}
        for (core, position), waits in self.arrived.items():
            events = record.cores[core].events
            copy = events[position]
            assert isinstance(copy, Copy)
            is_indirect = record.sites[copy.site].name == "indirect_copy"
            if is_indirect and waits and record.buffers[copy.target].scope is not Scope.CORE:
                if core not in fences:
                    fences[core] = [n for n, e in enumerate(events) if isinstance(e, Meet | Exit)]
                later = fences[core][bisect.bisect(fences[core], waits[0][1]) :]
                self.departed[core, position], found = waits, True
                self.arrived[core, position] = tuple((core, n - 1) for n in later[:1])
        return found
