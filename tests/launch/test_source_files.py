import subprocess
import sys

import pytest

from pallas_lab.launch import source_files
from pallas_lab.launch.source_files import read_sources
from tests.launch.parts import write_files


@pytest.mark.parametrize("in_repository", [True, False])
def test_only_the_authors_visible_source_files_are_chosen(tmp_path, in_repository):
    chosen = ["a.py", "-b 'c\".py", ":d.py", "é/ü.py", "ops/__init__.pyi", "ops/keep_local.py"]
    left = ["data.npy", ".hidden.py", ".hidden/a.py", "secret.py", "build/a.py", "ops/x_local.py"]
    left += ["env/pyvenv.cfg", "env/a.py", "__pycache__/a.py"]
    write_files(tmp_path, dict.fromkeys(chosen + left, "x = 1"))
    write_files(
        tmp_path,
        {".gitignore": "secret.py\r\nbuild/\r\n", "ops/.gitignore": "*_local.py\n!keep_local.py"},
    )
    if in_repository:
        subprocess.run(["git", "init", "-q", tmp_path], check=True)
    sources = read_sources(tmp_path)
    assert (sorted(sources.files), sources.problems) == (sorted(chosen), [])


def test_rules_from_above_the_notebook_and_from_outside_the_tree_apply(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    write_files(tmp_path, {".gitignore": "/work/a.py", ".git/info/exclude": "b.py"})
    write_files(tmp_path / "work", dict.fromkeys(["a.py", "b.py", "c.py"], ""))
    assert list(read_sources(tmp_path / "work").files) == ["c.py"]
    write_files(tmp_path, {".gitignore": "work/"})
    assert "git ignores all" in read_sources(tmp_path / "work").problems[0]


def test_without_git_nothing_that_might_be_ignored_is_sent(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    write_files(tmp_path, {"a.py": ""})
    assert list(read_sources(tmp_path).files) == ["a.py"]
    write_files(tmp_path, {".gitignore": "a.py"})
    sources = read_sources(tmp_path)
    assert not sources.files and "git cannot say which are ignored" in sources.problems[0]


def test_what_is_left_out_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(source_files, "MOST_FILES", 2)
    write_files(tmp_path, {"big.py": "#" * (2**23 + 1), "y.py": "", "z.py": "", "a/deep.py": ""})
    (tmp_path / "link.py").symlink_to(tmp_path / "z.py")
    sources = read_sources(tmp_path)
    assert list(sources.files) == ["y.py", "z.py"]
    assert sources.problems == [
        "Not sent (over the limit of 8 MiB in all): big.py.",
        "Not sent (links are not followed): link.py.",
        "Not sent (over the limit of 2 files): a/deep.py.",
    ]
    monkeypatch.setattr(source_files, "MOST_ENTRIES", 3)
    assert "stopped after 3 files and folders" in read_sources(tmp_path).problems[0]


def test_folders_that_cannot_be_entered_hide_no_other_file(tmp_path):
    write_files(tmp_path, {"mine.py": "", "lost+found/a.py": "", "listed/b.py": "", "z/c.py": ""})
    for name, mode in {".": 0o755, "lost+found": 0, "listed": 0o444}.items():
        (tmp_path / name).chmod(mode)
    # Root may enter any folder, so the reader gives that up.
    script = """
import os, pathlib
from pallas_lab.launch.source_files import read_sources
os.seteuid(os.geteuid() or 65534)
print(*read_sources(pathlib.Path()).files)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.split() == ["mine.py", "z/c.py"]
