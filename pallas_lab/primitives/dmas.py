"""Starting a DMA, and waiting for one."""

from pallas_lab.primitives.addressing import box_of, bytes_of, shape_of, steps_of, window_of
from pallas_lab.primitives.emitter import Emitter, rule
from pallas_lab.primitives.semaphores import peer_of, semaphore_of, write_wait
from pallas_lab.program.ir import Op, View
from pallas_lab.simulator.core import Core
from pallas_lab.simulator.dma_engine import matching_bytes, note_push, start_copy
from pallas_lab.simulator.inner_pipeline import after_write_back, block_windows
from pallas_lab.simulator.output_blocks import end_pipeline
from pallas_lab.simulator.parts import Slice


def _as_slices(code: Emitter, op: Op, destination: str) -> tuple[str, list[str]] | None:
    """If both ends can be plain slices: the condition for it, and the ends."""
    source, target = op.views["source"], op.views["target"]
    taken, filled = box_of(code, source), box_of(code, target)
    shapes = shape_of(code, source)[0], shape_of(code, target)[0]
    alike = len(shapes[0]) == len(shapes[1]) and source.base.dtype == target.base.dtype
    if taken is None or filled is None or not alike:
        return None
    same_size = [f"{a} == {b}" for a, b in zip(*shapes, strict=True) if a != b]
    if op.params["role"] == "fetch":  # An edge block leaves garbage in the rest of its slot.
        slot = zip(filled.sizes, target.base.shape, strict=True)
        same_size += [f"{a} == {b}" for a, b in slot if a not in (None, b)]
    ends = [
        code.call(Slice, buffer, box.region, box.index_tuple(view.base.shape))
        for buffer, box, view in (
            (code.name(source.base), taken, source),
            (destination, filled, target),
        )
    ]
    return " and ".join([*taken.conditions, *filled.conditions, *same_size]) or "True", ends


def _as_windows(code: Emitter, op: Op, site: int, destination: str) -> None:
    source, target, role = op.views["source"], op.views["target"], op.params["role"]
    if role:
        ends: list[tuple[str, View]] = [(code.name(source.base), source), (destination, target)]
        ends = ends if role == "fetch" else ends[::-1]
        sides = [part for buffer, view in ends for part in (buffer, steps_of(code, view))]
        cut = code.call(block_windows, "core", site, *sides, role == "fetch")
        code.line(f"source, target, padded = {cut}")
    else:
        code.line(f"source = {window_of(code, site, source)}")
        code.line(f"target = {window_of(code, site, target, buffer=destination)}")
    size = code.call(matching_bytes, site, "source", "target")
    code.line(f"size_bytes = {f'round({size} * padded)' if role else size}")


def _start(code: Emitter, op: Op, site: int, semaphores: list[str]) -> None:
    ends = "source", "target"
    adds = ["True"] if op.params["add"] else []
    code.line(code.call(start_copy, "core", site, *ends, "size_bytes", *semaphores, *adds))
    if op.params.get("is_push"):
        code.line(code.call(note_push, "core", "size_bytes"))
    if op.params["role"] == "write-back" and op.views["source"].base not in code.unit.reloaded:
        code.line(code.call(after_write_back, "core", site, *ends))


@rule("dma_start")
def _dma_start(code: Emitter, op: Op) -> None:
    code.boundary()
    source, target, role = op.views["source"], op.views["target"], op.params["role"]
    site = code.site(op, role=role)
    peer = peer_of(code, op, site, op.inputs, target.base)
    semaphores = [
        semaphore_of(code, op.views[key], site, owner) if key in op.views else "None"
        for key, owner in (("sent", None), ("received", peer))
    ]
    destination = code.name(target.base)
    if peer:
        destination = code.temporary(code.call(Core.counterpart, peer, destination), "remote")
    code.may_pause()
    # Kernels turn a copy off by making it empty, and then let its index stray.
    otherwise = "True" if role else f"{bytes_of(code, source)} or {bytes_of(code, target)}"
    keyword = "if"
    if slices := _as_slices(code, op, destination):
        condition, (taken, filled) = slices
        with code.indented(f"if {condition}:"):
            code.line(f"source, target, size_bytes = {taken}, {filled}, {bytes_of(code, target)}")
            _start(code, op, site, semaphores)
        if condition == "True":
            return
        keyword = "elif"
    with code.indented(f"{keyword} {otherwise}:"):
        _as_windows(code, op, site, destination)
        _start(code, op, site, semaphores)


@rule("dma_wait")
def _dma_wait(code: Emitter, op: Op) -> None:
    write_wait(code, op, bytes_of(code, op.views["target"]), "True")
    if op.params["ends_pipeline"]:
        code.line(code.call(end_pipeline, "core", code.name(op.views["target"].base)))
