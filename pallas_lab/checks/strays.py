"""`out-of-bounds` loads of scalars, which kernels make on purpose and then discard."""

import msgspec

from pallas_lab.checks.evidence import Evidence, Outcome, Rerun
from pallas_lab.checks.stops import findings_of
from pallas_lab.record.faults import Fault
from pallas_lab.record.run_record import Record
from pallas_lab.results.finding import Finding


def matter(record: Record, rerun: Rerun) -> bool:
    """Whether the run changes with what such loads give. If so, the first must be a fault."""
    if not record.strays:
        return False
    expected = Outcome.of(record)
    return any(Outcome.of(rerun(stray=kind)) != expected for kind in ("low", "high", "nan"))


def _harmless(fault: Fault) -> Fault:
    return msgspec.structs.replace(
        fault,
        message=f"{fault.message}\nNothing in this run depends on the value.",
        hint="Clamp the index, or move the load under the condition that guards its use.",
        severity="warning",
    )


def find(evidence: Evidence) -> list[Finding]:
    record = evidence.record
    return findings_of(record, [(at, _harmless(fault)) for at, fault in record.strays])
