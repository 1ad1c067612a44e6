"""DMAs that move as late as they may: only when no core can go on without them."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from pallas_lab.record.run_record import Move
from pallas_lab.record.storage import dma_credit
from pallas_lab.simulator.buffers import Semaphore
from pallas_lab.simulator.parts import Part
from pallas_lab.simulator.scheduler import ForCount, Scheduler


@dataclasses.dataclass(eq=False)
class LateCopy:
    """Attributes:
    values: What has been read of the source, flat.
    read_bytes, written_bytes: How far it has come at each end.
    start: The part of the way through at which it begins, and comes round to again.
    """

    source: Part
    target: Part
    size_bytes: int
    sent: Semaphore | None
    received: Semaphore | None
    adds: bool
    values: np.ndarray | None = None
    read_bytes: int = 0
    written_bytes: int = 0
    start: float = 0.0
    number: int = 0
    on_landing: Callable[[], object] = bool

    def elements(self, count: int, first_bytes: int, last_bytes: int) -> np.ndarray:
        first, last = (count * n // self.size_bytes for n in (first_bytes, last_bytes))
        return (np.arange(first, last) + int(self.start * count)) % count


class _Step(NamedTuple):
    """A way to end a wait: move a copy on by `size_bytes`, at its source or at its target."""

    size_bytes: int
    writes: bool
    copy: LateCopy


class LateCopies:
    def __init__(self, scheduler: Scheduler, seed: int | None) -> None:
        """With a seed, a DMA does not move its bytes from first to last."""
        self._scheduler, self._pending = scheduler, list[LateCopy]()
        self._random = None if seed is None else random.Random(seed)
        self._numbers = itertools.count()
        scheduler.on_idle = self._advance

    def add(self, copy: LateCopy, *, reads_at_once: bool) -> None:
        copy.start = self._random.random() if self._random else 0.0
        copy.number = next(self._numbers)
        self._pending.append(copy)
        if reads_at_once:
            self._read(copy, copy.size_bytes)

    def _steps(self) -> Iterator[_Step]:
        for wait in self._scheduler.waiting.values():
            for copy in self._pending if isinstance(wait, ForCount) else ():
                assert isinstance(wait, ForCount)
                is_dma = wait.semaphore.var.semaphore == "dma"
                lacking = wait.amount - wait.semaphore.value if is_dma else copy.size_bytes
                if copy.sent is wait.semaphore and copy.read_bytes < copy.size_bytes:
                    yield _Step(min(lacking, copy.size_bytes - copy.read_bytes), False, copy)
                if copy.received is wait.semaphore:
                    yield _Step(min(lacking, copy.size_bytes - copy.written_bytes), True, copy)

    def _advance(self) -> bool:
        """Moves the fewest bytes that help some wait. If none would, the rest arrive."""
        step = min(self._steps(), key=lambda step: step[:2], default=None)
        for size_bytes, writes, copy in (
            [step]
            if step
            else [(one.size_bytes - one.written_bytes, True, one) for one in self._pending]
        ):
            if writes:
                self._write(copy, copy.written_bytes + size_bytes)
            else:
                self._read(copy, copy.read_bytes + size_bytes)
            record = self._scheduler.record
            after = sum(len(log.events) for log in record.cores)
            record.moves.append(Move(copy.number, after, copy.read_bytes, copy.written_bytes))
        return step is not None

    def _credit(self, semaphore: Semaphore | None, size_bytes: int) -> None:
        if semaphore is not None:
            semaphore.value += dma_credit(semaphore.var, size_bytes)
            if semaphore.waiter is not None:
                self._scheduler.wake(semaphore)

    def _read(self, copy: LateCopy, end_bytes: int) -> None:
        if end_bytes <= copy.read_bytes:
            return
        if copy.source.buffer.data is not None:
            present = np.array(copy.source.peek()).reshape(-1)
            if copy.values is not None:
                done = copy.elements(present.size, 0, copy.read_bytes)
                present[done] = copy.values[done]
            copy.values = present
        self._credit(copy.sent, end_bytes - copy.read_bytes)
        copy.read_bytes = end_bytes

    def _write(self, copy: LateCopy, end_bytes: int) -> None:
        self._read(copy, end_bytes)
        if copy.values is not None and copy.target.buffer.data is not None:
            present = np.array(copy.target.peek(), order="C")
            moved = np.zeros_like(present) if copy.adds else present
            part = copy.elements(moved.size, copy.written_bytes, end_bytes)
            moved.reshape(-1)[part] = copy.values[part]
            (copy.target.add if copy.adds else copy.target.put)(moved)
        self._credit(copy.received, end_bytes - copy.written_bytes)
        copy.written_bytes = end_bytes
        if end_bytes == copy.size_bytes:
            self._pending.remove(copy)
            copy.on_landing()
