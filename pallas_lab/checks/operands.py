"""What a kernel must and must not store to: `input-overwritten`, and aliased outputs."""

from collections.abc import Collection

from pallas_lab.checks import wording
from pallas_lab.checks.evidence import Evidence
from pallas_lab.checks.stops import findings_of
from pallas_lab.program.dataflow import is_used_after
from pallas_lab.program.ir import Op, Operand, Var
from pallas_lab.record.events import WRITES, Copy
from pallas_lab.record.faults import Fault
from pallas_lab.record.run_record import Moment, Record
from pallas_lab.results.finding import Finding


def _operands(record: Record) -> list[tuple[Op, Operand]]:
    calls = [site.kernel for site in record.sites if site.name == "enter" and site.kernel]
    return [(call, operand) for call in calls for operand in call.params["kernel"].operands]


def _first_writes(record: Record, refs: Collection[Var]) -> dict[int, Moment]:
    """For each buffer of these refs, the first write that the kernel itself makes."""
    watched = {n for n, buffer in enumerate(record.buffers) if buffer.var in refs}
    found: dict[int, Moment] = {}
    for at, event in record.events() if watched else ():
        for buffer, _, use in event.uses():
            if (
                buffer in watched
                and use in WRITES
                and record.sites[event.site].name != "block_copy"
            ):
                found.setdefault(buffer, at)
    return found


def _is_plain_input(call: Op, operand: Operand) -> bool:
    """An array in HBM that the kernel's caller takes to be left as it was."""
    kernel = call.params["kernel"]
    is_aliased = any(
        o.alias is not None and kernel.operands[o.alias] is operand for o in kernel.operands
    )
    is_value = not (operand.is_output or operand.array.space or operand.tiling)
    return is_value and operand.ref.space == "hbm" and not is_aliased


def find_overwritten(evidence: Evidence) -> list[Finding]:
    record, faults = evidence.record, []
    inputs = {
        operand.ref: (call, operand)
        for call, operand in _operands(record)
        if _is_plain_input(call, operand) and operand.ref in call.params["kernel"].stored_refs
    }
    for buffer, at in _first_writes(record, inputs).items():
        call, operand = inputs[record.buffers[buffer].var]
        site = record.event(at).site
        if record.sites[site].kernel is not call:  # The kernel that began with it as an output.
            continue
        is_used = is_used_after(evidence.program.main, call, operand.array)
        who = "This function uses it afterwards, and" if is_used else "Whoever else holds the array"
        message = (
            f"the kernel writes to {operand.ref.name}, an input that is not aliased\n"
            f"{who} would see it changed on a chip; here it stays as it was."
        )
        hint = "Alias it to an output with input_output_aliases, or write to an output."
        fault = Fault(
            "input-overwritten", site, message, hint, severity="error" if is_used else "warning"
        )
        faults.append((at, fault))
    return findings_of(record, faults)


def find_unstored(evidence: Evidence) -> list[Finding]:
    """A whole aliased output starts with its input's values here. Chips have given zeros."""
    record = evidence.record
    refs = {
        o.ref for _, o in _operands(record) if o.alias is not None and o.tiling and o.tiling.whole
    }
    if not refs or not evidence.records_accesses:
        return []
    stored, faults = _first_writes(record, refs), []
    for at, event in record.events():
        if not isinstance(event, Copy) or event.source in stored:
            continue
        ref = record.buffers[event.source].var
        if ref in refs and record.sites[event.site].name == "block_copy":
            message = (
                f"{ref.name}{wording.on(record, at.core)} is written back but never stored to\n"
                "It keeps its aliased input's values here; a chip was reported to give zeros."
            )
            hint = "Copy the input to the output in the kernel, or leave both in HBM with pl.ANY."
            faults.append(
                (at, Fault("uninitialized-read", event.site, message, hint, severity="warning"))
            )
    return findings_of(record, faults)
