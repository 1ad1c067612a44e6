"""Indirect DMAs, the fence of push streams, the subcores' barrier and `parallel_loop`'s turns."""

from pallas_lab.primitives.addressing import steps_of, window_of
from pallas_lab.primitives.emitter import Emitter, rule
from pallas_lab.primitives.semaphores import semaphore_of
from pallas_lab.program.ir import CoreKind, Op
from pallas_lab.record.events import Turn
from pallas_lab.record.run_record import Place
from pallas_lab.simulator.buffers import Semaphore
from pallas_lab.simulator.code import Coroutine
from pallas_lab.simulator.core import Core
from pallas_lab.simulator.dma_engine import PushStreams
from pallas_lab.simulator.indirect_copies import regular, start_indirect
from pallas_lab.simulator.output_blocks import end_pipeline


def fence(core: Core, site: int, semaphore: Semaphore) -> Coroutine:
    """Waits for every push stream of the subcore, whatever the descriptor's size."""
    streams = core.unit(PushStreams)
    due_bytes, streams.due_bytes = streams.due_bytes, 0
    return core.wait(site, semaphore, due_bytes, due_bytes)


def subcore_barrier(core: Core, site: int, count: int) -> Coroutine:
    """Every call is the same barrier, so subcores may meet from different lines."""
    first = core.device.core(Place(CoreKind.VECTOR, 0, core.place.group)).number
    return core.meet(
        site, (core.device.call, first, "subcores"), tuple(range(first, first + count))
    )


@rule("indirect_copy")
def _indirect_copy(code: Emitter, op: Op) -> None:
    code.boundary()
    views, is_gather = op.views, op.params["table"] == "source"
    site = code.site(op, role=op.params["role"])
    received = semaphore_of(code, views["received"], site)
    ends = [views["source"], views["target"]][:: 1 if is_gather else -1]
    table, local = (
        code.call(regular, site, code.name(end.base), steps_of(code, end)) for end in ends
    )
    ids = window_of(code, site, views["ids"]) if "ids" in views else code.array(op.inputs[0])
    code.may_pause()
    how = op.params["ignored"], received, is_gather, op.params["add"]
    code.line(code.call(start_indirect, "core", site, table, local, ids, *how))


@rule("fence")
def _fence(code: Emitter, op: Op) -> None:
    code.boundary()
    site = code.site(op)
    semaphore = semaphore_of(code, op.views["semaphore"], site)
    code.line(f"yield from {code.call(fence, 'core', site, semaphore)}")
    if op.params["ends_pipeline"]:
        code.line(code.call(end_pipeline, "core", code.name(op.views["target"].base)))


@rule("subcore_barrier")
def _subcore_barrier(code: Emitter, op: Op) -> None:
    code.boundary()
    assert code.kernel is not None
    bodies = code.kernel.params["kernel"].bodies
    count = next(body.cores[-1] for body in bodies if body.kind is code.core_kind)
    if code.core_kind is not CoreKind.VECTOR:
        code.refuse(op, "subcore_barrier anywhere but on a vector subcore")
    code.line(f"yield from {code.call(subcore_barrier, 'core', code.site(op), count)}")


@rule("turn")
def _turn(code: Emitter, op: Op) -> None:
    if code.mode.accesses:
        code.record(
            Turn, code.site(op, timed=False), code.name(op.inputs[0]) if op.inputs else None
        )
