"""The output blocks that a core's pipelines have left, which are never loaded again."""

from collections.abc import Hashable

from pallas_lab.record import regions
from pallas_lab.record.faults import Fault
from pallas_lab.record.regions import Region
from pallas_lab.record.run_record import Moment
from pallas_lab.simulator.buffers import Buffer
from pallas_lab.simulator.core import Core


class LeftBlocks(dict[tuple[Hashable, Buffer], set[Region]]):
    """By pipeline and output array."""


def leave_block(core: Core, site: int, pipeline: Hashable, array: Buffer, region: Region) -> None:
    """Follows a write-back. Reports a block that was left before, unless it is empty."""
    left = core.unit(LeftBlocks).setdefault((pipeline, array), set())
    if region in left and regions.intersection(region, region) is not None:
        message = f"the block {array.info().describe(region)} is written back, then entered again"
        hint = (
            "An output block is never loaded again, so it loses what it held. Order the grid "
            "so that the steps of one block are consecutive: a reduction's axis goes last."
        )
        at = Moment(core.number, len(core.events) - 1)
        core.report(Fault("output-revisit", site, message, hint), at)
    left.add(region)


def end_pipeline(core: Core, buffer: Buffer) -> None:
    """The next `emit_pipeline` may write the same blocks, even from the same slots."""
    left = core.unit(LeftBlocks)
    for key in [key for key in left if buffer in key]:
        del left[key]
