"""Chooses the Python files, in and below a notebook's folder, that follow it to a host."""

import contextlib
import dataclasses
import itertools
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from pallas_lab.errors import PallasLabError
from pallas_lab.text import size_text

MOST_BYTES = 8 * 2**20
MOST_FILES = 2000
MOST_ENTRIES = 50_000
"""Of any kind, to look at before each cell."""

_SUFFIXES = (".py", ".pyi")
_NOT_THE_AUTHORS = ("__pycache__", "node_modules", "site-packages")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_GIT_DEADLINE_S = 20
_NAMES_SHOWN = 5


@dataclasses.dataclass
class Sources:
    """`files` is by relative path. `problems` say what an author may expect there, and is not."""

    files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    problems: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class _Entry:
    """`rules` is the folder at which the git-ignore rules for it start, if any apply."""

    path: Path
    rules: Path | None


def read_sources(root: Path) -> Sources:
    """Nearest first, so that a large tree below does not crowd out what is beside the notebook."""
    sources, size_bytes = Sources(), 0
    left_out: dict[str, list[str]] = {}
    try:
        for path in _walk(root):
            name = path.relative_to(root).as_posix()
            try:
                if path.is_symlink():
                    why = "links are not followed"
                elif len(sources.files) == MOST_FILES:
                    why = f"over the limit of {MOST_FILES:,} files"
                elif size_bytes + path.stat().st_size > MOST_BYTES:
                    why = f"over the limit of {size_text(MOST_BYTES)} in all"
                else:
                    sources.files[name] = path.read_bytes()
                    size_bytes += len(sources.files[name])
                    continue
            except OSError as error:
                why = str(error.strerror).lower()
            left_out.setdefault(why, []).append(name)
    except PallasLabError as error:
        sources.problems.append(str(error))
    for why, names in left_out.items():
        more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
        sources.problems.append(f"Not sent ({why}): {', '.join(names[:_NAMES_SHOWN])}{more}.")
    if not (sources.files or sources.problems) and any(root.glob("[!.]*.py")):
        sources.problems.append("No module was sent: git ignores all those beside the notebook.")
    return sources


def _walk(root: Path) -> Iterator[Path]:
    """Source files, and links to modules, one depth after another."""
    repository = next((above for above in root.parents if (above / ".git").exists()), None)
    folders, entries_left = [_Entry(root, repository)], MOST_ENTRIES
    while folders:
        found: list[_Entry] = []
        for folder in folders:
            listing: list[os.DirEntry[str]] = []
            with contextlib.suppress(OSError), os.scandir(folder.path) as entries:
                listing = list(itertools.islice(entries, entries_left))
            entries_left -= len(listing)
            rules = folder.rules
            if _holds(folder.path, ".git") or (rules is None and _holds(folder.path, ".gitignore")):
                rules = folder.path
            found += [_Entry(Path(each.path), rules) for each in listing if _may_be_source(each)]
            if not entries_left:
                break
        folders = []
        for entry in _not_ignored(sorted(found, key=lambda entry: entry.path)):
            if os.path.isdir(entry.path) and not os.path.islink(entry.path):
                folders.append(entry)
            else:
                yield entry.path
        if not entries_left:
            raise PallasLabError(
                f"The search for modules stopped after {MOST_ENTRIES:,} files and folders, so "
                "deeper ones were not sent. Name folders of data in a .gitignore."
            )


def _holds(folder: os.PathLike[str], name: str) -> bool:
    """`Path.exists` would raise for a folder that cannot be entered."""
    return os.path.exists(os.path.join(folder, name))


def _may_be_source(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith(".") or entry.name in _NOT_THE_AUTHORS:
        return False
    if entry.is_symlink():
        return entry.name.endswith(_SUFFIXES) or _holds(entry, "__init__.py")
    if entry.is_dir():
        return not any(_holds(entry, mark) for mark in _ENVIRONMENT_MARKS)
    return entry.name.endswith(_SUFFIXES) and entry.is_file()


def _not_ignored(entries: Sequence[_Entry]) -> list[_Entry]:
    ignored: set[Path] = set()
    for rules in {entry.rules for entry in entries if entry.rules}:
        ignored |= _ignored(rules, [entry.path for entry in entries if entry.rules == rules])
    return [entry for entry in entries if entry.path not in ignored]


def _ignored(top: Path, paths: Sequence[Path]) -> set[Path]:
    """Asks git, which also knows the user's global rules. `top` need not be a repository."""
    # With `./`, a name that starts with a colon is no instruction to git.
    names = {b"./" + os.fsencode(path.relative_to(top)): path for path in paths}
    with contextlib.ExitStack() as stack:
        options = []
        if not (top / ".git").exists():
            empty = stack.enter_context(tempfile.TemporaryDirectory())
            _git(top, "init", "--bare", "--template=", empty)
            options = [f"--git-dir={empty}", "--work-tree=."]
        asked = b"\0".join(names) + b"\0"
        answer = _git(top, *options, "check-ignore", "--no-index", "--stdin", "-z", given=asked)
    return {names[name] for name in answer.split(b"\0") if name}


def _git(folder: Path, *arguments: str, given: bytes = b"") -> bytes:
    try:
        done = subprocess.run(
            ["git", *arguments],
            cwd=folder,
            input=given,
            capture_output=True,
            timeout=_GIT_DEADLINE_S,
        )
        if done.returncode in (0, 1):  # 1: nothing is ignored.
            return done.stdout
        reason = done.stderr.decode(errors="replace").strip().partition("\n")[0]
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = str(error)
    raise PallasLabError(
        f"Modules in {folder} were not sent, because git cannot say which are ignored: {reason}"
    )
