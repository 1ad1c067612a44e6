"""What the record says of buffers and semaphores."""

import msgspec

from pallas_lab.program.ir import Scope, Var
from pallas_lab.record import regions
from pallas_lab.record.regions import Region
from pallas_lab.text import slice_text

CallId = tuple[int, int]
"""A kernel call's site and how often it has run, which is the same on every device."""


class BufferInfo(msgspec.Struct, frozen=True, gc=False):
    """Attributes:
    core: The core that holds it, or the first of those that share it.
    given: It began with values, as an operand does, and not with garbage.
    shared: Something other than its own core or grid pipeline reaches it, so it can race.
    origin: The kernel call that returned it with DMAs or signals still to come, if one did.
    """

    var: Var
    core: int
    scope: Scope
    given: bool
    shared: bool
    origin: CallId | None

    def describe(self, region: Region) -> str:
        return self.var.name + slice_text(regions.bounds(region), self.var.shape)


class SemaphoreInfo(msgspec.Struct, frozen=True, gc=False):
    """Attributes:
    position: In its flattened array.
    core: The only one that waits on it.
    left: Its count when the run ended.
    origin: As for a buffer.
    """

    var: Var
    position: int
    core: int
    left: int
    origin: CallId | None

    @property
    def kind(self) -> str:
        """`dma`, `regular` or `barrier`."""
        return self.var.semaphore or ""

    @property
    def name(self) -> str:
        index, rest = [], self.position
        for size in reversed(self.var.shape):
            rest, at = divmod(rest, size)
            index.append(str(at))
        return self.var.name + (f"[{', '.join(reversed(index))}]" if index else "")

    def credit(self, size_bytes: int) -> int:
        return dma_credit(self.var, size_bytes)


def dma_credit(semaphore: Var, size_bytes: int) -> int:
    """What a DMA adds. A regular semaphore gets one signal from a copy that is not empty."""
    return size_bytes if semaphore.semaphore == "dma" else min(size_bytes, 1)
