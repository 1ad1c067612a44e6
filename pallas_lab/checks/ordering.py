"""What must happen before what, whichever order the cores run in and the DMAs finish in.

An event is before another if the second cannot be reached while the first's core is held just
short of it. A vector clock holds that for every core at once. A wait that needs only some of the
credits on offer depends, for each core, on the earliest set that would do: an order statistic of
the credits' clocks, where ordinary vector clocks take a maximum.
"""

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from pallas_lab.checks.clocks import Clock, OrderStatistics, Stamped, latest
from pallas_lab.record.events import Copy, Meet, Signal, Wait
from pallas_lab.record.run_record import Record

Stamp = tuple[int, int]  # A core, and the position of one of its events.


class Credit(NamedTuple):
    core: int
    position: int
    amount: int


@dataclasses.dataclass(slots=True, eq=False)
class Ledger:
    """One semaphore's history.

    Attributes:
      core: The one that waits on it.
      credits: Core after core, each in its own order.
      waits: The position of each, and the total that must have been credited by then.
    """

    core: int
    credits: list[Credit] = dataclasses.field(default_factory=list)
    waits: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    taken: int = 0

    @property
    def has_several_senders(self) -> bool:
        return bool(self.credits) and self.credits[0].core != self.credits[-1].core

    @property
    def is_local(self) -> bool:
        return not self.credits or self.credits[0].core == self.credits[-1].core == self.core


class _Sync(NamedTuple):
    """An event at which a core may learn of others: a wait and its need, or a meeting."""

    position: int
    ledger: Ledger | None
    need: int
    meet: Meet | None = None


@dataclasses.dataclass(slots=True)
class _Arrivals:
    """The credits of a ledger in the order that they came in one possible run."""

    credits: list[Credit] = dataclasses.field(default_factory=list)
    total: int = 0
    used: int = 0
    used_total: int = 0


class _Offer:
    """The credits of a ledger that its waits can use, as the waits go by."""

    def __init__(self, credits: list[tuple[int, Credit]]) -> None:
        self._coming = collections.deque(credits)
        self.by_sender: dict[int, list[Credit]] = {}
        self.total = 0
        self.statistics: OrderStatistics | None = None

    def advance(self, position: int) -> None:
        while self._coming and self._coming[0][0] < position:
            _, credit = self._coming.popleft()
            self.by_sender.setdefault(credit.core, []).append(credit)
            self.total += credit.amount
            self.statistics = None

    def dispensable(self, spare: int) -> list[Credit]:
        """Each sender's latest credits, up to the first that the wait cannot do without."""
        chosen = []
        for credits in self.by_sender.values():
            total = 0
            for credit in reversed(credits):
                chosen.append(credit)
                if (total := total + credit.amount) > spare:
                    break
        return chosen


class Ordering:
    """Attributes:
    copies: The DMAs that can race, in each core's order.
    ledgers: By semaphore.
    """

    def __init__(self, record: Record) -> None:
        self.record = record
        self.ledgers: dict[int, Ledger] = {}
        self.copies: list[Stamp] = []
        self._meetings: dict[int, dict[int, int]] = collections.defaultdict(dict)
        self._syncs: list[list[_Sync]] = [[] for _ in record.cores]
        self._read_record()
        self._marks = [[sync.position for sync in syncs] for syncs in self._syncs]
        start = Clock.start(len(record.cores))
        self._clocks = [[start] * (len(syncs) + 1) for syncs in self._syncs]
        self._met: dict[int, Clock] = {}
        order = self._replay()
        if any(ledger.has_several_senders and ledger.waits for ledger in self.ledgers.values()):
            while self._lower(order):
                pass

    def before(self, stamps: Iterable[Stamp], core: int, position: int) -> bool:
        """Whether any of `stamps` must happen before a core's event."""
        for other, earlier in stamps:
            if other == core:
                if earlier < position:
                    return True
            elif self.clock(core, position)[other] >= earlier:
                return True
        return False

    def clock(self, core: int, position: int) -> Clock:
        return self._clocks[core][bisect.bisect_right(self._marks[core], position)]

    def first_after(self, stamp: Stamp, core: int) -> int | None:
        """The position from which a core's events must follow another event."""
        other, position = stamp
        if other == core:
            return position
        clocks = self._clocks[core]
        n = bisect.bisect_left(clocks, position, key=lambda clock: clock[other])
        return self._marks[core][n - 1] if n < len(clocks) else None

    def offered(self, ledger: Ledger) -> list[tuple[int, Credit]]:
        """Each credit, in order of the last event of the waiting core that must come before it."""
        own = ledger.core
        afters = [
            (credit.position if credit.core == own else self.clock(*credit[:2])[own], credit)
            for credit in ledger.credits
        ]
        return sorted(afters) if ledger.has_several_senders else afters

    def _ledger(self, semaphore: int) -> Ledger:
        if semaphore not in self.ledgers:
            self.ledgers[semaphore] = Ledger(self.record.semaphores[semaphore].core)
        return self.ledgers[semaphore]

    def _read_record(self) -> None:
        record = self.record
        shared = [buffer.shared for buffer in record.buffers]
        for core, log in enumerate(record.cores):
            for position, event in enumerate(log.events):
                if type(event) is Wait:
                    ledger = self._ledger(event.semaphore)
                    ledger.waits.append((position, ledger.taken + event.amount))
                    ledger.taken += event.taken
                elif type(event) is Copy or type(event) is Signal:
                    if type(event) is Copy:
                        if not (
                            event.size_bytes and (shared[event.source] or shared[event.target])
                        ):
                            continue
                        self.copies.append((core, position))
                    for semaphore, amount in event.credits(record.semaphores):
                        if amount:
                            self._ledger(semaphore).credits.append(Credit(core, position, amount))
                elif type(event) is Meet:
                    self._meetings[event.meeting][core] = position
                    self._syncs[core].append(_Sync(position, None, 0, event))
        for ledger in self.ledgers.values():
            if not ledger.is_local:
                waits = (_Sync(position, ledger, need) for position, need in ledger.waits)
                self._syncs[ledger.core] += (sync for sync in waits if sync.need > 0)
        for syncs in self._syncs:
            syncs.sort(key=lambda sync: sync.position)

    def _stamped(self, core: int, position: int) -> Stamped:
        return self.clock(core, position), core, position

    def _after_credits(self, clock: Clock, credits: Iterable[Credit]) -> Clock:
        for core, position, _ in credits:
            if clock[core] < position:
                clock = clock.joined(self.clock(core, position), (core, position))
        return clock

    def _after_meeting(self, clock: Clock, meet: Meet, fresh: dict[int, Clock]) -> Clock:
        positions = self._meetings[meet.meeting]
        if meet.follows is not None:
            cores = (core for core in meet.follows if core in positions)
            return self._after_credits(clock, (Credit(c, positions[c] - 1, 0) for c in cores))
        if meet.meeting not in fresh:
            known = latest([self._stamped(core, at - 1) for core, at in positions.items()])
            earlier = self._met.get(meet.meeting)  # Kept if equal, so that floors stay shared.
            known = earlier if earlier and earlier.equals(known) else known
            fresh[meet.meeting] = self._met[meet.meeting] = known
        return fresh[meet.meeting]

    def _replay(self) -> list[tuple[int, int]]:
        """Finds clocks that hold for one possible order, and gives that order."""
        arrivals: dict[Ledger, _Arrivals] = collections.defaultdict(_Arrivals)
        giving: list[list[tuple[Credit, Ledger]]] = [[] for _ in self._syncs]
        for ledger in self.ledgers.values():
            for credit in () if ledger.is_local else ledger.credits:
                giving[credit.core].append((credit, ledger))
        for credits in giving:
            credits.sort(key=lambda entry: -entry[0].position)
        present: dict[int, set[int]] = collections.defaultdict(set)
        queue = collections.OrderedDict.fromkeys(
            n for n, s in enumerate(self._syncs) if s or giving[n]
        )
        passed, order, fresh = [0] * len(giving), [], dict[int, Clock]()
        while queue:
            core = queue.popitem(last=False)[0]
            syncs, clocks, credits = self._syncs[core], self._clocks[core], giving[core]
            for n in itertools.count(passed[core]):
                while credits and (n == len(syncs) or credits[-1][0].position < syncs[n].position):
                    credit, ledger = credits.pop()
                    arrivals[ledger].credits.append(credit)
                    arrivals[ledger].total += credit.amount
                    queue[ledger.core] = None
                if n == len(syncs):
                    break
                _, waited, need, meet = syncs[n]
                if meet is not None:
                    members, come = self._meetings[meet.meeting], present[meet.meeting]
                    if core not in come:
                        come.add(core)
                        queue.update(dict.fromkeys(members if len(come) == len(members) else ()))
                    if len(come) < len(members):
                        break
                    clocks[n + 1] = self._after_meeting(clocks[n], meet, fresh)
                elif waited is None or (arrived := arrivals[waited]).total < need:
                    break
                else:
                    first = arrived.used
                    while arrived.used_total < need:
                        arrived.used_total += arrived.credits[arrived.used].amount
                        arrived.used += 1
                    clocks[n + 1] = self._after_credits(
                        clocks[n], arrived.credits[first : arrived.used]
                    )
                order.append((core, n))
                passed[core] = n + 1
        return order

    def _after_wait(self, clock: Clock, sync: _Sync, offer: _Offer) -> Clock:
        offer.advance(sync.position)
        spare = offer.total - sync.need
        if offer.statistics is None:
            credits = offer.dispensable(spare)
            if len(offer.by_sender) == 1:
                return self._after_credits(clock, credits[-1:])
            if all(credit.amount > spare for credit in credits):
                return self._after_credits(clock, credits)
            stamped = [self._stamped(core, position) for core, position, _ in credits]
            offer.statistics = OrderStatistics(stamped, [credit.amount for credit in credits])
            clock = clock.joined(offer.statistics.common)
        return clock.raised(offer.statistics.further(spare))

    def _lower(self, order: list[tuple[int, int]]) -> bool:
        """Lets each wait take account of every credit that it could use. Says if any changed."""
        offers: dict[Ledger, _Offer] = {}
        changed, fresh = False, dict[int, Clock]()
        for core, n in order:
            sync, clocks = self._syncs[core][n], self._clocks[core]
            if sync.meet is not None:
                clock = self._after_meeting(clocks[n], sync.meet, fresh)
            else:
                assert sync.ledger is not None
                if sync.ledger not in offers:
                    offers[sync.ledger] = _Offer(self.offered(sync.ledger))
                clock = self._after_wait(clocks[n], sync, offers[sync.ledger])
            if clock is not clocks[n + 1]:
                changed = changed or not clock.equals(clocks[n + 1])
                clocks[n + 1] = clock
        return changed
