"""A discrete-event replay of the record."""

import array
import dataclasses
import heapq
from collections.abc import Generator, Iterator, Sequence

from pallas_lab.program.ir import Scope
from pallas_lab.record.events import Copy, Delay, Meet, Signal, Wait
from pallas_lab.record.run_record import Record
from pallas_lab.timing.hardware import Hardware
from pallas_lab.timing.links import Flow, Links
from pallas_lab.timing.network import Network


@dataclasses.dataclass
class LaneTimes:
    """One core's times, in nanoseconds.

    Attributes:
      at: When the core comes to each event.
      stalls: Four numbers for each event that held it up: its position, when it ended, and the
        core and position of the event that ended it.
      copies: Four numbers for each DMA, in no set order: its position, and when its data starts to
        move, has left and has arrived.
      signals: Two numbers for each signal: its position and when it arrives.
    """

    at: array.array = dataclasses.field(default_factory=lambda: array.array("d"))
    stalls: array.array = dataclasses.field(default_factory=lambda: array.array("d"))
    copies: array.array = dataclasses.field(default_factory=lambda: array.array("d"))
    signals: array.array = dataclasses.field(default_factory=lambda: array.array("d"))
    end: float = 0.0

    def each_stall(self) -> Iterator[tuple[int, float, int, int]]:
        values = iter(self.stalls)
        for position, end, core, cause in zip(values, values, values, values, strict=True):
            yield int(position), end, int(core), int(cause)

    def each_copy(self) -> Iterator[tuple[int, float, float, float]]:
        values = iter(self.copies)
        return zip(map(int, values), values, values, values, strict=True)


class _Account:
    """A semaphore: the credits on their way, and those that have been counted."""

    __slots__ = ("coming", "count", "latest", "waiter")

    def __init__(self) -> None:
        self.coming: list[tuple[float, int, int, int]] = []
        self.count = 0
        self.latest = (0.0, 0, 0, 0)
        self.waiter: int | None = None


class _Accounts(dict[int, _Account]):
    def __missing__(self, semaphore: int) -> _Account:
        return self.setdefault(semaphore, _Account())


class _Replay:
    def __init__(self, record: Record, costs: Sequence[float], chip: Hardware) -> None:
        self.record, self.costs, self.network = record, costs, Network(record, chip)
        self.times = [LaneTimes() for _ in record.cores]
        self.queue = [(0.0, core) for core, lane in enumerate(record.cores) if lane.events]
        self.accounts = _Accounts()
        self.links = Links(record.topology, chip, self._later, self._copied)
        self.flows: list[Flow] = []  # In the queue, they are numbered after the cores.
        self.arrivals: dict[int, dict[int, tuple[float, int, int]]] = {}
        self.waiting: dict[int, list[int]] = {}
        self.endings: dict[int, tuple[float, int, int]] = {}
        self.in_hbm = [buffer.scope is Scope.DEVICE for buffer in record.buffers]

    def run(self) -> list[LaneTimes]:
        cores = [self._core(core) for core in range(len(self.times))]
        while self.queue:
            now, core = heapq.heappop(self.queue)
            if core >= len(cores):
                self.links.advance(now, self.flows[core - len(cores)])
            elif (resume := next(cores[core], None)) is not None:
                heapq.heappush(self.queue, (resume, core))
        return self.times

    def _later(self, when: float, flow: Flow) -> None:
        heapq.heappush(self.queue, (when, len(self.times) + len(self.flows)))
        self.flows.append(flow)

    def _copied(
        self, copy: tuple[int, int, Copy], start: float, left: float, arrived: float
    ) -> None:
        core, position, event = copy
        self.times[core].copies.fromlist([position, start, left, arrived])
        end = arrived if event.sent is None else left
        for semaphore, amount in self.record.credits(event):
            self._credit(semaphore, (end, amount, core, position))
            end = arrived

    def _credit(self, semaphore: int, credit: tuple[float, int, int, int]) -> None:
        account = self.accounts[semaphore]
        heapq.heappush(account.coming, credit)
        if account.waiter is not None:
            heapq.heappush(self.queue, (credit[0], account.waiter))
            account.waiter = None

    def _core(self, core: int) -> Iterator[float | None]:
        """Yields the time at which to go on once the others have caught up, or None to block."""
        times, costs, queue, accounts = self.times[core], self.costs, self.queue, self.accounts
        note, now = times.at.append, 0.0
        for position, event in enumerate(self.record.cores[core].events):
            now += costs[event.site]
            note(now)
            if type(event) is Wait:
                account = accounts[event.semaphore]
                coming = account.coming
                while account.count < event.amount:
                    if not coming:
                        account.waiter, times.end = core, now
                        yield None
                    elif queue and queue[0][0] < coming[0][0] > now:
                        yield coming[0][0]  # An earlier credit may still be sent.
                    if coming:
                        account.latest = latest = heapq.heappop(coming)
                        account.count += latest[1]
                account.count -= event.taken
                if account.latest[0] > now:
                    now, _, sender, cause = account.latest
                    times.stalls.fromlist([position, now, sender, cause])
            elif type(event) is Copy:
                if queue and queue[0][0] < now:
                    yield now
                self._start(now, core, position, event)
            elif type(event) is Signal:
                owner = self.record.semaphores[event.semaphore].core
                arrived = now + self.network.signal_ns(core, owner)
                times.signals.extend((position, arrived))
                self._credit(event.semaphore, (arrived, event.amount, core, position))
            elif type(event) is Meet:
                times.end = now
                now = yield from self._meet(core, position, event, now)
            elif type(event) is Delay:
                now += event.duration_ns
                times.stalls.extend((position, now, core, position))
        times.end = now

    def _start(self, now: float, core: int, position: int, copy: Copy) -> None:
        peer = self.record.receiver(copy)
        writes_hbm = self.in_hbm[copy.target]
        uses_hbm = writes_hbm or self.in_hbm[copy.source]
        if ends := self.network.copy(now, core, peer, copy.size_bytes, uses_hbm, writes_hbm):
            self._copied((core, position, copy), *ends)
        else:
            route = self.network.route(core, peer) or ()
            self.links.send(now, route, copy.size_bytes, (core, position, copy))

    def _meet(
        self, core: int, position: int, meet: Meet, now: float
    ) -> Generator[None, None, float]:
        number, follows = meet.meeting, meet.follows
        meeting, arrivals = self.record.meetings[number], self.arrivals.setdefault(number, {})
        arrivals[core] = now, core, position
        if len(arrivals) < len(meeting.cores):
            self.waiting.setdefault(number, []).append(core)
            yield None
        for other in self.waiting.pop(number, ()):
            heapq.heappush(self.queue, (now, other))
        if follows is not None or number not in self.endings:
            awaited = arrivals if follows is None else (core, *follows)
            last, sender, cause = max(arrivals[each] for each in awaited)
            kind, source = self.record.sites[meet.site].role, follows[0] if follows else None
            duration_ns = self.network.meeting_ns(
                kind, meeting.cores, meeting.size_bytes, source, core
            )
            self.endings[number] = last + duration_ns, sender, cause
        end, sender, cause = self.endings[number]
        if end > now:
            self.times[core].stalls.extend((position, end, sender, cause))
        return end


def replay(record: Record, costs: Sequence[float], chip: Hardware) -> list[LaneTimes]:
    return _Replay(record, costs, chip).run()
