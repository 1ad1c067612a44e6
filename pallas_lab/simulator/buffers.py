"""Buffers and semaphores during a run, and which of a buffer's elements have been written."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from pallas_lab.program.ir import Scope, Var
from pallas_lab.record import regions
from pallas_lab.record.regions import Box, Region
from pallas_lab.record.storage import BufferInfo, CallId, SemaphoreInfo


class Semaphore:
    """Counts bytes or signals. Only its own core waits on it."""

    __slots__ = ("core", "id", "origin", "position", "value", "var", "waiter")

    def __init__(self, number: int, var: Var, position: int, core: int) -> None:
        self.id, self.var, self.position, self.core = number, var, position, core
        self.value = 0
        self.origin: CallId | None = None
        self.waiter: Hashable = None

    def info(self) -> SemaphoreInfo:
        return SemaphoreInfo(self.var, self.position, self.core, self.value, self.origin)


class Buffer:
    """An array, or an array of semaphores. `BufferInfo` describes most of its attributes.

    Attributes:
      key: The same for the same allocation on every core.
      data: None once released, or if its values are not computed.
      written: Regions known to be written, or None if all of it is.
      is_visited: Another core has addressed it.
    """

    __slots__ = (
        *("id", "key", "var", "core", "scope", "given", "shared", "is_visited", "whole", "origin"),
        *("data", "semaphores", "written", "_mask", "_unmasked"),
    )

    def __init__(self, number: int, key: Hashable, var: Var, core: int, scope: Scope) -> None:
        self.id, self.key, self.var, self.core, self.scope = number, key, var, core, scope
        self.shared = self.given = self.is_visited = False
        self.whole = regions.whole(var.shape)
        self.origin: CallId | None = None
        self.data: Any = None
        self.semaphores: list[Semaphore] = []
        self.written: set[Region] | None = None
        self._mask: np.ndarray | None = None
        self._unmasked: list[Region] = []

    def info(self) -> BufferInfo:
        return BufferInfo(self.var, self.core, self.scope, self.given, self.shared, self.origin)

    def replace(self, data: Any) -> None:
        """Gives it an array in which every element counts as written."""
        self.data, self.written, self._mask = data, None, None

    def release(self) -> None:
        self.replace(None)

    def forget(self) -> None:
        """Marks every element as unwritten."""
        self.written, self._mask, self._unmasked = set(), None, []

    def forget_slot(self, slot: int) -> None:
        """Marks `buffer[slot]` as unwritten."""
        if self.written is None:
            self.forget()
            self._mask = np.ones(self.var.shape, bool)
        assert self.written is not None
        in_slots = [box for box in self.written if isinstance(box, tuple) and box[1] - box[0] == 1]
        if self._mask is not None or len(in_slots) < len(self.written):
            self.written_mask()[slot] = False
            self.written.clear()
        else:
            self._unmasked = [box for box in in_slots if box[0] != slot]
            self.written = set(self._unmasked)

    def cover(self, region: Region) -> None:
        """Marks a region as written."""
        if self.written is not None and region not in self.written:
            if region == self.whole:
                self.written = self._mask = None
            else:
                self.written.add(region)
                self._unmasked.append(region)

    def written_mask(self) -> np.ndarray:
        if self._mask is None:
            self._mask = np.zeros(self.var.shape, bool)
        while self._unmasked:
            array, index = regions.within(self._mask, self._unmasked.pop())
            array[index] = True
        return self._mask

    def unwritten_in(self, region: Region) -> Box | None:
        """A box around the region's unwritten elements, or None if it has none."""
        if self.written is None or region in self.written or not math.prod(self.var.shape):
            return None
        mask, index = regions.within(self.written_mask(), region)
        written = mask[index]
        if written.all():
            self.written.add(region)
            return None
        if not isinstance(region, tuple):
            return region.bounds
        box: list[int] = []
        for axis, start in enumerate(region[::2]):
            gaps = np.flatnonzero(~written.all(tuple(n for n in range(written.ndim) if n != axis)))
            box += [start + int(gaps[0]), start + int(gaps[-1]) + 1]
        return tuple(box)
