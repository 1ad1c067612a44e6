"""DMAs that move as late as they may: only when no core can go on without them."""

import dataclasses
import random

import numpy as np

from pallas_lab.record.storage import dma_credit
from pallas_lab.simulator.buffers import Semaphore
from pallas_lab.simulator.parts import Part
from pallas_lab.simulator.scheduler import ForCount, Scheduler


@dataclasses.dataclass(eq=False)
class LateCopy:
    """Attributes:
    values: What has been read of the source, flat.
    read_bytes, written_bytes: How far it has come at each end.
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


class LateCopies:
    def __init__(self, scheduler: Scheduler, seed: int | None) -> None:
        self._scheduler, self._pending = scheduler, list[LateCopy]()
        self._random = random.Random(seed)
        scheduler.on_idle = self._advance

    def add(self, copy: LateCopy, *, reads_at_once: bool) -> None:
        self._pending.append(copy)
        if reads_at_once:
            self._read(copy, copy.size_bytes)

    def _advance(self) -> bool:
        """Moves the fewest bytes that end some wait. If no core waits, the rest arrive."""
        waits = [r for r in self._scheduler.waiting.values() if isinstance(r, ForCount)]
        self._random.shuffle(waits)
        self._random.shuffle(self._pending)
        for wait in waits:
            lacking, semaphore = wait.amount - wait.semaphore.value, wait.semaphore
            is_dma = semaphore.var.semaphore == "dma"
            for copy in self._pending:
                step_bytes = lacking if is_dma else copy.size_bytes
                if copy.sent is semaphore and copy.read_bytes < copy.size_bytes:
                    self._read(copy, min(copy.read_bytes + step_bytes, copy.size_bytes))
                    return True
                if copy.received is semaphore:
                    self._write(copy, min(copy.written_bytes + step_bytes, copy.size_bytes))
                    return True
        for copy in list(self._pending):
            self._write(copy, copy.size_bytes)
        return False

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
            done = present.size * copy.read_bytes // copy.size_bytes
            if copy.values is not None:
                present[:done] = copy.values[:done]
            copy.values = present
        self._credit(copy.sent, end_bytes - copy.read_bytes)
        copy.read_bytes = end_bytes

    def _write(self, copy: LateCopy, end_bytes: int) -> None:
        self._read(copy, end_bytes)
        if copy.values is not None and copy.target.buffer.data is not None:
            present = np.array(copy.target.peek())
            first, last = (
                copy.values.size * n // copy.size_bytes for n in (copy.written_bytes, end_bytes)
            )
            part, values = present.reshape(-1)[first:last], copy.values[first:last]
            part[...] = part + values if copy.adds else values
            copy.target.put(present)
        self._credit(copy.received, end_bytes - copy.written_bytes)
        copy.written_bytes = end_bytes
        if end_bytes == copy.size_bytes:
            self._pending.remove(copy)
