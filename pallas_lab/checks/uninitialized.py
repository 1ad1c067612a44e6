"""`uninitialized-read`: the program's result changes with the garbage in unwritten memory."""

from collections.abc import Callable, Hashable, Mapping

import numpy as np

from pallas_lab.checks import wording
from pallas_lab.program.ir import is_integral
from pallas_lab.results.finding import Finding
from pallas_lab.simulator import regions
from pallas_lab.simulator.memory import Buffer
from pallas_lab.simulator.record import Record, Touch
from pallas_lab.text import slice_text

# Runs the program again with this garbage, and other garbage in the variables with these numbers.
Rerun = Callable[[str, Mapping[int, str]], Record]
_MOST_SUSPECTS = 8


def outcome(record: Record) -> tuple[Hashable, Hashable]:
    """How the run ended, and its outputs bit for bit."""
    stops = {(at, fault.kind, fault.message) for at, fault in record.faults if fault.kind != "nan"}
    left = [
        (s.core, s.name, s.value)
        for s in record.semaphores
        if s.value and record.outputs is not None
    ]
    ending = frozenset([*stops, *(blocked.at for blocked in record.blocked), *left])
    arrays = (np.asarray(value) for value in record.outputs or () if not isinstance(value, Buffer))
    return ending, tuple(array.tobytes() for array in arrays)


def _is_tiled(record: Record, touch: Touch) -> bool:
    call = record.sites[touch.site].kernel
    return call is None or all(o.ref is not touch.var for o in call.params["kernel"].operands)


def _describe(record: Record, touch: Touch, steers: bool) -> tuple[str, str, str]:
    """The headline, the line's note and the hint."""
    part = (touch.var.name or "an empty array") + slice_text(
        regions.bounds(touch.region), touch.var.shape
    )
    part += wording.on(record, touch.at.core)
    effect = "decides an index, a branch or a count" if steers else "reaches an output"
    if touch.how == "output":
        if touch.var.space in ("vmem", "smem"):
            return (
                f"{part} is written back, but the kernel never wrote it",
                "its block",
                "Store to the whole output block before the grid moves on.",
            )
        if not _is_tiled(record, touch):
            hint = "No store or DMA of the kernel writes that part. Check their slices and bounds."
            return f"{part} is never written, and {effect}", "the call", hint
        hint = "Check that the grid and the index map cover the whole array; pl.cdiv rounds up."
        return f"{part} is never written, and {effect}", "the output's blocks", hint
    verb = "read" if touch.how == "read" else "copied"
    hint = (
        "Write it first, or remove the garbage with jnp.where. Multiplying by zero does not: 0 * "
        "NaN is NaN."
    )
    return f"{part} is {verb} before it is written, and {effect}", f"{verb} here", hint


def find(
    record: Record, garbage: str, rerun: Rerun, raced: set[Buffer]
) -> tuple[list[Finding], bool]:
    """The findings, and whether the garbage also decides how the run ends."""
    touches = sorted(record.touches.values(), key=lambda touch: (touch.how != "read", touch.at))
    if raced or not touches:  # After a race, what was written in time depends on the order.
        touches = [t for t in touches if not any(t.var is buffer.var for buffer in raced)]
        if not touches:
            return [], False
    fixed = {buffer.var.number: garbage for buffer in raced}
    expected = outcome(record)
    flags = ["zero"] if any(is_integral(touch.var.dtype) for touch in touches) else []
    for other in (kind for kind in ("high", "low", "nan", *flags) if kind != garbage):
        changed = outcome(rerun(other, fixed))
        if changed != expected:
            break
    else:
        return [], False
    suspects = wording.grouped(touches, lambda touch: touch.var.number)
    if len(suspects) > 1:
        tried = suspects[:_MOST_SUSPECTS]
        guilty = [s for s in tried if outcome(rerun(garbage, {s[0].var.number: other})) != expected]
        suspects = guilty or suspects[_MOST_SUSPECTS:] or suspects
    steers, findings = changed[0] != expected[0], []
    for group in suspects:
        places = []
        for touch, *_ in wording.grouped(group, lambda t: wording.lines(record, t.site))[:4]:
            note = _describe(record, touch, steers)[1]
            when = wording.when(record, touch.at, touch.site) if touch.how != "output" else ""
            places += wording.locations(record, touch.site, note + when)
        headline, _, hint = _describe(record, group[0], steers)
        names = wording.devices(record, (touch.at.core for touch in group))
        text = wording.message(
            headline, "The result changes with what that memory held before.", names
        )
        findings.append(
            Finding(
                "uninitialized-read",
                text,
                hint,
                "error",
                names,
                tuple(places),
                wording.moments(group[0].at),
            )
        )
    return findings, steers
