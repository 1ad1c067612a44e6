"""Buffers that a kernel or the program around it allocates."""

from collections.abc import Hashable

import numpy as np

from pallas_lab.primitives.emitter import Emitter, rule
from pallas_lab.program.ir import Op, Scope, Var
from pallas_lab.record import regions
from pallas_lab.record.events import Free, Open
from pallas_lab.record.run_record import Touch
from pallas_lab.simulator.buffers import Buffer
from pallas_lab.simulator.conditions import Value
from pallas_lab.simulator.core import Core
from pallas_lab.simulator.kernel_calls import in_flight, take_over
from pallas_lab.simulator.output_blocks import end_pipeline


def allocate(core: Core, site: int, var: Var, start: Value) -> Buffer:
    """A new ref. One that starts from an array in flight is that array's memory."""
    if known := in_flight(core, start):
        return take_over(core, known)
    call = core.device.call
    key = call, core.occurrence(site)
    scope = Scope.DEVICE if call is None and not var.semaphore else Scope.CORE
    if start is None:
        return core.buffer(key, var, scope)
    return core.holding(key, var, np.array(start), scope)


def open_scope(core: Core, site: int | None, address: Hashable, var: Var) -> Buffer:
    """A scoped buffer is at the same address each time, so another core can write to it early."""
    scope = Scope.SPARSECORE if var.scope is Scope.SPARSECORE else Scope.CORE
    buffer = core.buffer((core.device.call, address), var, scope)
    if site is not None:
        core.record(Open(site, buffer.id))
    return buffer


def close_scope(core: Core, site: int | None, buffer: Buffer) -> None:
    if buffer.scope is Scope.SPARSECORE:  # The other subcores may still be inside.
        return
    if site is not None:
        core.record(Free(site, buffer.id, buffer.whole))
    end_pipeline(core, buffer)
    if buffer.is_visited:  # What was sent for the next scope may have come already.
        return
    buffer.release()
    if any(semaphore.value for semaphore in buffer.semaphores):
        core.world.memory.retire(buffer)  # The count stays there, to be reported.


def allocate_once(core: Core, var: Var) -> Buffer:
    return core.buffer((core.device.call, var.number), var)


def empty_array(core: Core, site: int, var: Var) -> np.ndarray:
    if core.world.is_new((core.number, site, var)):
        core.world.record.touches.append(
            Touch(core.now, site, var, regions.whole(var.shape), "read")
        )
    return core.world.memory.garbage_for(var, core.number)


def _is_recorded(code: Emitter, ref: Var) -> bool:
    return bool(code.kernel and code.mode.accesses and not ref.semaphore)


@rule("allocate")
def _allocate(code: Emitter, op: Op) -> None:
    (ref,) = op.outputs
    held, site = code.hold(ref, "ref"), code.site(op, timed=False)
    if op.params.get("scoped") and code.kernel:
        # One line is one address, even where a Python loop has traced it several times.
        address = (op.frames, code.scopes_open, ref.name, ref.shape, ref.dtype, ref.space)
        code.scopes_open += 1
        is_shown = _is_recorded(code, ref) and code.kernel.params["kernel"].has_peers
        opened = code.call(
            open_scope, "core", site if is_shown else None, code.unit.address(address), held
        )
        code.line(f"{code.target(ref)} = {opened}")
        return
    start = code.array(op.inputs[0]) if op.inputs and code.is_at_hand(op.inputs[0]) else None
    code.line(f"{code.target(ref)} = {code.call(allocate, 'core', site, held, start)}")


@rule("allocate_once")
def _allocate_once(code: Emitter, op: Op) -> None:
    (ref,) = op.outputs
    code.line(f"{code.target(ref)} = {code.call(allocate_once, 'core', code.hold(ref, 'ref'))}")


@rule("release")
def _release(code: Emitter, op: Op) -> None:
    code.flush()
    for ref in op.params["refs"]:
        code.scopes_open -= bool(op.params.get("scoped") and code.kernel)
        site = code.site(op) if _is_recorded(code, ref) else None  # A DMA must not outlive it.
        code.line(code.call(close_scope, "core", site, code.name(ref)))


@rule("garbage")
def _garbage(code: Emitter, op: Op) -> None:
    for var in op.outputs:
        site, held = code.site(op, timed=False), code.hold(var)
        if var.semaphore:
            code.line(f"{code.target(var)} = {code.call(allocate, 'core', site, held, None)}")
        elif code.unit.wants(var):
            code.assign(var, code.call(empty_array, "core", site, held))
