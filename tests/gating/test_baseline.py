import linecache
import shutil
from pathlib import Path

import pytest

import pallas_lab as lab
from pallas_lab.gating import baseline
from pallas_lab.gating.finding_ids import id_of
from pallas_lab.gating.gate import Gate, Policy, Seen
from pallas_lab.gating.report_files import report_path
from pallas_lab.gating.tally import Tally
from pallas_lab.results.finding import Location
from tests.compiler.samples import blocked, double

SAMPLE = Path(__file__).with_name("samples") / "baseline_v1.json"
SOURCE = "def first():\n    copy.start()\n    copy.start()\n\ndef second():\n    copy.start()\n"


def id_at(path, text, line):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    linecache.checkcache(str(path))
    return id_of(lab.Finding("race", "on x=1", locations=(Location.at(str(path), line),)))


def test_an_id_survives_edits_elsewhere_and_tells_equal_lines_apart(tmp_path):
    ids = [id_at(tmp_path / "a/ring.py", SOURCE, line) for line in (2, 3, 6)]
    edited = "import os\n\n" + SOURCE.replace("start()", "start( )  # Why.")
    assert [id_at(tmp_path / "b/ring.py", edited, line) for line in (4, 5, 8)] == ids
    assert len(set(ids)) == 3
    assert id_at(tmp_path / "c/ring.py", SOURCE.replace("start", "wait"), 2) not in ids


def test_an_internal_error_is_never_allowed():
    finding = lab.Finding("internal-error", "ours")
    run = lab.Run("f", "simulator", "v5e", findings=[finding])
    Gate(Policy(["internal-error"], [id_of(finding)], accepts_all=True)).review(run)
    assert not run.ok


def test_an_entry_goes_only_once_its_test_has_passed_without_it(tmp_path):
    path = Path(shutil.copy(SAMPLE, tmp_path))
    test = "test_ring.py::test_gather"
    for seen, is_stale in (
        (Seen("another", 1, [], {}), False),
        (Seen(test, 1, [], {}, is_complete=False), False),
        (Seen(test, 1, [], {}), True),
    ):
        tally = Tally("v5e", baseline.read(path).findings)
        tally.add(seen)
        assert tally.unused_allowances() == ["baseline: race-3fa85f6457"] * is_stale
        tally.update_baseline(path)
        stored = baseline.read(path)
        assert [one.reason for one in stored.findings] == ["Reported upstream"] * (not is_stale)
        assert len(stored.times) == 1


def test_a_baseline_as_windows_saves_it(tmp_path):
    (tmp_path / "b.json").write_text(SAMPLE.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert baseline.read(tmp_path / "b.json") == baseline.read(SAMPLE)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"version": 2, "new": 1}', "has version 2"),
        (b'{"version": 1, "findings": [{"idd": "a"}]}', "unknown field `idd`"),
        (b'{"version": 1,}', "trailing comma"),
        ('{"version": 1}'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_damaged_baseline_is_refused_and_kept(tmp_path, content, cause):
    path = tmp_path / "b.json"
    path.write_bytes(content)
    with pytest.raises(lab.PallasLabError, match=cause), baseline.updating(path):
        pass
    assert path.read_bytes() == content


def test_a_report_needs_a_known_suffix():
    with pytest.raises(lab.PallasLabError, match=r"\.sarif or \.json"):
        report_path("report.xml")


def test_the_guard_on_time(tmp_path, monkeypatch):
    def run(steps, topology="v5e:1x1"):
        return lab.estimate(*blocked(double, 8, steps=steps), topology=topology, compiler=False)

    path = tmp_path / "times.json"
    with pytest.raises(lab.PallasLabError, match="has no time"):
        lab.guard_time(run(100), path)
    with monkeypatch.context() as patch:
        patch.setenv("PALLAS_LAB_UPDATE_TIMES", "1")
        lab.guard_time(run(100), path)
    assert lab.guard_time(run(104), path) == pytest.approx(1.04, abs=0.005)
    assert lab.guard_time(run(110), path, tolerance=0.2) > 1.05
    with pytest.raises(AssertionError, match="more than the 5% allowed"):
        lab.guard_time(run(110), path)
    with pytest.raises(lab.PallasLabError, match="is for v5e:1x1, not v6e:2x2"):
        lab.guard_time(run(100, "v6e"), path, name="double on v5e:1x1")
    with pytest.raises(lab.PallasLabError, match="from bundles and this one from counts"):
        lab.guard_time(run(1), SAMPLE)
