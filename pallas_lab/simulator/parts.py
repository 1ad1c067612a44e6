"""The parts of buffers that a DMA reads and writes."""

import collections
from typing import Any, Protocol

import msgspec
import numpy as np

from pallas_lab.record.regions import Box, Region
from pallas_lab.simulator.buffers import Buffer


class Part(Protocol):
    @property
    def buffer(self) -> Buffer: ...

    @property
    def region(self) -> Region: ...

    def peek(self) -> np.ndarray:
        """Its values, which may be a view of the buffer."""

    def put(self, values: np.ndarray) -> None:
        """Stores as many values as it has elements, and marks them as written."""

    def add(self, values: np.ndarray) -> None: ...


class Slice(msgspec.Struct, gc=False):
    """A plain slice, with its NumPy index."""

    buffer: Buffer
    region: Box
    index: Any

    def peek(self) -> np.ndarray:
        return self.buffer.data[self.index]

    def put(self, values: np.ndarray) -> None:
        self.buffer.data[self.index] = values
        self.buffer.cover(self.region)

    def add(self, values: np.ndarray) -> None:
        self.put(self.peek() + values)


class Slot(msgspec.Struct, gc=False):
    """A whole buffer of the grid pipeline. If nothing writes to either, it borrows its source."""

    buffer: Buffer
    region: Box
    borrows: bool

    def peek(self) -> np.ndarray:
        return self.buffer.data

    def put(self, values: np.ndarray) -> None:
        self.buffer.replace(values if self.borrows else values.copy())

    def add(self, values: np.ndarray) -> None:
        self.put(self.peek() + values)


class Postponed(Slice, gc=False):
    """A slice whose values may not be computed yet. They wait in `queue`, with their place."""

    queue: collections.deque[tuple[Any, Any]]

    def put(self, values: Any) -> None:
        self.queue.append((self.index, values))
        self.buffer.cover(self.region)
