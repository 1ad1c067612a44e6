"""Faults that the cores met as they ran."""

import functools

from pallas_lab.checks import wording
from pallas_lab.checks.evidence import Check, Evidence
from pallas_lab.record.faults import Fault
from pallas_lab.record.run_record import Moment, Record
from pallas_lab.results.finding import Finding

# Garbage that is later discarded would cause these too.
_OF_VALUES = ("overflow", "false-promise")


def findings_of(record: Record, faults: list[tuple[Moment, Fault]]) -> list[Finding]:
    def sameness(entry: tuple[Moment, Fault]) -> object:
        return entry[1].kind, entry[1].frames, wording.lines(record, entry[1].site)

    findings = []
    for group in wording.grouped(sorted(faults, key=lambda entry: entry[0]), sameness):
        at, fault = group[0]
        names = wording.devices(record, (moment.core for moment, _ in group))
        note = wording.on(record, at.core) + wording.when(record, at, fault.site, fault.step)
        places = wording.locations(record, fault.site, note.strip(", "), fault.frames)
        hint = fault.hint
        if fault.kind == "limit" and _polls(record, at.core):
            hint = f"It polls a semaphore that may never be signalled. {hint}"
        headline, _, why = fault.message.partition("\n")
        text = wording.message(headline, why, names)
        findings.append(
            Finding(
                fault.kind, text, hint, fault.severity, names, tuple(places), wording.moments(at)
            )
        )
    return findings


def _polls(record: Record, core: int) -> bool:
    return any(at.core == core and f.kind == "schedule-dependent" for at, f in record.faults)


def _find(kinds: tuple[str, ...], evidence: Evidence) -> list[Finding]:
    record = evidence.record
    faults = [entry for entry in record.faults if entry[1].kind in kinds]
    if evidence.rerun and record.touches and any(f.kind in _OF_VALUES for _, f in faults):
        sites = {fault.site for _, fault in evidence.rerun(garbage="zero").faults}
        faults = [(at, f) for at, f in faults if f.kind not in _OF_VALUES or f.site in sites]
    return findings_of(record, faults)


def of_kinds(*kinds: str) -> Check:
    return Check(kinds, functools.partial(_find, kinds))
