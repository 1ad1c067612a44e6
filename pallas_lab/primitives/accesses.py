"""Loads and stores."""

from typing import NamedTuple

import numpy as np

from pallas_lab.primitives import compact
from pallas_lab.primitives.addressing import Box, box_of, steps_of, window_of
from pallas_lab.primitives.emitter import Emitter, rule
from pallas_lab.program.ir import CoreKind, Op, Var
from pallas_lab.record.faults import StopError
from pallas_lab.simulator.buffers import Buffer
from pallas_lab.simulator.core import Core
from pallas_lab.simulator.garbage import garbage
from pallas_lab.simulator.windows import Steps, Window, window


class _Access(NamedTuple):
    """`place` names the region of a box, or else a general window."""

    site: int
    buffer: str
    box: Box | None
    place: str
    is_recorded: bool

    @property
    def region(self) -> str:
        return self.place if self.box else f"{self.place}.region"


def load_stray(core: Core, site: int, buffer: Buffer, steps: Steps) -> np.ndarray:
    """A load of a scalar that may be outside its ref, which kernels make and then discard."""
    world = core.world
    try:
        place = window(core, site, buffer, steps)
    except StopError as stopped:
        if world.conditions.stray is None:
            raise
        if world.is_new((core.number, "stray", site)):
            world.record.strays.append((core.now, stopped.fault))
        return garbage((), buffer.var.dtype, world.conditions.stray)
    if world.mode.accesses:
        core.load(site, buffer, place.region)
    return place.read()


def _may_stray(op: Op) -> bool:
    is_scalar = op.name == "load" and not op.outputs[0].shape and not op.inputs
    return is_scalar and op.views["ref"].base.space == "smem"


def _open(code: Emitter, op: Op, mask_at: int) -> _Access | None:
    """Checks an access's bounds, if it is to be made at all."""
    view = op.views["ref"]
    code.count(op)
    is_recorded = code.mode.accesses and (not code.silent or view.base in code.contested)
    if not is_recorded and not code.unit.wants(view.base):
        return None
    masks = [var for var in op.inputs[mask_at : mask_at + 1] if code.unit.wants(var)]
    mask = code.array(masks[0], compactly=True) if masks else None
    box, buffer = box_of(code, view), code.name(view.base)
    site = code.site(op, timed=is_recorded)
    code.may_pause()
    if box is None or mask:
        place = code.temporary(window_of(code, site, view, mask=mask), "window")
        return _Access(site, buffer, None, place, is_recorded)
    if box.conditions and not _may_stray(op):
        code.line(f"if not ({box.inside}): {window_of(code, site, view)}")
    return _Access(site, buffer, box, box.region, is_recorded)


@rule("load")
def _load(code: Emitter, op: Op) -> None:
    if (access := _open(code, op, mask_at=0)) is None:
        return
    if not (_may_stray(op) and access.box and access.box.conditions):
        _read(code, op, access)
        return
    with code.indented(f"if {access.box.inside}:"):
        _read(code, op, access)
    with code.indented("else:"):
        steps = steps_of(code, op.views["ref"])
        code.assign(op.outputs[0], code.call(load_stray, "core", access.site, access.buffer, steps))


def _lanes_taken(code: Emitter, vector: Var) -> tuple[int, int] | None:
    """Their start and stop, if a subcore loads a vector only to pick some lanes out of it.

    That is how it reads a scalar. Garbage in the others would cost three more runs to clear.
    """
    if code.core_kind is not CoreKind.VECTOR or len(vector.shape) != 1:
        return None
    users = code.unit.users[vector]
    if len(users) != code.unit.use_counts[vector] or {user.name for user in users} != {"slice"}:
        return None
    start = min(user.params["start_indices"][0] for user in users)
    return start, max(user.params["limit_indices"][0] for user in users)


def _read(code: Emitter, op: Op, access: _Access) -> None:
    (result,), base = op.outputs, op.views["ref"].base
    site, buffer, box, place, is_recorded = access
    if result.semaphore:
        code.line(f"{code.target(result)} = {buffer}")
        return
    if is_recorded:
        lanes = _lanes_taken(code, result) if box else None
        used = [box.narrowed(*lanes).region] if box and lanes else []
        code.line(code.call(Core.load, "core", site, buffer, access.region, *used))
    elif code.mode.arithmetic:
        code.line(code.call(Core.touch, "core", site, buffer, access.region, "'read'"))
    if not code.unit.wants(result) or code.put_off_load(base, result):
        return
    if box is None:
        code.assign(result, code.call(Window.read, place, *code.arrays(op.inputs[1:])))
        return
    part = f"{buffer}.data[{box.index(base.shape)}]"
    if base in code.keeping_compact and result.shape:
        code.assign_compactly(result, code.call(compact.shrunk, part))
    elif result.is_index or base in code.unchanging:
        code.assign(result, part)
    elif code.abridges and not code.in_background and compact.may_repeat_in_lanes(result):
        code.assign_compactly(result, code.call(compact.copied, part))
    else:
        code.assign(result, f"{part}.copy()")


@rule("store")
def _store(code: Emitter, op: Op) -> None:
    base = op.views["ref"].base
    replaces = base in code.unchanging
    forms = {"compactly": not replaces, "later": replaces}
    if not code.unit.wants(base) or (replaces and code.put_off_store(base, op.inputs[0])):
        value = None
    elif base in code.keeping_compact:
        value = code.stretched(op.inputs[0])
    else:
        value = code.name(op.inputs[0], **forms)
    if (access := _open(code, op, mask_at=1)) is None:
        return
    site, buffer, box, place, is_recorded = access
    if value and replaces:
        code.replace_data(base, value)
    elif value and box:
        code.line(f"{buffer}.data[{box.index(base.shape)}] = {value}")
    elif value:
        code.line(code.call(Window.write, place, code.array(op.inputs[0], **forms)))
    if is_recorded:
        whole = [] if box else [f"{place}.is_whole"]
        code.line(code.call(Core.store, "core", site, buffer, access.region, *whole))
