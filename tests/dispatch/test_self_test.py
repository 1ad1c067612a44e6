import tomllib
import warnings
from pathlib import Path

import jax
import pytest

import pallas_lab as lab
from pallas_lab.dispatch import self_test
from pallas_lab.dispatch.free_memory import free_bytes
from pallas_lab.examples.known_verdicts import ROWS, awaited_copy
from pallas_lab.frontend.conversion import converter
from pallas_lab.frontend.private_jax import TESTED_VERSIONS
from pallas_lab.frontend.tracing import sources, tracer
from tests.building import kinds


@pytest.fixture
def untested(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.99.0")
    monkeypatch.setattr(self_test, "_problems", {})
    monkeypatch.setattr(tracer, "_traces", {})


def test_an_untested_jax_that_works_passes(untested):
    with warnings.catch_warnings(action="error", category=DeprecationWarning), lab.simulating():
        awaited_copy(False)(ROWS)
    assert self_test._problems == {self_test.verdicts: None, self_test.interception: None}


def test_an_untested_jax_whose_pipeline_is_not_recognised_is_refused(untested, monkeypatch):
    monkeypatch.setattr(sources, "PIPELINE_STAGES", {})
    for _ in range(2):
        with pytest.raises(lab.PallasLabError, match=r"0.99.0.*output-revisit.*0.10.2 to 0.12"):
            lab.simulate(awaited_copy(False), ROWS)


def test_the_package_admits_only_the_tested_range():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert f"jax>={TESTED_VERSIONS[0]},<={TESTED_VERSIONS[-1]}" in project["dependencies"]


def test_a_crash_of_ours_keeps_its_traceback_and_nothing_lets_it_pass(monkeypatch):
    def broken_rule(*_):
        raise KeyError("moved")

    monkeypatch.setattr(tracer, "_traces", {})
    monkeypatch.setitem(converter.RULES, "dma_wait", broken_rule)
    run = lab.simulate(awaited_copy(False), ROWS)
    assert kinds(run) == ["internal-error"] and "in broken_rule" in run.findings[0].message
    with pytest.raises(lab.KernelError, match="internal-error"):
        lab.run(awaited_copy(False), ROWS, target="cpu")
    with pytest.raises(lab.KernelError), lab.simulating(allow=["internal-error"]):
        awaited_copy(False)(ROWS)


@pytest.mark.parametrize(
    "call",
    [
        lambda: lab.load(None),
        lambda: lab.load(3),
        lambda: lab.simulate(lambda: 1).save(None),
        lambda: lab.simulate(lambda: 1).to_perfetto(None),
        lambda: lab.simulating(allow=None),
        lambda: lab.simulating(allow=[1]),
    ],
)
def test_wrong_arguments_are_named(call):
    with pytest.raises(lab.PallasLabError, match=r"None|3|\[1\]"):
        call()


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/box",
            {
                "pod/memory.max": 900,
                "pod/memory.current": 500,
                "pod/box/memory.max": "max",
                "pod/memory.stat": "inactive_file 100",
            },
        ),
        (
            "4:cpu,memory:/not/mounted",
            {"memory/memory.limit_in_bytes": 900, "memory/memory.usage_in_bytes": 400},
        ),
    ],
)
def test_free_memory_respects_a_containers_limit(membership, files, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert free_bytes(tmp_path) == 500 < free_bytes(tmp_path / "no container")
