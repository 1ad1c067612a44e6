"""Adds up what all the tests or scripts saw, for the reports and the baseline."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from pallas_lab.gating import baseline
from pallas_lab.gating.gate import Seen
from pallas_lab.results.allowing import NEVER_ALLOWED
from pallas_lab.results.finding import Finding
from pallas_lab.text import plural


@dataclasses.dataclass
class Entry:
    """One finding, and the tests that had it."""

    finding: Finding
    tests: list[str]

    @property
    def id(self) -> str:
        return self.finding.details["id"]

    @property
    def allowed_by(self) -> str:
        return self.finding.details.get("allowed_by", "")

    @property
    def headline(self) -> str:
        return self.finding.message.partition("\n")[0]

    @property
    def where(self) -> str:
        return next(map(str, self.finding.locations), "")


class Tally:
    def __init__(self, topology: str, accepted: Sequence[baseline.Accepted] = ()) -> None:
        self.topology, self._accepted = topology, accepted
        self.calls: dict[str, int] = {}
        self._entries: dict[tuple[str, str], Entry] = {}
        self._matched: dict[str, bool] = {}
        self._completed: set[str] = set()

    def add(self, seen: Seen) -> None:
        if seen.calls:
            self.calls[seen.test] = self.calls.get(seen.test, 0) + seen.calls
        for finding in map(Finding.from_json, seen.findings):
            entry = Entry(finding, [])
            # A marker may allow it in one test, while it fails another.
            self._entries.setdefault((entry.id, entry.allowed_by), entry).tests.append(seen.test)
        for name, matched in seen.allowances.items():
            if matched or seen.is_complete:
                self._matched[name] = matched or self._matched.get(name, False)
        self._completed.update([seen.test] if seen.is_complete else [])

    @property
    def entries(self) -> list[Entry]:
        """In an order that does not depend on that of the tests."""
        return [
            Entry(entry.finding, sorted(set(entry.tests)))
            for _, entry in sorted(self._entries.items())
        ]

    def _is_stale(self, accepted: baseline.Accepted) -> bool:
        is_seen = any(its_id == accepted.id for its_id, _ in self._entries)
        return not is_seen and self._completed.issuperset(accepted.tests)

    def unused_allowances(self) -> list[str]:
        """Only of the tests that ran to their end."""
        stale = [f"baseline: {one.id}" for one in self._accepted if self._is_stale(one)]
        return sorted(name for name, matched in self._matched.items() if not matched) + stale

    def lines(self) -> list[str]:
        """For the terminal: each failing finding with its id, and counts of the rest."""
        entries = self.entries
        lines = [f"{e.id}  {e.where}: {e.headline}" for e in entries if e.finding.fails]
        allowed = sum(entry.finding.allowed for entry in entries)
        warnings = [e for e in entries if not e.finding.fails and not e.finding.allowed]
        lines += [f"{e.id} (warning)  {e.where}: {e.headline}" for e in warnings]
        lines += [f"{plural(allowed, 'finding')} allowed"] * bool(allowed)
        return lines + [f"allows nothing: {name}" for name in self.unused_allowances()]

    def update_baseline(self, path: Path) -> int:
        """Accepts the errors that nothing else allows. Entries of tests that did not run stay."""
        with baseline.updating(path) as stored:
            kept = {one.id: one for one in stored.findings if not self._is_stale(one)}
            for entry in self.entries:
                if entry.allowed_by == "baseline" and entry.finding.kind != NEVER_ALLOWED:
                    before = kept.get(entry.id, baseline.Accepted(entry.id))
                    tests = sorted({*before.tests} - self._completed | {*entry.tests})
                    facts = entry.headline, entry.where, tests, before.reason
                    kept[entry.id] = baseline.Accepted(entry.id, *facts)
            stored.findings = list(kept.values())
        self._accepted = stored.findings
        return len(kept)
