"""Decides which findings of one test or script are allowed, and notes all that was seen."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from pallas_lab.gating.finding_ids import enclosing, id_of
from pallas_lab.program.ir import Frame
from pallas_lab.results.allowing import NEVER_ALLOWED, allowances
from pallas_lab.results.finding import Finding
from pallas_lab.results.run import Run


@dataclasses.dataclass(frozen=True)
class Policy:
    """Attributes:
    kinds: Allowed everywhere.
    baseline: The ids that are allowed everywhere.
    accepts_all: The baseline is being written, so every error goes into it.
    lint_fails: What the compiler is sure to reject is an error, and not a warning.
    """

    kinds: Collection[str] = ()
    baseline: Collection[str] = ()
    accepts_all: bool = False
    lint_fails: bool = False


class Seen(msgspec.Struct):
    """What one test or script came to. It is plain data, which pytest-xdist can send.

    Attributes:
      findings: As JSON. Their `details` have an `id`, and `allowed_by` if they are allowed.
      allowances: For each comment and marker that applied to it, whether it matched a finding.
      is_complete: It ran to its end, so a finding that it lacks is gone.
    """

    test: str
    calls: int
    findings: list[dict[str, Any]]
    allowances: dict[str, bool]
    is_complete: bool = True


class Gate:
    """`markers` has the kinds and ids that this test allows, each with a name for the marker."""

    def __init__(self, policy: Policy, markers: dict[str, str] | None = None) -> None:
        self._policy, self._markers = policy, markers or {}
        self._lines: set[Frame] = set()

    def note_lines(self, lines: Collection[Frame]) -> None:
        """Comments are expected to match only in the functions that were checked."""
        self._lines.update(lines)

    def review(self, run: Run) -> None:
        run.findings = list(map(self._reviewed, run.findings))

    def _reviewed(self, finding: Finding) -> Finding:
        if finding.kind == "compile-error" and self._policy.lint_fails:
            finding = dataclasses.replace(finding, severity="error")
        details = {**finding.details, "id": id_of(finding)}
        if allowed_by := self._allowed_by(finding, details["id"]):
            details["allowed_by"] = allowed_by
        return dataclasses.replace(finding, allowed=bool(allowed_by), details=details)

    def _allowed_by(self, finding: Finding, its_id: str) -> str:
        if finding.kind == NEVER_ALLOWED:
            return ""
        policy = self._policy
        ways = {
            "comment": finding.allowed,
            "marker": its_id in self._markers or finding.kind in self._markers,
            "option": finding.kind in policy.kinds,
            "baseline": its_id in policy.baseline or (policy.accepts_all and finding.fails),
        }
        return next((way for way, applies in ways.items() if applies), "")

    def seen(self, test: str, runs: Sequence[Run]) -> Seen:
        findings = {f.details.get("id") or id_of(f): f for run in runs for f in run.findings}
        allowable = {key: f for key, f in findings.items() if f.kind != NEVER_ALLOWED}
        kinds = {finding.kind for finding in allowable.values()}
        matched = {name: key in allowable or key in kinds for key, name in self._markers.items()}
        named = {(p.file, p.line, f.kind) for f in allowable.values() for p in f.locations}
        lines = self._lines | {(file, line) for file, line, _ in named}
        for file in {file for file, _ in lines}:
            for line, allowed in allowances(file).items():
                outermost = enclosing(file, line)[:1]
                near = outermost[0].lines if outermost else [line]
                for kind in allowed if any((file, n) in lines for n in near) else ():
                    matched[f"{file}:{line}: allow {kind}"] = (file, line, kind) in named
        described = [_as_json(finding, key) for key, finding in findings.items()]
        return Seen(test, len(runs), described, matched)


def _as_json(finding: Finding, its_id: str) -> dict[str, Any]:
    """The rest of the details are for the debugger, and can be large."""
    details = {"id": its_id, "allowed_by": finding.details.get("allowed_by", "")}
    return dataclasses.replace(finding, details=details).to_json()
