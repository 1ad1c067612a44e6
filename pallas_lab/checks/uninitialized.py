"""`uninitialized-read`: the program's result changes with the garbage in unwritten memory."""

import dataclasses
from collections.abc import Callable
from typing import Any

from pallas_lab.checks import nan_trail, wording
from pallas_lab.checks.evidence import Evidence, Outcome, Rerun
from pallas_lab.program.ir import is_integral
from pallas_lab.record import regions
from pallas_lab.record.run_record import Record, Touch
from pallas_lab.results.finding import Finding
from pallas_lab.text import slice_text

_MOST_SUSPECTS = 8
_MOST_LINES = 4
Suspects = list[list[Touch]]
Garbage = dict[int, str]  # Its kind, by the number of a variable.


def _is_tiled(record: Record, touch: Touch) -> bool:
    call = record.sites[touch.site].kernel
    return call is None or all(o.ref is not touch.var for o in call.params["kernel"].operands)


def _is_masked_out(record: Record, touch: Touch) -> bool:
    return record.sites[touch.site].name == "vector_load" and not touch.var.space


def _explanation(record: Record, touch: Touch) -> str:
    if touch.is_inferred:
        return "Nothing documents what such a lane holds. JAX's tests never rely on it."
    if _is_masked_out(record, touch):
        return "Such a lane holds garbage."
    return "The result changes with what that memory held before."


def _describe(record: Record, touch: Touch, steers: bool) -> tuple[str, str, str]:
    """The headline, the line's note and the hint."""
    effect = "decides an index, a branch or a count" if steers else "reaches an output"
    if _is_masked_out(record, touch):
        headline = f"a masked-out lane{wording.on(record, touch.at.core)} {effect}"
        return headline, "loaded here", "Replace those lanes with jnp.where(mask, loaded, 0)."
    part = (touch.var.name or "an empty array") + slice_text(
        regions.bounds(touch.region), touch.var.shape
    )
    is_block = touch.var.space in ("vmem", "smem")
    if touch.how != "output" or is_block:
        part += wording.on(record, touch.at.core)
    elif len(record.mesh.devices) > 1:  # The array is the device's, whichever core was to write it.
        part += f" on {record.cores[touch.at.core].device_name}"
    if touch.how == "output":
        if is_block:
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


def _guilty(suspects: Suspects, matters: Callable[[list[Touch]], bool]) -> Suspects:
    """Those whose garbage changes the result alone; failing that, those that were not cleared."""
    if len(suspects) == 1:
        return suspects
    guilty = list(filter(matters, suspects[:_MOST_SUSPECTS]))
    return guilty or suspects[_MOST_SUSPECTS:] or suspects


def _finding(record: Record, lines: Suspects, steers: bool) -> Finding:
    places = []
    for touch, *_ in lines[:_MOST_LINES]:
        when = wording.when(record, touch.at, touch.site) if touch.how != "output" else ""
        places += wording.locations(record, touch.site, _describe(record, touch, steers)[1] + when)
    first = lines[0][0]
    headline, _, hint = _describe(record, first, steers)
    names = wording.devices(record, (touch.at.core for line in lines for touch in line))
    text = wording.message(headline, _explanation(record, first), names)
    details = wording.moments(first.at) | {"steers": steers}
    finding = Finding("uninitialized-read", text, hint, "error", names, tuple(places), details)
    return dataclasses.replace(finding, severity="warning") if first.is_inferred else finding


def find(evidence: Evidence) -> list[Finding]:
    record, rerun = evidence.record, evidence.rerun
    if rerun is None or not record.touches:
        return []
    # After a race, what was written in time depends on the order.
    raced = {record.buffers[buffer].var for buffer in evidence.raced_buffers}
    touches = [touch for touch in record.touches if touch.var not in raced]
    if not touches:
        return []
    if not evidence.plain and nan_trail.is_harmless(evidence.program, record, touches):
        return []
    touches.sort(key=lambda touch: (touch.how != "read", touch.at))
    fixed = {var.number: "nan" for var in raced}
    certain = [touch for touch in touches if not touch.is_inferred]
    inferred = [touch for touch in touches if touch.is_inferred]
    # Garbage that gives only a warning must not hide any that gives an error.
    harmless = {touch.var.number: "zero" for touch in inferred}
    errors = _search(record, rerun, certain, fixed, harmless)
    return errors or _search(record, rerun, inferred, fixed, {})


def _search(
    record: Record, rerun: Rerun, touches: list[Touch], fixed: Garbage, set_aside: Garbage
) -> list[Finding]:
    """The garbage in `fixed` stays as it was, and that in `set_aside` is replaced in every run."""

    def outcome(garbage_in: Garbage, **changes: Any) -> Outcome:
        changes["garbage_in"] = set_aside | garbage_in
        return Outcome.of(rerun(replicas=record.replicas, **changes))

    if not touches:
        return []
    expected = outcome({}) if set_aside else Outcome.of(record)
    flags = ["zero"] if any(is_integral(touch.var.dtype) for touch in touches) else []
    for other in ("high", "low", *flags):
        if (changed := outcome(fixed, garbage=other)) != expected:
            break
    else:
        return []

    def buffer_matters(group: list[Touch]) -> bool:
        return outcome({group[0].var.number: other}) != expected

    def line_matters(line: list[Touch]) -> bool:
        sites = {touch.site for touch in line}
        return outcome({}, garbage_at=(sites, line[0].var, other)) != expected

    findings = []
    for group in _guilty(wording.grouped(touches, lambda touch: touch.var.number), buffer_matters):
        lines = wording.grouped(group, lambda touch: wording.lines(record, touch.site))
        steers = changed.ending != expected.ending
        findings.append(_finding(record, _guilty(lines, line_matters), steers))
    return findings
