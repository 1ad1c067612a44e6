"""`race`: two overlapping accesses, one a write, that nothing orders."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable

from pallas_lab.checks import completion, equal_writes, race_wording, wording
from pallas_lab.checks.evidence import Evidence
from pallas_lab.checks.race_search import Race, find_races
from pallas_lab.program.ir import CoreKind
from pallas_lab.record.events import Copy
from pallas_lab.record.run_record import Record
from pallas_lab.results.finding import Finding

_MOST_FINDINGS = 12
_IF_REMOTE_IN_ORDER = (
    " It is safe only if remote copies between two chips arrive in the order that they started, "
    'which JAX\'s own all-gather assumes and nothing documents. dma_order="fifo" assumes it too.'
)
_FIFO_HIDES_IT = (
    'Only dma_order="fifo" makes this safe, and local copies are known to finish out of order.'
)
_SUBCORE_IN_ORDER = (
    "It is safe if a subcore's copies in one direction finish in order. Working kernels rely on "
    "that, but nothing documents it."
)
_SCATTER_LINGERS = (
    "A scatter's wait may prove only that its rows were read. It is taken to have landed by the "
    "next barrier."
)
Lines = tuple[str, frozenset[Hashable]]


def _lines(record: Record, race: Race) -> Lines:
    """Equal for races that an author sees as one."""
    ends = frozenset((wording.lines(record, a.site), a.use) for a in (race.first, race.second))
    return record.buffers[race.buffer].var.name, ends


def _grouped(record: Record, races: Iterable[Race]) -> dict[Lines, list[Race]]:
    """Drops a line's race with itself if an earlier group blames that line for that buffer."""

    def rank(race: Race) -> tuple[object, ...]:
        first, second, _ = race
        return second.writes, second.use, record.buffers[race.buffer].core, first[:3], second[:3]

    kept: dict[Lines, list[Race]] = {}
    blamed: set[Hashable] = set()
    for group in wording.grouped(sorted(races, key=rank), functools.partial(_lines, record)):
        name, ends = lines = _lines(record, group[0])
        named = {(name, end) for end in ends}
        if len(named) > 1 or not named <= blamed:
            kept[lines] = group
        blamed |= named
    return kept


def _finding(record: Record, group: list[Race], hint_ending: str = "", caveat: str = "") -> Finding:
    """With a caveat, it is a warning."""
    race = group[0]
    what, why, hint = race_wording.diagnose(record, race)
    buffer, accesses = record.buffers[race.buffer], (race.first, race.second)
    names = wording.devices(record, {record.buffers[each.buffer].core for each in group})
    owner = f" on device {record.cores[buffer.core].device_name}" if record.mesh.axes else ""
    places = [
        place
        for access in accesses
        for place in wording.locations(record, access.site, race_wording.note(record, access))
    ]
    headline = f"{buffer.describe(race.region)}{owner} {what}"
    text = wording.message(headline, f"{why} {caveat}".strip(), names)
    details = wording.moments(race.first.at, race.second.at)
    details["writes"] = [access.writes for access in accesses]
    finding = Finding("race", text, hint + hint_ending, "error", names, tuple(places), details)
    return dataclasses.replace(finding, severity="warning") if caveat else finding


def _remaining(evidence: Evidence, queue: completion.Queue) -> set[Lines]:
    return {_lines(evidence.record, race) for race in evidence.races_assuming(queue)}


def _has_remote_copies(evidence: Evidence) -> bool:
    record = evidence.record
    copies = ((core, record.cores[core].events[n]) for core, n in evidence.ordering.copies)
    return any(isinstance(copy, Copy) and record.is_remote(core, copy) for core, copy in copies)


def _caveats(evidence: Evidence, groups: dict[Lines, list[Race]]) -> dict[Lines, str]:
    """Why a race of the SparseCore's may be harmless. Writes that differ move to a group's head."""
    record = evidence.record
    if not groups or all(log.place.kind is CoreKind.TENSOR for log in record.cores):
        return {}
    remaining = _grouped(record, evidence.races_assuming(completion.subcore_directions))
    known = {_lines(record, race) for group in remaining.values() for race in group}
    caveats = {lines: _SUBCORE_IN_ORDER for lines in groups if lines not in known}
    harmless, differing = equal_writes.judge(evidence, remaining)
    for lines in differing.keys() & groups.keys():
        groups[lines] = differing[lines] + groups[lines]
    return caveats | harmless


def _if_scatters_linger(evidence: Evidence) -> dict[Lines, list[Race]]:
    if all(site.name != "indirect_copy" for site in evidence.record.sites):
        return {}
    lingering = completion.Completion(evidence.ordering)
    if not lingering.delay_scatters():
        return {}
    return _grouped(evidence.record, find_races(lingering, evidence.accesses, plain=evidence.plain))


def find(evidence: Evidence) -> list[Finding]:
    if not evidence.checks_order:
        return []
    record, groups = evidence.record, _grouped(evidence.record, evidence.races)
    caveats, endings = _caveats(evidence, groups), {}
    if evidence.dma_order == "fifo" and evidence.accesses:
        known = {_lines(record, race) for race in evidence.races}
        hidden = _grouped(record, evidence.races_assuming(completion.remote_routes))
        hidden = {lines: group for lines, group in hidden.items() if lines not in known}
        groups, caveats = groups | hidden, caveats | dict.fromkeys(hidden, _FIFO_HIDES_IT)
    elif groups and _has_remote_copies(evidence):
        cured = groups.keys() - _remaining(evidence, completion.remote_routes)
        endings = dict.fromkeys(cured, _IF_REMOTE_IN_ORDER)
    unlanded = {k: group for k, group in _if_scatters_linger(evidence).items() if k not in groups}
    groups, caveats = groups | unlanded, caveats | dict.fromkeys(unlanded, _SCATTER_LINGERS)
    harmful = (race for race in evidence.races if _lines(record, race) not in caveats)
    evidence.raced_buffers.update(race.buffer for race in harmful)
    listed = sorted(groups, key=caveats.__contains__)[:_MOST_FINDINGS]
    findings = [_finding(record, groups[k], endings.get(k, ""), caveats.get(k, "")) for k in listed]
    if more := len(groups) - len(listed):
        text = f"{findings[-1].message} {more} more pairs of lines race, and are not listed."
        findings[-1] = dataclasses.replace(findings[-1], message=text)
    return findings
