"""`deadlock`: who waits for what, and who could have ended the wait."""

from typing import Any

from pallas_lab.checks import wording
from pallas_lab.checks.evidence import Evidence
from pallas_lab.checks.missing_signals import find_cause
from pallas_lab.record.run_record import Blocked, Record
from pallas_lab.results.finding import Finding, Location
from pallas_lab.text import plural

_SHOWN = 6


def _amount(record: Record, blocked: Blocked, count: int) -> str:
    assert blocked.semaphore is not None
    return plural(count, "byte" if record.semaphores[blocked.semaphore].kind == "dma" else "signal")


def _awaited(blocked: Blocked) -> list[int]:
    return [blocked.signaller[0]] if blocked.signaller else list(blocked.absent)


def _what(record: Record, blocked: Blocked) -> str:
    site = record.sites[blocked.site]
    if blocked.semaphore is not None:
        return record.semaphores[blocked.semaphore].name
    return site.role or f"the {site.name.replace('_', ' ')}"


def _state(record: Record, blocked: Blocked) -> str:
    if blocked.semaphore is None:
        return (
            f"waits at {_what(record, blocked)} for {wording.core_name(record, blocked.absent[0])}"
        )
    needed = _amount(record, blocked, blocked.amount)
    return f"waits for {needed} on {_what(record, blocked)}, which holds {blocked.held:,}"


def _path(core: int, by_core: dict[int, Blocked], seen: set[int]) -> list[int]:
    """Who waits for whom from this core on, up to one that was seen before or is not stuck."""
    path = [core]
    while core not in seen and core in by_core and (awaited := _awaited(by_core[core])):
        seen.add(core)
        path.append(core := awaited[0])
    return path


def _cycle(start: Blocked, by_core: dict[int, Blocked], seen: set[int] | None = None) -> list[int]:
    path = _path(start.at.core, by_core, set() if seen is None else seen)
    return path[path.index(path[-1]) : -1]


def _in_cycles(by_core: dict[int, Blocked]) -> set[int]:
    seen: set[int] = set()
    return {core for blocked in by_core.values() for core in _cycle(blocked, by_core, seen)}


def _last_credit(record: Record, blocked: Blocked) -> list[Location]:
    for core, log in enumerate(record.cores):
        for event in reversed(log.events):
            for semaphore, amount in record.credits(event):
                if semaphore == blocked.semaphore:
                    sender = wording.on(record, core).replace(" on", " from")
                    note = f"gave it {_amount(record, blocked, amount)}{sender}"
                    return wording.locations(record, event.site, note)
    return []


def _explain(record: Record, root: Blocked, by_core: dict[int, Blocked]) -> tuple[str, str]:
    cycle = [wording.core_name(record, core) for core in _cycle(root, by_core)]
    if len(cycle) > 1:
        shown = cycle if len(cycle) <= _SHOWN else [*cycle[: _SHOWN - 2], "...", cycle[-1]]
        hint = "Have each device signal or start its copy before it waits."
        return f"Each waits for the next: {' -> '.join([*shown, cycle[0]])}.", hint
    if root.semaphore is None:
        return "", "Every device must reach each collective and each kernel that has a barrier."
    hint = "Match each wait to the signals that are sent, on every path and every device."
    if record.semaphores[root.semaphore].kind == "dma":
        hint = "Wait only for copies that were started, with a descriptor of the same size."
    if cycle:
        return "Only this core would signal it again, and it does so after the wait.", hint
    if root.signaller:
        return (
            f"{wording.core_name(record, root.signaller[0])} would signal it, but is stuck too.",
            hint,
        )
    return "Nothing that is left to run signals it.", hint


def _edge(record: Record, blocked: Blocked) -> dict[str, Any]:
    return {
        "lane": blocked.at.core,
        "site": blocked.site,
        "on": _what(record, blocked),
        "held": blocked.held,
        "needed": blocked.amount,
        "waits_for": _awaited(blocked),
    }


def find(evidence: Evidence) -> list[Finding]:
    record = evidence.record
    if not record.blocked or record.halted:  # After a fault, the rest merely wait for that core.
        return []
    by_core = {blocked.at.core: blocked for blocked in record.blocked}

    in_cycles = _in_cycles(by_core)

    def distance(blocked: Blocked) -> int:
        if not any(core in by_core for core in _awaited(blocked)):
            return int(blocked.semaphore is None)
        return 2 if blocked.at.core in in_cycles else 3

    ranked = sorted(record.blocked, key=distance)
    root, places = ranked[0], []
    for first, *others in wording.grouped(ranked, lambda b: wording.lines(record, b.site))[:_SHOWN]:
        who = wording.core_name(record, first.at.core)
        state = "is stuck here" if first is root else _state(record, first)
        note = f"{who} {state}{wording.when(record, first.at, first.site)}"
        places += wording.locations(
            record, first.site, note + (f" (and {len(others)} more)" if others else "")
        )
    explanation, hint = _explain(record, root, by_core)
    is_circular = len(_cycle(root, by_core)) > 1
    if cause := None if is_circular else find_cause(record, root):
        explanation, hint = cause.explanation, cause.hint
        places += cause.places
    elif root.signaller:
        note = f"{wording.core_name(record, root.signaller[0])} would signal it next here"
        places += wording.locations(record, root.signaller[1], note)
    elif root.semaphore is not None:
        places += _last_credit(record, root)
    names = wording.devices(record, by_core)
    stuck = f" {plural(len(names), 'device')} are stuck." if len(names) > 1 else ""
    headline = f"{wording.core_name(record, root.at.core)} {_state(record, root)}"
    details = wording.moments(root.at) | {"waits": [_edge(record, one) for one in record.blocked]}
    details["should_signal"] = cause.cores if cause else []
    return [
        Finding(
            "deadlock",
            f"{headline}\n{(explanation + stuck).strip()}",
            hint,
            "error",
            names,
            tuple(places),
            details,
        )
    ]
