"""DMAs and semaphores."""

from pallas_lab.primitives import events
from pallas_lab.primitives.addressing import (
    Term,
    box_of,
    bytes_of,
    semaphore_of,
    shape_of,
    steps_of,
)
from pallas_lab.primitives.emitter import Emitter, rule
from pallas_lab.program.ir import Op, Var


def _peer(
    code: Emitter, op: Op, site: int, indices: list[Var], *, barrier: bool = False
) -> str | None:
    """A name for the core that an operation addresses, or None if it is local."""
    if "wrong" in op.params:
        code.line(f"core.refuse_device_id({site}, {op.params['wrong']!r})")
    if not op.params.get("peer"):
        return None
    peer = code.temporary(
        f"core.peer({site}, {code.hold(op.params['peer'])}, ({code.names(indices)}))"
    )
    if not barrier:
        code.line(f"if core.call not in {peer}.entered: yield from core.await_entry({peer})")
    return peer


@rule("dma_start")
def _dma_start(code: Emitter, op: Op) -> None:
    code.boundary()
    source, target, role = op.views["source"], op.views["target"], op.params["role"]
    site = code.site(op, role=role)
    peer = _peer(code, op, site, op.inputs)
    sent, received = (
        semaphore_of(code, op.views[key], site, owner) if key in op.views else "None"
        for key, owner in (("sent", None), ("received", peer))
    )
    origin, destination = code.name(source.base), code.name(target.base)
    if peer:
        destination = code.temporary(f"{peer}.counterpart({destination})")
    general = (
        f"core.copy_windows({site}, {origin}, {steps_of(code, source)}, {destination}, "
        f"{steps_of(code, target)}, {sent}, {received}, {role!r}, {op.params['add']})"
    )
    if not role:  # Kernels turn a copy off by making it empty, and then let its index stray.
        general = f"if {bytes_of(code, source)} or {bytes_of(code, target)}: {general}"
    taken, filled = box_of(code, source), box_of(code, target)
    shapes = shape_of(code, source)[0], shape_of(code, target)[0]
    alike = len(shapes[0]) == len(shapes[1]) and source.base.dtype == target.base.dtype
    if taken is None or filled is None or op.params["add"] or not alike:
        code.line(general)
        return
    same_size = [f"{a} == {b}" for a, b in zip(*shapes, strict=True) if a != b]
    if role == "fetch":  # An edge block leaves garbage in the rest of its slot.
        slot = zip(filled.sizes, target.base.shape, strict=True)
        same_size += [f"{a} == {b}" for a, b in slot if a not in (None, b)]
    with code.indented(f"if {' and '.join([taken.inside, filled.inside, *same_size])}:"):
        if code.unit.wants(target.base):
            moved = f"{origin}.data[{taken.index(source.base.shape)}]"
            code.line(f"{destination}.data[{filled.index(target.base.shape)}] = {moved}")
        ends = f"{origin}, {taken.region}, {destination}, {filled.region}"
        copy = f"({events.COPY}, {site}, {ends}, {bytes_of(code, target)}, {sent}, {received})"
        code.line(f"core.{'write_back' if role == 'write-back' else 'copy'}({copy})")
    with code.indented("else:"):
        code.line(general)


def _wait(code: Emitter, op: Op, amount: Term, decrement: str) -> None:
    code.boundary()
    site, view = code.site(op), op.views["semaphore"]
    amount = amount if isinstance(amount, int) else code.temporary(amount)
    taken = amount if decrement == "True" else f"{amount} * {decrement}"
    box = box_of(code, view)
    # Pipelines turn a wait off by making it empty, and then leave its slot number unwrapped.
    with code.indented(f"if {amount} or {box.inside}:" if box else "if True:"):
        semaphore = semaphore_of(code, view, site)
        code.line(f"while {semaphore}.value < {amount}: yield {site}, {semaphore}, {amount}")
        code.line(f"{semaphore}.value -= {taken}")
        code.line(f"record(({events.WAIT}, {site}, {semaphore}, {amount}, {taken}))")


@rule("dma_wait")
def _dma_wait(code: Emitter, op: Op) -> None:
    _wait(code, op, bytes_of(code, op.views["target"]), "True")
    if op.params["ends_pipeline"]:
        code.line(f"core.end_pipeline({code.name(op.views['target'].base)})")


@rule("semaphore_wait")
def _semaphore_wait(code: Emitter, op: Op) -> None:
    _wait(code, op, code.name(op.inputs[0]), code.name(op.inputs[1]))


@rule("semaphore_signal")
def _semaphore_signal(code: Emitter, op: Op) -> None:
    code.boundary()
    site, view = code.site(op), op.views["semaphore"]
    peer = _peer(code, op, site, op.inputs[1:], barrier=view.base.semaphore == "barrier")
    semaphore = semaphore_of(code, view, site, peer)
    code.line(f"core.signal({site}, {semaphore}, {code.name(op.inputs[0])})")


@rule("semaphore_read")
def _semaphore_read(code: Emitter, op: Op) -> None:
    code.boundary()
    site, (result,) = code.site(op), op.outputs
    semaphore = semaphore_of(code, op.views["semaphore"], site)
    code.line("yield")  # The other cores run, so a polling loop can end.
    code.line(f"v{result.number} = core.poll({site}, {semaphore}, {result in code.unit.steering})")


@rule("barrier_semaphore")
def _barrier_semaphore(code: Emitter, op: Op) -> None:
    (ref,) = op.outputs
    key = code.hold(("barrier", op.params["key"]))
    code.line(f"v{ref.number} = core.buffer({key}, {code.hold(ref)})")
