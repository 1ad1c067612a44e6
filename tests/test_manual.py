"""The manual's examples run, and its tables agree with the code."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import pallas_lab as lab
from pallas_lab.checks.verdict import KINDS
from pallas_lab.timing.hardware import TABLE
from tests.building import kinds

ROOT = Path(__file__).resolve().parents[1]


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def first_block(text, language):
    return re.search(rf"```{language}\n(.*?)```", text, re.S)[1]


def executed(code, folder):
    (folder / "example.py").write_text(code, encoding="utf-8")
    return runpy.run_path(str(folder / "example.py"))


@pytest.mark.parametrize("kind", sorted({*KINDS, "compile-error"} - {"internal-error"}))
@pytest.mark.parametrize("side", "-+")
def test_each_kind_has_an_example_and_a_repair(kind, side, tmp_path):
    text = page("docs/findings.md")
    diff = first_block(text.split(f"## `{kind}`")[1], "diff")
    lines = [line[1:] for line in diff.splitlines() if line[:1] in ("", " ", side)]
    run = executed("\n".join([first_block(text, "python"), *lines]), tmp_path)["run"]
    assert kinds(run)[:1] == ([kind] if side == "-" else [])


def test_the_readmes_example_prints_what_the_readme_says(tmp_path, capsys):
    text = page("README.md")
    executed(first_block(text, "python"), tmp_path)
    assert capsys.readouterr().out.split() == first_block(text, "text").split()


@pytest.mark.parametrize("name", lab.__all__)
def test_the_reference_has_each_public_name(name):
    text, value = page("docs/api.md"), getattr(lab, name)
    if inspect.isclass(value):
        assert f"`{name}`" in text
    else:
        listed = re.search(rf"`{name}\((.*?)\)`", text)[1]
        assert re.findall(r"\w+", listed) == list(inspect.signature(value).parameters)


@pytest.mark.parametrize("name", TABLE)
def test_the_timing_page_has_each_constant(name):
    constant = TABLE[name]
    cells = (f"{v:g} {s}" for v, s in zip(constant.values, constant.status, strict=True))
    assert f"| `{name}` | {' | '.join(cells)} |" in page("docs/timing.md")
