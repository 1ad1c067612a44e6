"""All the checks, with the likeliest cause first."""

from collections.abc import Callable

from pallas_lab.checks import (
    deadlock,
    entry,
    leaks,
    nans,
    operands,
    parallel_loops,
    races,
    scoped_buffers,
    stops,
    strays,
    uninitialized,
)
from pallas_lab.checks.evidence import Check, Evidence
from pallas_lab.results.finding import Finding

CHECKS = (
    stops.of_kinds("internal-error", "unsupported", "limit", "bad-device-id", "out-of-bounds"),
    Check(("out-of-bounds",), strays.find),
    stops.of_kinds("failed-check", "false-promise", "deadlock"),
    Check(("deadlock",), deadlock.find),
    stops.of_kinds("output-revisit"),
    Check(("unwaited-dma", "semaphore-leak"), leaks.find),
    Check(("unsynchronized-entry",), entry.find),
    Check(("unsynchronized-entry", "race"), scoped_buffers.find),
    Check(("race",), races.find),
    Check(("race",), parallel_loops.find),
    stops.of_kinds("race"),
    Check(("input-overwritten",), operands.find_overwritten),
    Check(("uninitialized-read",), uninitialized.find),
    Check(("uninitialized-read",), operands.find_unstored),
    stops.of_kinds("uninitialized-read"),
    Check(("nan",), nans.find),
    stops.of_kinds("overflow", "schedule-dependent"),
)
KINDS = tuple(dict.fromkeys(kind for check in CHECKS for kind in check.kinds))


def _rank(finding: Finding) -> tuple[bool, bool, int]:
    """Garbage that steers the run comes first, since the other faults may follow from it."""
    return not finding.details.get("steers"), finding.severity != "error", KINDS.index(finding.kind)


def judge(evidence: Evidence, announce: Callable[[str], object] = str) -> list[Finding]:
    for check in CHECKS:
        announce(f"checking for {check.kinds[-1]}")
        evidence.earlier += check.find(evidence)
    return sorted(evidence.earlier, key=_rank)
