"""A witness's timeline: the model's durations, in the order in which the witness ran."""

import collections
import heapq
from collections.abc import Iterator, Sequence
from typing import Any

from pallas_lab.record.events import Copy, Delay, Meet, Signal, Wait
from pallas_lab.record.run_record import Moment, Move
from pallas_lab.results.schema import SEMAPHORE_OPERATIONS
from pallas_lab.stepping.witnesses import Witness
from pallas_lab.timing.hardware import hardware_of
from pallas_lab.timing.replay import LaneTimes, replay
from pallas_lab.timing.tables import Row, Tables
from pallas_lab.timing.work import Costs

_PAUSE = 0.04  # Of the usual time, so that what was put off is seen to come last.


class _Retiming:
    def __init__(
        self, witness: Witness, usual: Sequence[LaneTimes], costs: Sequence[float]
    ) -> None:
        self._record, self._order, self._costs = witness.execution.record, witness.order, costs
        self.times = [LaneTimes() for _ in usual]
        self._pause_ns = max(1.0, _PAUSE * max(lane.end for lane in usual))
        self._latest = 0.0
        self.late_credits: list[tuple[int, int, float]] = []
        self._coming = collections.defaultdict[int, list[tuple[float, int, Moment]]](list)
        self._counts = collections.Counter[int]()
        self._last_credit: dict[int, tuple[float, Moment]] = {}
        self._arrivals: dict[int, tuple[float, Moment]] = {}
        self._late: list[tuple[float, Move]] = []
        self._lengths: dict[Moment, list[float]] = {}
        for core, lane in enumerate(usual):
            signals = zip(map(int, lane.signals[::2]), lane.signals[1::2], strict=True)
            for first, *ends in (*lane.each_copy(), *signals):
                position = int(first)
                self._lengths[Moment(core, position)] = [end - lane.at[position] for end in ends]
            for position, end, sender, cause in lane.each_stall():
                if isinstance(self._record.event(at := Moment(core, position)), Meet):
                    self._lengths[at] = [end - usual[sender].at[cause]]

    def _credit(self, semaphore: int | None, time_ns: float, amount: int, by: Moment) -> None:
        self._latest = max(self._latest, time_ns)
        if semaphore is not None and amount:
            heapq.heappush(self._coming[semaphore], (time_ns, amount, by))
            self.late_credits += [(semaphore, amount, time_ns)] * (by == self._order.at)

    def _copied(self, copy: Copy, by: Moment, *ends: tuple[float, int]) -> None:
        for semaphore, (time_ns, size_bytes) in zip((copy.sent, copy.received), ends, strict=True):
            amount = (
                0 if semaphore is None else self._record.semaphores[semaphore].credit(size_bytes)
            )
            self._credit(semaphore, time_ns, amount, by)

    def move(self, move: Move) -> None:
        at, now = self._order.at, self._latest + self._pause_ns
        copy = self._record.event(at)
        assert isinstance(copy, Copy)
        before = self._late[-1][1] if self._late else Move(0, 0, 0, 0)
        read, written = (
            move.read_bytes - before.read_bytes,
            move.written_bytes - before.written_bytes,
        )
        self._copied(copy, at, (now, read), (now, written))
        self._late.append((now, move))
        if move.written_bytes == copy.size_bytes:
            sent = next(time for time, one in self._late if one.read_bytes == copy.size_bytes)
            start = self._late[0][0] - self._pause_ns / 2
            self.times[at.core].copies.extend((at.position, start, sent, now))

    def _met(self, meet: Meet) -> tuple[float, Moment]:
        """When the last core came. The first to leave finds them all at the meeting."""
        if meet.meeting not in self._arrivals:
            lanes = ((core, self.times[core]) for core in self._record.meetings[meet.meeting].cores)
            self._arrivals[meet.meeting] = max(
                (lane.end + self._costs[meet.site], Moment(core, len(lane.at)))
                for core, lane in lanes
            )
        return self._arrivals[meet.meeting]

    def event(self, at: Moment) -> None:
        event, lane = self._record.event(at), self.times[at.core]
        now = lane.end + self._costs[event.site]
        end, cause, lengths = now, at, self._lengths.get(at, [0.0] * 3)
        if isinstance(event, Wait):
            semaphore, coming = event.semaphore, self._coming[event.semaphore]
            while self._counts[semaphore] < event.amount and coming:
                time_ns, amount, by = heapq.heappop(coming)
                self._counts[semaphore] += amount
                self._last_credit[semaphore] = time_ns, by
            self._counts[semaphore] -= event.taken
            end, cause = self._last_credit.get(semaphore, (now, at))
        elif isinstance(event, Copy) and at != self._order.at:
            start, sent, arrived = (now + length for length in lengths)
            lane.copies.extend((at.position, start, sent, arrived))
            self._copied(event, at, (sent, event.size_bytes), (arrived, event.size_bytes))
        elif isinstance(event, Signal):
            lane.signals.extend((at.position, now + lengths[0]))
            self._credit(event.semaphore, now + lengths[0], event.amount, at)
        elif isinstance(event, Meet):
            last, cause = self._met(event)
            end = last + lengths[0]
        elif isinstance(event, Delay):
            end = self._latest + self._pause_ns if at == self._order.at else now + event.duration_ns
        lane.at.append(now)
        if end > now:
            lane.stalls.extend((at.position, end, *cause))
        lane.end = max(now, end)
        self._latest = max(self._latest, lane.end)


class WitnessTables(Tables):
    """The source of a witness's trace."""

    def __init__(self, witness: Witness, code: dict[str, Any], costs: Costs) -> None:
        record = witness.execution.record
        modelled = replay(record, costs, hardware_of(record.topology.generation.name))
        self._witness, self._retiming = witness, _Retiming(witness, modelled, costs)
        moves = collections.deque(record.moves)
        for count, at in enumerate(witness.execution.sequence):
            while moves and moves[0].after <= count:
                self._retiming.move(moves.popleft())
            self._retiming.event(at)
        for move in moves:
            self._retiming.move(move)
        super().__init__(record, code, costs, self._retiming.times)

    def _semaphores(self, core: int) -> Iterator[Row]:
        """The late DMA credits its semaphores piece by piece."""
        late, operation = self._witness.order.at, SEMAPHORE_OPERATIONS.index("dma")
        yield from (row for row in super()._semaphores(core) if row[:2] != late)
        for semaphore, amount, time_ns in self._retiming.late_credits if core == late.core else ():
            where = *late, self._record.event(late).site, self._names.semaphores[semaphore]
            yield *where, operation, amount, amount, self._times[core].at[late.position], time_ns
