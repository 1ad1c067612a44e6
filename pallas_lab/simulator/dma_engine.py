"""DMAs. Every one, the grid pipeline's included, goes through `move`."""

import functools
import math

from pallas_lab.program.ir import bits
from pallas_lab.record.events import Copy
from pallas_lab.record.faults import stop
from pallas_lab.record.regions import Region
from pallas_lab.record.storage import dma_credit
from pallas_lab.simulator.buffers import Semaphore
from pallas_lab.simulator.core import Core
from pallas_lab.simulator.late_copies import LateCopy
from pallas_lab.simulator.parts import Part
from pallas_lab.simulator.windows import Window


def move(
    core: Core,
    site: int,
    source: Part,
    target: Part,
    size_bytes: int,
    sent: Semaphore | None,
    received: Semaphore | None,
    adds: bool = False,
    ids: tuple[int, Region] | None = None,
) -> None:
    """Moves the data at once, unless the run asks for it late. The checks allow for any time."""
    world, origin, destination = core.world, source.buffer, target.buffer
    ends = origin.id, source.region, destination.id, target.region
    semaphores = sent and sent.id, received and received.id
    event = Copy(site, *ends, size_bytes, *semaphores, adds, ids)  # type: ignore[arg-type]
    is_late = world.conditions.is_late
    if world.late and is_late and size_bytes and is_late(core.now):
        late = LateCopy(source, target, size_bytes, sent, received, adds)
        if hear := world.conditions.on_landing:
            late.on_landing = functools.partial(hear, core.now, event, world.memory.data_of)
        # A pipeline's slot is cleared as soon as its write-back starts.
        world.late.add(late, reads_at_once=world.record.sites[site].role == "write-back")
    else:
        if destination.data is not None and origin.data is not None:
            (target.add if adds else target.put)(source.peek())
        if sent is not None:
            core.credit(sent, dma_credit(sent.var, size_bytes))
        if received is not None:
            core.credit(received, dma_credit(received.var, size_bytes))
    core.record(event)


def start_copy(
    core: Core,
    site: int,
    source: Part,
    target: Part,
    size_bytes: int,
    sent: Semaphore | None,
    received: Semaphore | None,
    adds: bool = False,
    ids: tuple[int, Region] | None = None,
) -> None:
    """A DMA that the kernel itself starts."""
    source.buffer.shared = target.buffer.shared = True
    if source.buffer.written is not None:
        core.touch(site, source.buffer, source.region, "copy")
    if adds:
        core.touch(site, target.buffer, target.region, "read")
    move(core, site, source, target, size_bytes, sent, received, adds, ids)


def matching_bytes(site: int, source: Window, target: Window) -> int:
    """The size of a DMA between two views, which must agree."""
    if math.prod(source.shape) != math.prod(target.shape) or source.dtype != target.dtype:
        taken, filled = (
            f"{end.dtype.name}{list(end.shape)} of {end.buffer.var.name}"
            for end in (source, target)
        )
        hint = "Give both ends the same shape and dtype."
        raise stop("out-of-bounds", site, f"a DMA copies {taken} into {filled}", hint)
    return math.prod(target.shape) * bits(target.dtype) // 8


class PushStreams:
    """A subcore's push streams that no fence has awaited."""

    due_bytes = 0


def note_push(core: Core, size_bytes: int) -> None:
    core.unit(PushStreams).due_bytes += size_bytes
