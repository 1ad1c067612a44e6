"""Loads, stores and allocations."""

from pallas_lab.primitives import events
from pallas_lab.primitives.addressing import Box, box_of, steps_of
from pallas_lab.primitives.emitter import Emitter, rule
from pallas_lab.program.ir import Op


def _may_stray(op: Op, box: Box | None) -> bool:
    """Whether this is a load of a scalar from SMEM at an index that could be outside."""
    scalar = op.name == "load" and not op.outputs[0].shape and not op.inputs
    return scalar and op.views["ref"].base.space == "smem" and bool(box and box.conditions)


def _open(code: Emitter, op: Op, masks: int) -> tuple[int, str, Box | None, str] | None:
    """Checks an access's bounds. Gives its site, buffer, box, and its region or general window."""
    view, mode = op.views["ref"], code.unit.mode
    code.count(op)
    recorded = mode.accesses and not code.silent
    if not recorded and not code.unit.wants(view.base):
        return None
    mask = op.inputs[masks : masks + 1] if code.unit.wants(view.base) else []
    mask_name = code.array(mask[0]) if mask and code.unit.wants(mask[0]) else None
    box, buffer = box_of(code, view), code.name(view.base)
    site = code.site(op, timed=recorded)
    general = f"{buffer}.window({site}, {steps_of(code, view)}, {mask_name})"
    if box is None or mask_name:
        return site, buffer, None, code.temporary(general)
    if box.conditions and not _may_stray(op, box):
        code.line(f"if not ({box.inside}): {general}")
    return site, buffer, box, code.temporary(box.region)


def _record(code: Emitter, kind: int, site: int, buffer: str, region: str) -> None:
    if code.unit.mode.accesses and not code.silent:
        code.line(f"record(({kind}, {site}, {buffer}, {region}))")


@rule("load")
def _load(code: Emitter, op: Op) -> None:
    opened = _open(code, op, masks=0)
    if opened is None:
        return
    site, buffer, box, _ = opened
    if box is None or not _may_stray(op, box):
        _read(code, op, *opened)
        return
    with code.indented(f"if {box.inside}:"):
        _read(code, op, *opened)
    with code.indented("else:"):
        steps = steps_of(code, op.views["ref"])
        code.assign(op.outputs[0], f"core.stray({site}, {buffer}, {steps})")


def _read(code: Emitter, op: Op, site: int, buffer: str, box: Box | None, place: str) -> None:
    (result,), shape = op.outputs, op.views["ref"].base.shape
    region = place if box else f"{place}.region"
    if code.unit.wants(result):
        if result.semaphore:
            code.line(f"v{result.number} = {buffer}")
            return
        if box is None:
            code.assign(result, f"{place}.read({''.join(map(code.array, op.inputs[1:]))})")
        else:
            is_safe = result.is_index or op.views["ref"].base in code.unchanging
            code.assign(result, f"{buffer}.data[{box.index(shape)}]{'' if is_safe else '.copy()'}")
    if code.unit.mode.arithmetic:
        unsure = f"{buffer}.written is not None and {region} not in {buffer}.written"
        code.line(f"if {unsure}: core.touch({site}, {buffer}, {region})")
    _record(code, events.READ, site, buffer, region)


@rule("store")
def _store(code: Emitter, op: Op) -> None:
    base = op.views["ref"].base
    value = code.name(op.inputs[0]) if code.unit.wants(base) else None
    opened = _open(code, op, masks=1)
    if opened is None:
        return
    site, buffer, box, place = opened
    region = place if box else f"{place}.region"
    if value and base in code.unchanging:
        code.line(f"{buffer}.data = {value}.reshape({base.shape})")
    elif value and box:
        code.line(f"{buffer}.data[{box.index(base.shape)}] = {value}")
    elif value:
        code.line(f"{place}.write({code.array(op.inputs[0])})")
    if code.unit.mode.arithmetic:
        code.line(f"if {buffer}.written is not None: {buffer}.cover({region})")
    _record(code, events.WRITE, site, buffer, region)


@rule("allocate")
def _allocate(code: Emitter, op: Op) -> None:
    (ref,) = op.outputs
    start = code.array(op.inputs[0]) if op.inputs and code.unit.wants(ref) else None
    code.line(f"v{ref.number} = core.allocate({code.hold(ref)}, {start})")


@rule("allocate_once")
def _allocate_once(code: Emitter, op: Op) -> None:
    (ref,) = op.outputs
    code.line(f"v{ref.number} = core.buffer((core.call, {ref.number}), {code.hold(ref)})")


@rule("release")
def _release(code: Emitter, op: Op) -> None:
    code.flush()
    for ref in op.params["refs"]:
        if not ref.semaphore:
            whole = tuple(end for size in ref.shape for end in (0, size))
            if code.kernel and code.unit.mode.accesses:  # A DMA must not outlive its buffer.
                _record(code, events.CLEAR, code.site(op), code.name(ref), str(whole))
            code.line(f"{code.name(ref)}.release()")


@rule("garbage")
def _garbage(code: Emitter, op: Op) -> None:
    for var in filter(code.unit.wants, op.outputs):
        if var.semaphore:
            code.line(f"v{var.number} = core.allocate({code.hold(var)}, None)")
        else:
            code.assign(var, f"core.garbage({code.site(op, timed=False)}, {code.hold(var)})")
