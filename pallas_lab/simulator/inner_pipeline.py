"""The copies of `emit_pipeline`, whose slots turn to garbage as the grid pipeline's do."""

from pallas_lab.record import regions
from pallas_lab.record.events import Clear
from pallas_lab.simulator import windows
from pallas_lab.simulator.buffers import Buffer
from pallas_lab.simulator.core import Core
from pallas_lab.simulator.output_blocks import leave_block
from pallas_lab.simulator.parts import Part
from pallas_lab.simulator.windows import Steps, Window


def clear_slot(core: Core, site: int, slots: Buffer, slot: int) -> None:
    if slots.data is not None:
        slots.data[slot] = core.world.memory.garbage_for(slots.var, slots.core, rows=True)
    if core.world.mode.arithmetic:
        slots.forget_slot(slot)
        core.record(Clear(site, slots.id, (slot, slot + 1, *slots.whole[2:])))


def after_write_back(core: Core, site: int, source: Part, target: Part) -> None:
    slots, taken = source.buffer, regions.bounds(source.region)
    leave_block(core, site, slots, target.buffer, target.region)
    is_one_slot = taken[1] - taken[0] == 1 < slots.var.shape[0]
    if is_one_slot or len(taken) > len(regions.bounds(target.region)):
        clear_slot(core, site, slots, taken[0])


def block_windows(
    core: Core, site: int, array: Buffer, block: Steps, slots: Buffer, slot: Steps, is_fetch: bool
) -> tuple[Window, Window, float]:
    """A block's source and target, cut down to the array where an edge block overhangs it.

    Also gives the ratio of the bytes that the DMA counts to those that are left.
    """
    ratio = 1.0
    if block and slot and block[-1][0] == slot[-1][0] == "index":
        shape = windows.window(core, site, array, block[:-1]).shape
        dims, other = list(block[-1][1]), list(slot[-1][1])
        axes = [[n for n, dim in enumerate(end) if isinstance(dim, tuple)] for end in (dims, other)]
        for axis, twin in zip(reversed(axes[0]), reversed(axes[1]), strict=False):
            start, size, stride = dims[axis]
            if 0 < (left := shape[axis] - start) < size:
                dims[axis], other[twin] = (start, left, stride), (other[twin][0], left, 1)
                ratio *= size / left
        block, slot = (*block[:-1], ("index", tuple(dims))), (*slot[:-1], ("index", tuple(other)))
    outer, inner = windows.window(core, site, array, block), windows.window(core, site, slots, slot)
    if not is_fetch:
        return inner, outer, ratio
    if slot and isinstance(number := slot[0][1][0], int):
        clear_slot(core, site, slots, number)
    return outer, inner, ratio
