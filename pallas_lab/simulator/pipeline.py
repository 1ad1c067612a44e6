"""The grid pipeline: the DMAs that bring each operand's blocks in and out."""

import collections
import math
from typing import Any, NamedTuple

import msgspec

from pallas_lab.program.ir import Operand, bits
from pallas_lab.record import regions
from pallas_lab.record.events import Clear
from pallas_lab.record.faults import StopError, stop
from pallas_lab.record.regions import Box
from pallas_lab.simulator.background import Later, is_ready, ready
from pallas_lab.simulator.buffers import Buffer
from pallas_lab.simulator.code import Coroutine
from pallas_lab.simulator.core import Core
from pallas_lab.simulator.dma_engine import move
from pallas_lab.simulator.output_blocks import leave_block
from pallas_lab.simulator.parts import Part, Postponed, Slice, Slot

Index = tuple[int, ...]
_REMEMBERED_BLOCKS = 1 << 13


class _Block(NamedTuple):
    """A block's place in the array, and the part of a slot that it fills."""

    outer: Slice
    inner: Box
    size_bytes: int


class Stream:
    """One operand's buffers on one core.

    Attributes:
      slot: The buffer that the kernel sees in the current step.
      ahead: How many steps early a block is fetched.
    """

    def __init__(
        self, core: Core, operand: Operand, array: Buffer, sites: tuple[int, int], stored: bool
    ) -> None:
        assert operand.tiling is not None
        self._core, self._array, self.tiling = core, array, operand.tiling
        self.copy_site, self._wait_site = sites
        self.ref, self.is_output = operand.ref, operand.is_output
        (count,) = operand.semaphores.shape
        self.ahead, plain = count - 1, core.world.mode.plain
        self._borrows = not (stored or operand.is_output or array.shared or plain)
        key = core.device.call, operand.ref.number
        self.slots = [core.buffer((*key, n), operand.ref) for n in range(count)]
        self._semaphores = core.buffer((*key, "semaphores"), operand.semaphores).semaphores
        self._due: list[int | None] = [None] * count  # The bytes of each slot's unawaited DMA.
        self._filled = self._used = -1
        self._blocks: dict[Index, _Block] = {}
        self._left: set[Box] = set()
        self._postponed: collections.deque[tuple[Any, Any]] = collections.deque()
        self.slot = self.slots[0]
        sizes, modes = self.tiling.sizes, self.tiling.modes
        self._is_regular = all(sizes) and not self.tiling.may_overlap and not plain
        self._axes = list(
            zip(sizes, array.var.shape, (m == "squeezed" for m in modes), strict=False)
        )
        self._block_bytes = math.prod(sizes) * bits(operand.ref.dtype) // 8

    def _block(self, index: Index) -> _Block:
        block = self._blocks.get(index)
        if block is None:
            if len(self._blocks) > _REMEMBERED_BLOCKS:
                self._blocks.clear()
            block = self._blocks[index] = self._inner_block(index) or self._any_block(index)
        return block

    def _inner_block(self, index: Index) -> _Block | None:
        """The usual case: a whole block inside the array."""
        if not self._is_regular:
            return None
        outer: list[int] = []
        taken: list[int | slice] = []
        for at, (size, extent, squeezed) in zip(index, self._axes, strict=True):
            low = at * size
            if low < 0 or low + size > extent:
                return None
            outer += low, low + size
            taken.append(low if squeezed else slice(low, low + size))
        part = Slice(self._array, tuple(outer), (*taken, ...))
        return _Block(part, self.slot.whole, self._block_bytes)

    def _any_block(self, index: Index) -> _Block:
        tiling, shape = self.tiling, self._array.var.shape
        lengths = iter(index[len(shape) :])
        outer: list[int] = []
        inner: list[int] = []
        taken: list[int | slice] = []
        for at, size, mode, (before, after), extent in zip(
            index, tiling.sizes, tiling.modes, tiling.padding, shape, strict=False
        ):
            start = at - before if mode in ("element", "bounded") else at * size
            length = next(lengths) if mode == "bounded" else size
            is_inside = -before <= start < extent + after and 0 <= length <= size
            if not is_inside and not (mode == "bounded" and length == 0):
                raise self._outside(index)
            low = min(max(start, 0), extent)
            high = max(low, min(start + length, extent))
            outer += low, high
            taken.append(low if mode == "squeezed" else slice(low, high))
            if mode != "squeezed":
                inner += (low - start, high - start) if high > low else (0, 0)
        size_bytes = math.prod(regions.sizes(tuple(outer))) * bits(self.ref.dtype) // 8
        return _Block(Slice(self._array, tuple(outer), (*taken, ...)), tuple(inner), size_bytes)

    def _outside(self, index: Index) -> StopError:
        shape, sizes = self._array.var.shape, self.tiling.sizes
        message = (
            f"the index map of {self.ref.name} gives block {list(index)}, outside an array of "
            f"shape {list(shape)} in blocks of {list(sizes)}"
        )
        hint = (
            "An index map returns block indices, not element offsets, in the order of the "
            "array's axes."
        )
        return stop("out-of-bounds", self.copy_site, message, hint)

    def _start(self, number: int, source: Part, target: Part, size_bytes: int) -> None:
        move(self._core, self.copy_site, source, target, size_bytes, None, self._semaphores[number])
        self._due[number] = size_bytes

    def _wait(self, number: int) -> Coroutine | tuple[()]:
        if (due := self._due[number]) is None:
            return ()
        self._due[number] = None
        return self._core.wait(self._wait_site, self._semaphores[number], due, due)

    def _clear(self, slot: Buffer) -> None:
        if self._core.world.memory.fill(slot, self.ref):
            self._core.record(Clear(self.copy_site, slot.id, slot.whole))

    def fetch(self, index: Index, step: Index) -> None:
        """Starts to load the block of a grid step that may lie ahead."""
        self._filled = (self._filled + 1) % len(self.slots)
        try:
            self._load(self._filled, index)
        except StopError as stopped:
            raise StopError(msgspec.structs.replace(stopped.fault, step=step)) from None

    def _load(self, number: int, index: Index) -> None:
        (outer, inner, size_bytes), slot = self._block(index), self.slots[number]
        if inner == slot.whole:
            self._start(number, outer, Slot(slot, inner, self._borrows), size_bytes)
        else:
            self._clear(slot)
            self._start(number, outer, Slice(slot, inner, regions.index(inner)), size_bytes)

    def advance(self, index: Index) -> Coroutine | tuple[()]:
        """Moves on to the slot of the next block, once its DMA is done."""
        self._used = (self._used + 1) % len(self.slots)
        self.slot = self.slots[self._used]
        if self._left and self._block(index).outer.region in self._left:
            return self.preload(index)
        return self._wait(self._used)

    def preload(self, index: Index) -> Coroutine:
        """Fills the current output slot from the array."""
        number = max(self._used, 0)
        yield from self._wait(number)
        yield from self.drain()
        self._load(number, index)
        yield from self._wait(number)

    def write_back(self, index: Index) -> None:
        (outer, inner, size_bytes), core, slot = self._block(index), self._core, self.slot
        core.touch(self.copy_site, slot, inner, "output")
        if self._postponed or type(slot.data) is Later:
            outer = Postponed(outer.buffer, outer.region, outer.index, self._postponed)
        self._start(self._used, Slice(slot, inner, regions.index(inner)), outer, size_bytes)
        while self._postponed and is_ready(self._postponed[0][1]):
            self._land()
        if self.tiling.reloads:
            self._left.add(outer.region)
        elif not self.tiling.whole:
            leave_block(core, self.copy_site, self, self._array, outer.region)
            self._clear(slot)

    def _land(self) -> None:
        index, values = self._postponed.popleft()
        self._array.data[index] = ready(values)

    def drain(self) -> Coroutine:
        while self._postponed:
            self._land()
        for number in range(len(self.slots)):
            yield from self._wait(number)
