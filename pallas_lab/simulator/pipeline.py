"""The grid pipeline: the DMAs that bring each operand's blocks in and out."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pallas_lab.primitives import events
from pallas_lab.primitives.faults import Fault
from pallas_lab.program.ir import Operand, Var, bits
from pallas_lab.simulator import regions
from pallas_lab.simulator.memory import Buffer

if TYPE_CHECKING:
    from pallas_lab.simulator.core import Core

Index = tuple[int, ...]
_REMEMBERED_BLOCKS = 1 << 13


class Stream:
    """One operand's buffers on one core.

    Attributes:
      slot: The buffer that the kernel sees in the current step.
      ahead: How many steps early a block is fetched.
    """

    def __init__(
        self, core: "Core", operand: Operand, array: Buffer, sites: tuple[int, int], stored: bool
    ) -> None:
        assert operand.tiling is not None
        self._core, self._array, self._tiling = core, array, operand.tiling
        self._copy_site, self._wait_site = sites
        self._ref, self.is_output = operand.ref, operand.is_output
        count = 1 if operand.tiling.whole else operand.tiling.buffer_count
        self.ahead = count - 1
        self._lends = not (stored or operand.is_output or array.shared)
        key = core.call, operand.ref.number
        self._slots = [core.buffer((*key, n), operand.ref) for n in range(count)]
        counter = Var((count,), None, "semaphore", "dma", f"{operand.ref.name} pipeline")
        self._semaphores = core.buffer((*key, "semaphores"), counter).data
        self._due: list[Any] = [None] * count  # For each slot, the wait that its DMA still needs.
        self._filled = self._used = -1
        self._whole_slot = regions.whole(operand.ref.shape)
        self._places: dict[Index, tuple[Any, ...]] = {}
        self.slot = self._slots[0]
        sizes, modes = self._tiling.sizes, self._tiling.modes
        self._is_blocked = all(sizes) and not {"element", "bounded"} & set(modes)
        self._axes = list(
            zip(sizes, array.var.shape, (m == "squeezed" for m in modes), strict=False)
        )
        self._block_bytes = math.prod(sizes) * bits(operand.ref.dtype) // 8

    def _place(self, index: Index) -> tuple[Any, ...]:
        """A block's region and NumPy index in the array and in its slot, and its size in bytes."""
        if len(self._places) > _REMEMBERED_BLOCKS:
            self._places.clear()
        place = self._places[index] = self._inner_place(index) or self._any_place(index)
        return place

    def _inner_place(self, index: Index) -> tuple[Any, ...] | None:
        """The usual case: a whole block inside the array."""
        if not self._is_blocked:
            return None
        outer: list[int] = []
        taken: list[Any] = []
        for at, (size, extent, squeezed) in zip(index, self._axes, strict=True):
            low = at * size
            if low < 0 or low + size > extent:
                return None
            outer += low, low + size
            taken.append(low if squeezed else slice(low, low + size))
        return tuple(outer), (*taken, ...), self._whole_slot, self._block_bytes

    def _any_place(self, index: Index) -> tuple[Any, ...]:
        tiling, shape = self._tiling, self._array.var.shape
        lengths = iter(index[len(shape) :])
        outer: list[int] = []
        inner: list[int] = []
        taken: list[Any] = []
        for at, size, mode, (before, after), extent in zip(
            index, tiling.sizes, tiling.modes, tiling.padding, shape, strict=False
        ):
            start = at - before if mode in ("element", "bounded") else at * size
            length = next(lengths) if mode == "bounded" else size
            if not (-before <= start < extent + after and 0 <= length <= size) and (
                length or mode != "bounded"
            ):
                raise self._outside(index)
            low = min(max(start, 0), extent)
            high = max(low, min(start + length, extent))
            outer += low, high
            taken.append(low if mode == "squeezed" else slice(low, high))
            if mode != "squeezed":
                inner += (low - start, high - start) if high > low else (0, 0)
        size_bytes = (
            math.prod(b - a for a, b in zip(outer[::2], outer[1::2], strict=True))
            * bits(self._ref.dtype)
            // 8
        )
        part = self._whole_slot if tuple(inner) == self._whole_slot else tuple(inner)
        return tuple(outer), (*taken, ...), part, size_bytes

    def _outside(self, index: Index) -> Fault:
        shape, sizes = self._array.var.shape, self._tiling.sizes
        message = (
            f"the index map of {self._ref.name} gives block {list(index)}, outside an array of "
            f"shape {list(shape)} in blocks of {list(sizes)}"
        )
        hint = (
            "An index map returns block indices, not element offsets, in the order of the "
            "array's axes."
        )
        return Fault("out-of-bounds", self._copy_site, message, hint)

    def _started(self, number: int, event: tuple[Any, ...]) -> None:
        self._core.record(event)
        self._due[number] = events.WAIT, self._wait_site, event[8], event[6], event[6]

    def _wait(self, number: int) -> None:
        if self._due[number] is not None:
            self._core.record(self._due[number])
            self._due[number] = None

    def _clear(self, slot: Buffer) -> None:
        if self._core.machine.fill(slot):
            self._core.record((events.CLEAR, self._copy_site, slot, self._whole_slot))

    def fetch(self, index: Index, step: Index) -> None:
        """Starts to load the block of a grid step that may lie ahead."""
        number = self._filled = (self._filled + 1) % len(self._slots)
        try:
            self._load(number, index)
        except Fault as fault:
            fault.step = step
            raise

    def _load(self, number: int, index: Index) -> None:
        region, taken, part, size_bytes = self._places.get(index) or self._place(index)
        slot, array = self._slots[number], self._array
        if slot.data is not None:
            if part is not self._whole_slot:
                self._clear(slot)
                slot.data[regions.index(part)] = array.data[taken]
                if slot.written is not None:
                    slot.cover(part)
            else:
                slot.data = array.data[taken] if self._lends else array.data[taken].copy()
                slot.written = None
        self._started(
            number,
            (
                events.COPY,
                self._copy_site,
                array,
                region,
                slot,
                part,
                size_bytes,
                None,
                self._semaphores[number],
            ),
        )

    def advance(self, index: Index) -> None:
        """Moves on to the slot of the next block, once its DMA is done."""
        number = self._used = (self._used + 1) % len(self._slots)
        self.slot = self._slots[number]
        self._wait(number)
        if self.is_output and self._tiling.reloads:
            region = (self._places.get(index) or self._place(index))[0]
            if (self, region) in self._core.written_back:
                self.drain()
                self.preload(index)

    def preload(self, index: Index) -> None:
        """Fills the current output slot from the array."""
        self._load(max(self._used, 0), index)
        self._wait(max(self._used, 0))

    def write_back(self, index: Index) -> None:
        region, filled, part, size_bytes = self._places.get(index) or self._place(index)
        core, slot, array = self._core, self.slot, self._array
        if slot.written is not None:
            core.touch(self._copy_site, slot, part, "output")
        if array.data is not None:
            array.data[filled] = slot.data[regions.index(part)]
        if array.written is not None:
            array.cover(region)
        self._started(
            self._used,
            (
                events.COPY,
                self._copy_site,
                slot,
                part,
                array,
                region,
                size_bytes,
                None,
                self._semaphores[self._used],
            ),
        )
        if self._tiling.reloads:
            core.written_back.add((self, region))
        elif not self._tiling.whole:
            core.leave_block(self._copy_site, self, array, region)
            self._clear(slot)

    def drain(self) -> None:
        for number in range(len(self._slots)):
            self._wait(number)

    def slots(self) -> Iterator[Buffer]:
        return iter(self._slots)
