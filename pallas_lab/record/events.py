"""The events that a core records, and what each reads, writes and credits.

An event names buffers, semaphores, meetings and its site by their positions in the record's lists.
"""

import enum
from collections.abc import Sequence

import msgspec

from pallas_lab.record.regions import Region
from pallas_lab.record.storage import CallId, SemaphoreInfo


class Use(enum.IntEnum):
    """How an event uses memory. A DMA's use lasts until it is awaited."""

    LOAD = 0
    STORE = 1
    ADD = 2
    FREE = 3
    DMA_READ = 4
    DMA_WRITE = 5
    DMA_ADD = 6


WRITES = frozenset(Use) - {Use.LOAD, Use.DMA_READ}
BY_DMA = frozenset({Use.DMA_READ, Use.DMA_WRITE, Use.DMA_ADD})
ATOMIC = frozenset({Use.ADD, Use.DMA_ADD})

Uses = tuple[tuple[int, Region, Use], ...]
Credits = tuple[tuple[int, int], ...]


class Event(msgspec.Struct, frozen=True, gc=False):
    site: int

    def uses(self) -> Uses:
        """Each buffer that it reads or writes, with the region and the way."""
        return ()

    def credits(self, semaphores: Sequence[SemaphoreInfo]) -> Credits:
        """Each semaphore that it adds to, with the amount."""
        return ()


class Work(Event, frozen=True):
    """Carries the time of the arithmetic before it."""


class OnRegion(Event, frozen=True):
    buffer: int
    region: Region


class Load(OnRegion, frozen=True):
    def uses(self) -> Uses:
        return ((self.buffer, self.region, Use.LOAD),)


class Store(OnRegion, frozen=True):
    def uses(self) -> Uses:
        return ((self.buffer, self.region, Use.STORE),)


class Add(OnRegion, frozen=True):
    """An atomic addition."""

    def uses(self) -> Uses:
        return ((self.buffer, self.region, Use.ADD),)


class Clear(OnRegion, frozen=True):
    """A pipeline's slot holds garbage again."""


class Open(Event, frozen=True):
    """The scope of a buffer that other cores write to begins."""

    buffer: int


class Free(OnRegion, frozen=True):
    """A buffer's scope ends."""

    def uses(self) -> Uses:
        return ((self.buffer, self.region, Use.FREE),)


class Copy(Event, frozen=True):
    """A DMA starts.

    Attributes:
      sent, received: The semaphores that say that the source is read and the target written.
      adds: It adds to the target atomically.
      ids: For an indirect copy, the buffer and region that list its rows.
    """

    source: int
    source_region: Region
    target: int
    target_region: Region
    size_bytes: int
    sent: int | None
    received: int | None
    adds: bool = False
    ids: tuple[int, Region] | None = None

    def uses(self) -> Uses:
        if not self.size_bytes:
            return ()
        read = self.source, self.source_region, Use.DMA_READ
        written = self.target, self.target_region, Use.DMA_ADD if self.adds else Use.DMA_WRITE
        return (read, written) if self.ids is None else (read, written, (*self.ids, Use.DMA_READ))

    def credits(self, semaphores: Sequence[SemaphoreInfo]) -> Credits:
        given: Credits = ()
        for semaphore in (self.sent, self.received):
            if semaphore is not None:
                given += ((semaphore, semaphores[semaphore].credit(self.size_bytes)),)
        return given


class Signal(Event, frozen=True):
    semaphore: int
    amount: int

    def credits(self, semaphores: Sequence[SemaphoreInfo]) -> Credits:
        return ((self.semaphore, self.amount),)


class Wait(Event, frozen=True):
    """Goes on once the semaphore holds `amount`, and then takes `taken` off."""

    semaphore: int
    amount: int
    taken: int


class Meet(Event, frozen=True):
    """`follows` are the cores that this one waits for, or None for all of the meeting's."""

    meeting: int
    follows: tuple[int, ...] | None = None


class Enter(Event, frozen=True):
    call: CallId


class Exit(Event, frozen=True):
    call: CallId


class Step(Event, frozen=True):
    """A grid step begins."""

    index: tuple[int, ...]


class Turn(Event, frozen=True):
    """An iteration of a `parallel_loop` begins; with no index, the loop has ended."""

    index: int | None


class Note(Event, frozen=True):
    text: str


class Delay(Event, frozen=True):
    duration_ns: int
