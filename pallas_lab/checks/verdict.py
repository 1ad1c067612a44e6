"""All the checks, with the likeliest cause first."""

from pallas_lab.checks import deadlock, entry, leaks, races, stops, strays, uninitialized
from pallas_lab.checks.ordering import Ordering
from pallas_lab.results.finding import Finding
from pallas_lab.simulator.record import Record

KINDS = (
    "internal-error",
    "unsupported",
    "limit",
    "bad-device-id",
    "out-of-bounds",
    "failed-check",
    "deadlock",
    "output-revisit",
    "unwaited-dma",
    "semaphore-leak",
    "unsynchronized-entry",
    "race",
    "uninitialized-read",
    "nan",
    "schedule-dependent",
)


def judge(
    record: Record,
    dma_order: str | None,
    garbage: str = "",
    rerun: uninitialized.Rerun | None = None,
) -> list[Finding]:
    """Ordering is left unchecked without `dma_order`, and unwritten memory without `rerun`."""
    findings = [
        *stops.find(record),
        *stops.find_polls(record),
        *strays.find(record),
        *deadlock.find(record),
        *leaks.find(record),
    ]
    raced: set = set()
    if dma_order and not any(finding.kind == "limit" for finding in findings):
        ordering = Ordering(record, dma_order)
        found, raced = races.find(record, ordering, dma_order)
        findings += found + entry.find(record, ordering)
    garbled, steers = uninitialized.find(record, garbage, rerun, raced) if rerun else ([], False)
    findings = sorted(
        findings + ([] if steers else garbled),
        key=lambda f: (f.severity != "error", KINDS.index(f.kind)),
    )
    return (garbled if steers else []) + findings
