"""`parallel_loop` promises that no turn depends on what another does to memory."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pallas_lab.checks import equal_writes, wording
from pallas_lab.checks.evidence import Evidence
from pallas_lab.checks.overlaps import clusters, overlapping
from pallas_lab.checks.race_search import Access
from pallas_lab.program.ir import Var
from pallas_lab.record import regions
from pallas_lab.record.events import Add, Free, Load, Store, Turn, Use
from pallas_lab.record.run_record import Record
from pallas_lab.results.finding import Finding


class _Entry(NamedTuple):
    """`loop` numbers one run of a loop on one core."""

    loop: int
    turn: int
    access: Access


def _entries(record: Record) -> dict[Var, list[_Entry]]:
    """An access is listed once for each loop that it is in."""
    found: dict[Var, list[_Entry]] = collections.defaultdict(list)
    own_to_a_turn, count = set(), 0
    for core, log in enumerate(record.cores):
        running: dict[int, tuple[int, int]] = {}  # By site, outermost first.
        for position, event in enumerate(log.events):
            if isinstance(event, Turn) and event.index is not None:
                count += 1
                running[event.site] = running.get(event.site, (count,))[0], event.index
            elif isinstance(event, Turn):
                frames = record.sites[event.site].frames  # A loop with no turns was never listed.
                running = {s: at for s, at in running.items() if record.sites[s].frames != frames}
            elif isinstance(event, Free):
                own_to_a_turn |= {(loop, event.buffer) for loop, _ in running.values()}
            elif running and isinstance(event, Load | Store | Add):
                access = Access(
                    core, position, event.uses()[0][2], event.site, event.buffer, event.region
                )
                listed = found[record.buffers[event.buffer].var]
                listed += (_Entry(loop, turn, access) for loop, turn in running.values())
    return {
        var: [entry for entry in entries if (entry.loop, entry.access.buffer) not in own_to_a_turn]
        for var, entries in found.items()
    }


def _dependences(entries: list[_Entry]) -> Iterator[tuple[_Entry, _Entry]]:
    """Pairs from different turns, the earlier first. Atomic adds may collide with each other."""
    if all(entry.access.use is Use.LOAD for entry in entries):
        return
    boxes = np.array([regions.bounds(entry.access.region) or (0, 1) for entry in entries])
    loops, turns, buffers, uses = np.array(
        [(*e[:2], e.access.buffer, e.access.use) for e in entries]
    ).T
    labels = clusters(loops * (buffers.max() + 1) + buffers, boxes)
    is_added = (np.bincount(labels, uses == Use.ADD) > 0)[labels]
    leads = (uses == Use.STORE) | ((uses == Use.LOAD) & is_added)
    settled = np.zeros(loops.max() + 1, bool)
    for ones, others in overlapping(labels, boxes, leads, lambda: settled[loops]):
        differ = (turns[ones] != turns[others]) & (uses[ones] + uses[others] > 2 * Use.LOAD)
        for pair in np.sort([ones[differ], others[differ]], 0).T.tolist():
            first, second = (entries[n] for n in pair)
            if regions.intersection(first.access.region, second.access.region) is not None:
                settled[first.loop] |= first.access.writes
                yield first, second


def _only_repeats(evidence: Evidence, entries: list[_Entry], loops: set[int]) -> bool:
    """Whether all that these loops do to a ref is to store the same in every turn."""
    inside = [entry for entry in entries if entry.loop in loops]
    by_loop = wording.grouped(inside, lambda entry: entry.loop)
    return all(entry.access.use is Use.STORE for entry in inside) and equal_writes.are_repeats(
        evidence, ([entry.access for entry in group] for group in by_loop)
    )


def _finding(record: Record, first: _Entry, second: _Entry, repeats: bool) -> Finding:
    earlier, later = first.access, second.access
    shared = regions.intersection(earlier.region, later.region) or ()
    part = record.buffers[earlier.buffer].describe(shared) + wording.on(record, earlier.core)
    verbs = ["written" if access.writes else "read" for access in (earlier, later)]
    headline = f"{part} is {verbs[0]} in one turn of a parallel_loop, and {verbs[1]} in a later one"
    why = "The turns may run in any order, or at once."
    if not earlier.writes:
        why += " Working kernels do this where the carry makes the write wait for the read."
    if repeats:
        why += " All store the same values in this run, so the order does not show."
    places = [
        place
        for entry, verb in zip((first, second), verbs, strict=True)
        for place in wording.locations(record, entry.access.site, f"{verb} at index {entry.turn}")
    ]
    details = wording.moments(earlier.at, later.at) | {"writes": [earlier.writes, later.writes]}
    return Finding(
        "race",
        f"{headline}\n{why}",
        "Use pl.loop, or pass the value in the carry.",
        "error" if earlier.writes and not repeats else "warning",
        wording.devices(record, [earlier.core]),
        tuple(places),
        details,
    )


def find(evidence: Evidence) -> list[Finding]:
    record = evidence.record
    if not evidence.checks_order or all(site.name != "turn" for site in record.sites):
        return []
    entries, findings = _entries(record), []
    pairs = (pair for listed in entries.values() for pair in _dependences(listed))
    for group in wording.grouped(
        pairs, lambda pair: tuple(wording.lines(record, e.access.site) for e in pair)
    ):
        by_var = wording.grouped(group, lambda pair: record.buffers[pair[0].access.buffer].var)
        repeats = all(
            _only_repeats(
                evidence,
                entries[record.buffers[own[0][0].access.buffer].var],
                {first.loop for first, _ in own},
            )
            for own in by_var
        )
        findings.append(_finding(record, *min(group, key=lambda pair: pair[0].access.at), repeats))
    return findings
