"""The options that pytest and `pallas-lab check` share, and the block that applies them."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from pallas_lab.dispatch.interception import check_kinds, watching
from pallas_lab.dispatch.source_lines import lines_of
from pallas_lab.errors import PallasLabError
from pallas_lab.files import file_path
from pallas_lab.gating import baseline
from pallas_lab.gating.gate import Gate, Policy
from pallas_lab.gating.report_files import report_path, write_report
from pallas_lab.gating.tally import Tally
from pallas_lab.results.run import Run
from pallas_lab.text import plural
from pallas_lab.topology import Topology


def known_kinds(kinds: Collection[str]) -> Collection[str]:
    """The simulator's kinds, and lint's."""
    check_kinds([kind for kind in kinds if kind != "compile-error"])
    return kinds


@dataclasses.dataclass(frozen=True)
class Settings:
    topology: Topology
    policy: Policy
    reports: Sequence[Path]
    baseline_path: Path | None
    accepted: Sequence[baseline.Accepted]

    @classmethod
    def of(
        cls,
        topology: Topology,
        allow: Collection[str],
        reports: Sequence[str],
        baseline_file: str | None,
        update_baseline: bool,
        lint_fails: bool,
    ) -> "Settings":
        """Raises `PallasLabError` for a wrong one, before anything has run."""
        if update_baseline and baseline_file is None:
            raise PallasLabError("To update a baseline, name its file too.")
        path = None if baseline_file is None else file_path(baseline_file).absolute()
        is_new = path is None or (update_baseline and not path.exists())
        if path is not None and not path.parent.is_dir():
            raise PallasLabError(f"The baseline's folder {path.parent} does not exist.")
        accepted = [] if path is None or is_new else baseline.read(path).findings
        ids = {one.id for one in accepted}
        policy = Policy(known_kinds(allow), ids, update_baseline, lint_fails)
        return cls(topology, policy, list(map(report_path, reports)), path, accepted)

    def tally(self) -> Tally:
        return Tally(self.topology.name, self.accepted)

    @contextlib.contextmanager
    def simulating(
        self, gate: Gate, never_raise: Collection[str], **options: Any
    ) -> Iterator[list[Run]]:
        def on_call(traced: Any) -> None:
            gate.note_lines(lines_of(traced))

        with watching(self.topology, on_call, never_raise, options, review=gate.review) as runs:
            yield runs

    def finish(self, tally: Tally, root: Path) -> list[str]:
        """Writes the files, and says what it wrote."""
        said = []
        if self.policy.accepts_all and self.baseline_path is not None:
            count = tally.update_baseline(self.baseline_path)
            said.append(f"the baseline {self.baseline_path} now has {plural(count, 'finding')}")
        for path in self.reports:
            write_report(path, tally, root)
            said.append(f"wrote {path}")
        return said
