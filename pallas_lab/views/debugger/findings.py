"""Findings, with their lines and moments placed in the trace."""

from typing import Any

import numpy as np

from pallas_lab.results.finding import Finding
from pallas_lab.results.schema import SEMAPHORE_OPERATIONS
from pallas_lab.results.trace import Columns

_LEFT_OVER = ("semaphore-leak", "unwaited-dma")
_WAIT = SEMAPHORE_OPERATIONS.index("wait")


def event_time_ns(
    catalog: dict[str, Any], tables: dict[str, Columns], lane: int, event: int
) -> float:
    """When an event began; for one that left no row, when the row before it ended."""
    before = 0.0
    for name in ("dmas", "accesses", "semaphores"):
        table = tables[name]
        own = table["lane"] == lane
        if (rows := np.flatnonzero(own & (table["event"] == event))).size:
            return float(table["start_ns"][rows[0]])
        before = max(before, table["start_ns"][own & (table["event"] < event)].max(initial=0))
    spans = tables["spans"]
    later = spans["start_ns"][(spans["lane"] == lane) & (spans["event"] >= event)]
    return float(max(before, later.min(initial=catalog["lanes"][lane]["end_ns"])))


def _settled_ns(catalog: dict[str, Any], tables: dict[str, Columns]) -> float:
    """When the last core has stopped, and the last copy and signal have arrived."""
    arrivals = (tables[name]["end_ns"].max(initial=0) for name in ("dmas", "semaphores"))
    return float(max(*arrivals, *(lane["end_ns"] for lane in catalog["lanes"])))


def event_at(tables: dict[str, Columns], lane: int, time_ns: float) -> int:
    """The first event of a core that is not over at a time."""
    events = [np.iinfo(np.int32).max] if time_ns else [0]
    for name in ("dmas", "accesses", "semaphores"):
        table = tables[name]
        ends = table["start_ns"]
        if name == "semaphores":
            ends = np.where(table["operation"] == _WAIT, table["end_ns"], ends)
        events += table["event"][(table["lane"] == lane) & (ends >= time_ns)].tolist()
    return min(events)


def describe(
    finding: Finding, catalog: dict[str, Any], tables: dict[str, Columns]
) -> dict[str, Any]:
    files = {file["path"]: n for n, file in enumerate(catalog["files"])}
    details = finding.details
    moments = [
        {**moment, "time_ns": event_time_ns(catalog, tables, moment["lane"], moment["event"])}
        for moment in details.get("moments", ())
    ]
    time_ns: float | None
    if details.get("waits") or finding.kind in _LEFT_OVER:
        time_ns = _settled_ns(catalog, tables)
    else:
        time_ns = moments[0]["time_ns"] if moments else None
    return {
        "kind": finding.kind,
        "severity": finding.severity,
        "allowed": finding.allowed,
        "message": finding.message,
        "hint": finding.hint,
        "places": [
            {
                "file": files.get(place.file, -1),
                "line": place.line,
                "label": str(place),
                "source": place.source,
                "note": place.note,
            }
            for place in finding.locations
        ],
        "time_ns": time_ns,
        "moments": moments,
        "writes": details.get("writes", []),
        "waits": details.get("waits", []),
    }
