"""What `pytest --pallas-lab` does to each test, and at the end of the session."""

import contextlib
import hashlib
import re
from collections.abc import Generator
from pathlib import Path
from typing import Any

import msgspec
import pytest

from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.tracing.chip_identity import as_chip
from pallas_lab.gating.finding_ids import ID
from pallas_lab.gating.gate import Gate, Seen
from pallas_lab.gating.settings import Settings, known_kinds
from pallas_lab.results.run import Run
from pallas_lab.text import plural

MARKER = "pallas_lab_allow"
_STATE = pytest.StashKey["_TestState"]()
_LINES_SHOWN = 50


def _markers(item: pytest.Item) -> dict[str, str]:
    """The kinds and ids that a test allows, each with the name of its marker."""
    found = {}
    for node, marker in item.iter_markers_with_node(MARKER):
        if not marker.args or not all(isinstance(key, str) for key in marker.args):
            raise PallasLabError(f"@pytest.mark.{MARKER} takes the ids or kinds of findings.")
        for key in marker.args:
            known_kinds([key.rpartition("-")[0] if ID.fullmatch(key) else key])
            # The cases of a parametrized test share its marker.
            found[key] = f"{node.nodeid.partition('[')[0]}: {MARKER}({key!r})"
    return found


class _TestState:
    def __init__(self, gate: Gate) -> None:
        self.gate = gate
        self.runs: list[Run] = []
        self.has_passed = False


class SimulatingHooks:
    def __init__(self, settings: Settings, save_folder: Path | None, **options: Any) -> None:
        self._settings, self._save_folder, self._options = settings, save_folder, options
        self._tally = settings.tally()
        self._written: list[str] = []

    @contextlib.contextmanager
    def _intercepting(self, item: pytest.Item) -> Generator[None]:
        settings = self._settings
        if _STATE not in item.stash:
            item.stash[_STATE] = _TestState(Gate(settings.policy, _markers(item)))
        state, runs = item.stash[_STATE], []
        try:
            with settings.simulating(state.gate, settings.policy.kinds, **self._options) as runs:
                yield
        finally:
            state.runs += runs
            if runs:
                item.user_properties.append(("pallas_lab_calls", len(runs)))

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, Any]:
        with as_chip(self._settings.topology):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, Any, Any]:
        with self._intercepting(item):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        with self._intercepting(item):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if (state := item.stash.get(_STATE, None)) is None:
            return report
        if report.when == "call":
            state.has_passed = report.passed
        if report.failed and (saved := self._save(item.nodeid, state.runs)):
            report.sections.append(("pallas-lab", saved))
        if report.when == "teardown":
            seen = state.gate.seen(item.nodeid, state.runs)
            seen.is_complete = state.has_passed
            # A report's attributes reach the controller of pytest-xdist.
            report.pallas_lab = msgspec.json.encode(seen).decode()
            del item.stash[_STATE]
        return report

    def _save(self, test: str, runs: list[Run]) -> str:
        faulty = next((run for run in runs if not run.ok), None)
        if self._save_folder is None or faulty is None:
            return ""
        stem = re.sub(r"[^\w.-]+", "_", test.rpartition("/")[2], flags=re.ASCII)[:100]
        path = self._save_folder / f"{stem}-{hashlib.sha256(test.encode()).hexdigest()[:6]}.plrun"
        try:
            faulty.save(path)
        except PallasLabError as error:
            return f"The run was not saved. {error}"
        return f"The run is saved: lab.load({str(path)!r})"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if text := getattr(report, "pallas_lab", None):
            self._tally.add(msgspec.json.decode(text, type=Seen))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workerinput") or session.config.getoption("collectonly"):
            return
        try:
            self._written = self._settings.finish(self._tally, session.config.rootpath)
        except PallasLabError as error:
            self._written = [str(error)]
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if calls := self._tally.calls:
            counts = f"{plural(sum(calls.values()), 'kernel call')} in {plural(len(calls), 'test')}"
            terminalreporter.write_line(f"pallas-lab: simulated {counts} on {self._tally.topology}")
        else:
            message = "pallas-lab: no Pallas call was intercepted, so no kernel was checked"
            terminalreporter.write_line(message, yellow=True, bold=True)
        lines = self._tally.lines()
        if len(lines) > _LINES_SHOWN:
            lines[_LINES_SHOWN:] = [
                f"and {len(lines) - _LINES_SHOWN:,} more lines: ask for a report"
            ]
        for line in lines + self._written:
            terminalreporter.write_line(f"pallas-lab: {line}")
