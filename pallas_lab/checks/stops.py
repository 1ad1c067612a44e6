"""Faults that the simulator met as it ran, and control flow that read a semaphore."""

from pallas_lab.checks import wording
from pallas_lab.results.finding import Finding
from pallas_lab.simulator.record import Record


def find(record: Record) -> list[Finding]:
    findings = []
    faults = sorted(record.faults, key=lambda entry: entry[0])
    for group in wording.grouped(faults, lambda e: (e[1].kind, wording.lines(record, e[1].site))):
        at, fault = group[0]
        names = wording.devices(record, (moment.core for moment, _ in group))
        note = (
            wording.on(record, at.core) + wording.when(record, at, fault.site, fault.step)
        ).strip(", ")
        places = wording.locations(record, fault.site, note, fault.frames)
        hint = fault.hint
        if fault.kind == "limit" and any(
            moment.core == at.core for moment, _ in record.polls.values()
        ):
            hint = f"It polls a semaphore that may never be signalled. {hint}"
        text = wording.message(fault.message, "", names)
        findings.append(
            Finding(fault.kind, text, hint, "error", names, tuple(places), wording.moments(at))
        )
    return findings


def find_polls(record: Record) -> list[Finding]:
    findings = []
    for group in wording.grouped(
        sorted(record.polls.values()), lambda e: wording.lines(record, e[1])
    ):
        at, site = group[0]
        findings.append(
            Finding(
                "schedule-dependent",
                "control flow depends on a semaphore's count\n"
                "The verdict covers the counts seen in this run; the chip may see others.",
                "Where you can, wait for the count instead of reading it.",
                "warning",
                wording.devices(record, (moment.core for moment, _ in group)),
                tuple(wording.locations(record, site, "")),
                wording.moments(at),
            )
        )
    return findings
