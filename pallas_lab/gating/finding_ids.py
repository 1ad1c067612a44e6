"""An id for a finding that stays the same through edits elsewhere, and from machine to machine."""

import ast
import functools
import hashlib
import linecache
import re
from pathlib import Path
from typing import NamedTuple

from pallas_lab.results.finding import Finding, Location

ID = re.compile(r"[a-z][a-z-]*-[0-9a-f]{10}")


class Definition(NamedTuple):
    name: str
    lines: range


@functools.lru_cache(maxsize=64)
def _definitions(text: str) -> list[Definition]:
    try:
        nodes = ast.walk(ast.parse(text))
    except (SyntaxError, ValueError):  # A cell with a magic, or a file that is half edited.
        return []
    kinds = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
    return [
        Definition(node.name, range(node.lineno, (node.end_lineno or node.lineno) + 1))
        for node in nodes
        if isinstance(node, kinds)
    ]


def enclosing(file: str, line: int) -> list[Definition]:
    """The classes and functions around a line, outermost first."""
    return [one for one in _definitions("".join(linecache.getlines(file))) if line in one.lines]


def _code(line: str) -> str:
    """Without its comment and its spaces. A `#` in a string cuts it too, which does no harm."""
    return "".join(line.partition("#")[0].split())


@functools.cache
def _module_path(file: str) -> str:
    """From the top of its package, wherever that is installed."""
    path = top = Path(file)
    while (top.parent / "__init__.py").is_file():
        top = top.parent
    return path.relative_to(top.parent).as_posix()


def _anchor(place: Location) -> str:
    """The file, the function, the line's code, and which of the equal lines of that function."""
    around, lines = enclosing(place.file, place.line), linecache.getlines(place.file)
    first = around[-1].lines.start if around else 1
    code = _code(place.source)
    equal_before = sum(_code(line) == code for line in lines[first - 1 : place.line - 1])
    return f"{_module_path(place.file)} {[one.name for one in around]} {code} {equal_before}"


def id_of(finding: Finding) -> str:
    """Such as `race-3fa85f6457`. Who called the kernel is no part of it."""
    own = [place for place in finding.locations if not place.note.startswith("calls ")]
    anchors = sorted(set(map(_anchor, own or finding.locations)))
    text = "\n".join(anchors) or finding.message.partition("\n")[0]
    return f"{finding.kind}-{hashlib.sha256(text.encode()).hexdigest()[:10]}"
