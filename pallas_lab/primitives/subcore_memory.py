"""A vector subcore's indexed, packed and atomic loads and stores."""

import numpy as np

from pallas_lab.primitives.addressing import steps_of
from pallas_lab.primitives.emitter import Emitter, rule
from pallas_lab.primitives.semaphores import peer_of
from pallas_lab.program.ir import Op, Var
from pallas_lab.record import regions
from pallas_lab.record.events import Add
from pallas_lab.record.faults import Fault
from pallas_lab.record.run_record import Touch
from pallas_lab.simulator.buffers import Buffer
from pallas_lab.simulator.core import Core
from pallas_lab.simulator.windows import Steps, Window, window


def _lanes(
    how: str, steps: Steps, picks: tuple[np.ndarray, ...]
) -> tuple[Steps, np.ndarray | None]:
    """The steps to the words that the live lanes use, and those lanes; None if all are live."""
    mask = picks[-1] if picks and picks[-1].dtype == bool else None
    if how == "indexed":
        indices = picks if mask is None else (index[mask] for index in picks[:-1])
        return (*steps, ("index", tuple(indices))), mask
    if mask is None:
        return steps, None
    if how == "plain":
        return (*steps, ("index", np.nonzero(mask))), mask
    count = int(mask.sum())
    if steps and steps[-1][0] == "index" and isinstance(last := steps[-1][1][-1], tuple):
        # Only the words that are used need be inside the ref.
        return (*steps[:-1], ("index", (*steps[-1][1][:-1], (last[0], count, last[2])))), mask
    return (*steps, ("index", ((0, count, 1),))), mask


def vector_load(
    core: Core, site: int, buffer: Buffer, steps: Steps, how: str, result: Var, *picks: np.ndarray
) -> np.ndarray | None:
    """Lanes that are masked out hold garbage. Mosaic says so, except of an indexed load."""
    world, (steps, mask) = core.world, _lanes(how, steps, picks)
    loaded, at = None, core.now
    if mask is None or mask.any():
        place = window(core, site, buffer, steps)
        if world.mode.accesses:
            core.load(site, buffer, place.region)
        loaded = None if buffer.data is None else place.read()
    if mask is None or mask.all() or buffer.data is None:
        return None if loaded is None else loaded.reshape(result.shape)
    if world.is_new((core.number, site, result)):
        whole = regions.whole(result.shape)
        world.record.touches.append(Touch(at, site, result, whole, "read", how == "indexed"))
    lanes = world.memory.garbage_for(result, core.number)
    if loaded is not None:
        lanes[mask] = loaded.reshape(-1, *lanes.shape[mask.ndim :])
    return lanes


def _add(core: Core, site: int, place: Window, values: np.ndarray | None) -> None:
    core.touch(site, place.buffer, place.region, "read")
    if values is not None:
        place.add(values)
    if core.world.mode.accesses:
        core.record(Add(site, place.buffer.id, place.region))


def vector_store(
    core: Core,
    site: int,
    buffer: Buffer,
    steps: Steps,
    how: str,
    adds: bool,
    values: np.ndarray | None,
    *picks: np.ndarray,
) -> None:
    """Of lanes with one target, all are added, or the highest is stored."""
    steps, mask = _lanes(how, steps, picks)
    if mask is not None and not mask.any():
        return
    place = window(core, site, buffer, steps)
    if values is None or buffer.data is None:
        values = None
    elif mask is not None:
        values = values[mask]
    if adds and how == "indexed" and values is not None:
        targets = np.stack(steps[-1][1]).reshape(len(steps[-1][1]), -1)
        collide = (targets[:, :, None] == targets[:, None, :]).all(0)
        values = np.where(collide, values.reshape(-1), 0).sum(1, values.dtype)
    if adds:
        _add(core, site, place, values)
        return
    if values is not None:
        place.write(values.reshape(place.shape))
    if core.world.mode.accesses:
        core.store(site, buffer, place.region, place.is_whole)


def fetch_and_add(
    core: Core, site: int, buffer: Buffer, steps: Steps, amount: int | None, is_used: bool
) -> np.ndarray | None:
    buffer.shared = True
    place = window(core, site, buffer, steps)
    if amount and is_used:
        message = (
            "the value that fetch_and_add returns is used\n"
            "It depends on the order in which the subcores arrive; the verdict covers this run's."
        )
        hint = "That is right if any order will do, as when slots are handed out."
        core.report(Fault("schedule-dependent", site, message, hint, severity="warning"))
    old = None if buffer.data is None else place.read()
    _add(core, site, place, None if old is None else np.asarray(amount, old.dtype))
    return old


def _place(code: Emitter, op: Op) -> tuple[str, int, str, str, str]:
    view = op.views["ref"]
    buffer, steps = code.name(view.base), steps_of(code, view)
    code.count(op)
    site = code.site(op, timed=code.mode.accesses)
    code.may_pause()
    return "core", site, buffer, steps, repr(op.params["how"])


@rule("vector_load")
def _vector_load(code: Emitter, op: Op) -> None:
    (result,), picks = op.outputs, code.arrays(op.inputs)
    call = code.call(vector_load, *_place(code, op), code.hold(result), *picks)
    code.line(f"{code.target(result)} = {call}")


@rule("vector_store")
def _vector_store(code: Emitter, op: Op) -> None:
    value, *picks = op.inputs
    operands = code.array(value) if code.unit.wants(value) else None, *code.arrays(picks)
    code.line(code.call(vector_store, *_place(code, op), op.params["add"], *operands))


@rule("fetch_and_add")
def _fetch_and_add(code: Emitter, op: Op) -> None:
    code.boundary()
    (amount, subcore), (old,), view, unit = op.inputs, op.outputs, op.views["ref"], code.unit
    site = code.site(op)
    peer = peer_of(code, op, site, [subcore], view.base)
    code.line("yield")  # The other subcores run, so a polling loop can end.
    code.may_pause()
    buffer = code.call(Core.counterpart, peer, code.name(view.base))
    added = code.name(amount) if unit.wants(amount) else None
    is_used = old in unit.steering or old in unit.reaches_outputs
    call = code.call(fetch_and_add, "core", site, buffer, steps_of(code, view), added, is_used)
    if unit.wants(old):
        code.assign(old, call)
    else:
        code.line(call)
