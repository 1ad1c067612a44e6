"""The package keeps its shape: no import cycle, typed names, and one schema."""

import collections
import graphlib
import subprocess
import sys
from pathlib import Path

import grimp

from pallas_lab.results import typescript

ROOT = Path(__file__).parents[1]
USER = """
import pallas_lab as lab

run = lab.simulate(abs, 1.0, topology=lab.Topology("v5e:2x2"))
reveal_type(run)
reveal_type(run.findings[0].locations[0].line)
lab.simulate(abs, 1.0, dma_ordre="fifo")
"""


def test_no_import_cycle_even_inside_functions_or_for_types():
    graph = grimp.build_graph("pallas_lab", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


def test_no_two_files_share_a_name():
    names = collections.Counter(path.name for path in (ROOT / "pallas_lab").rglob("[!_]*.py"))
    assert [name for name, count in names.items() if count > 1] == []


def test_an_editor_sees_the_types_of_the_public_names(tmp_path):
    (tmp_path / "user.py").write_text(USER)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "user.py"]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert '"pallas_lab.results.run.Run"' in said and 'int"' in said
    assert 'Unexpected keyword argument "dma_ordre"' in said


def test_the_views_types_come_from_the_schema():
    stored = (ROOT / "extension/src/views/debugger/schema.ts").read_text()
    assert stored == typescript.declarations()
