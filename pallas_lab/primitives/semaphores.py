"""Signals, waits and barriers, and the cores that they address."""

from pallas_lab.primitives.addressing import Term, box_of, steps_of
from pallas_lab.primitives.emitter import Emitter, rule
from pallas_lab.program.ir import Op, Var, View
from pallas_lab.record.events import Wait
from pallas_lab.record.faults import Fault
from pallas_lab.simulator.buffers import Semaphore
from pallas_lab.simulator.core import Core
from pallas_lab.simulator.peers import await_entry, axis_index, bad_device_id, find_peer
from pallas_lab.simulator.windows import semaphore_at

_STEERS = (
    "control flow depends on a semaphore's count\n"
    "The verdict covers the counts seen in this run; the chip may see others."
)
_REACHES_AN_OUTPUT = (
    "a semaphore's count reaches an output\n"
    "It is the count seen in this run; on a chip it depends on what has arrived by then."
)


def peer_of(code: Emitter, op: Op, site: int, indices: list[Var], ref: Var) -> str | None:
    """A name for the core whose `ref` an operation addresses, or None if it is its own."""
    if "wrong" in op.params:
        code.line(f"raise {code.call(bad_device_id, site, repr(op.params['wrong']))}")
    owners = [view.base.owner for role, view in op.views.items() if role not in ("source", "sent")]
    kind = next(filter(None, owners), code.core_kind)
    if not op.params.get("peer") and kind is code.core_kind:
        return None
    how = code.hold(kind, "kind"), code.hold(op.params.get("peer", ()), "axes"), code.names(indices)
    peer = code.temporary(code.call(find_peer, "core", site, *how), "peer")
    if ref.semaphore != "barrier":
        code.line(f"yield from {code.call(await_entry, 'core', peer)}")
    return peer


def semaphore_of(code: Emitter, view: View, site: int, owner: str | None = None) -> str:
    """A name for one semaphore: the core's own, or the same one on the core `owner`."""
    box, buffer = box_of(code, view), code.name(view.base)
    array = buffer if owner is None else code.call(Core.counterpart, owner, buffer)
    general = code.call(semaphore_at, site, array, steps_of(code, view))
    if box is None or any(size not in (None, 1) for size in box.sizes):
        return code.temporary(general, "semaphore")
    direct = f"{array}.semaphores[{box.flat(view.base.shape)}]"
    either = f"{direct} if {box.inside} else {general}" if box.conditions else direct
    return code.temporary(either, "semaphore")


def write_wait(code: Emitter, op: Op, amount: Term, decrement: str) -> None:
    code.boundary()
    site, view = code.site(op), op.views["semaphore"]
    amount = amount if isinstance(amount, int) else code.temporary(amount, "amount")
    taken = amount if decrement == "True" else f"{amount} * {decrement}"
    box = box_of(code, view, always=True)
    # Pipelines turn a wait off by making it empty, and then leave its slot number unwrapped.
    with code.indented(f"if {amount} or {box.inside}:" if box else "if True:"):
        semaphore = semaphore_of(code, view, site)
        code.line(f"yield from {code.call(Core.wait, 'core', site, semaphore, amount, taken)}")


def poll(core: Core, site: int, semaphore: Semaphore, steers: bool, is_output: bool) -> int:
    """Having seen a count orders what follows, just as a wait for it would."""
    if steers or is_output:
        message = _STEERS if steers else _REACHES_AN_OUTPUT
        hint = "Where you can, wait for the count instead of reading it."
        core.report(Fault("schedule-dependent", site, message, hint, severity="warning"))
    event = Wait(site, semaphore.id, semaphore.value, 0)
    if steers and core.events[-1:] != [event]:
        core.record(event)
    return semaphore.value


@rule("semaphore_wait")
def _semaphore_wait(code: Emitter, op: Op) -> None:
    write_wait(code, op, code.name(op.inputs[0]), code.name(op.inputs[1]))


@rule("semaphore_signal")
def _semaphore_signal(code: Emitter, op: Op) -> None:
    code.boundary()
    site, view = code.site(op), op.views["semaphore"]
    semaphore = semaphore_of(code, view, site, peer_of(code, op, site, op.inputs[1:], view.base))
    code.line(code.call(Core.signal, "core", site, semaphore, code.name(op.inputs[0])))


@rule("semaphore_read")
def _semaphore_read(code: Emitter, op: Op) -> None:
    code.boundary()
    site, (result,), unit = code.site(op), op.outputs, code.unit
    semaphore = semaphore_of(code, op.views["semaphore"], site)
    code.line("yield")  # The other cores run, so a polling loop can end.
    effects = result in unit.steering, result in unit.reaches_outputs
    code.line(f"{code.target(result)} = {code.call(poll, 'core', site, semaphore, *effects)}")


@rule("barrier_semaphore")
def _barrier_semaphore(code: Emitter, op: Op) -> None:
    (ref,) = op.outputs
    key = code.hold(("barrier", op.params["key"]), "key")
    code.line(f"{code.target(ref)} = {code.call(Core.buffer, 'core', key, code.hold(ref, 'ref'))}")


@rule("axis_index")
def _axis_index(code: Emitter, op: Op) -> None:
    axes = code.hold(op.params["axes"], "axes")
    code.line(f"{code.target(op.outputs[0])} = {code.call(axis_index, 'core', axes)}")
