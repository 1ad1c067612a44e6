"""A kernel's text at each stage of compilation, with the source line of every row."""

import difflib
import functools
import re
from collections.abc import Callable, Sequence

from pallas_lab.compiler.bundles import Bundle
from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.export.mlir_locations import FILE_LINE, Frame, unescape

Row = tuple[str, Frame | None]

MAX_DIFF_ROWS = 20_000

_ALIAS = re.compile(r"#loc\d*")
_LOCATION = re.compile(r' loc\((?:#loc\d*|unknown|"[^"]*")\)')
_VALUE = re.compile(r"%[\w#.:]+")


class Stage:
    """One form of a kernel. Its text is parsed on first use.

    Attributes:
      name: `jaxpr`, the name of a Mosaic pass, `hlo` or `bundles`.
      kind: `jaxpr`, `mosaic`, `hlo` or `bundles`.
      size_bytes: Of the dump behind it; 0 if there is none.
    """

    def __init__(
        self, name: str, kind: str, load: Callable[[], Sequence[Row]], size_bytes: int = 0
    ) -> None:
        self.name, self.kind, self.size_bytes, self._load = name, kind, size_bytes, load

    @functools.cached_property
    def rows(self) -> Sequence[Row]:
        """Each row's text, and the `(file, line)` that it came from, if any."""
        return self._load()

    @property
    def text(self) -> str:
        return "\n".join(text for text, _ in self.rows)

    def changes_from(self, before: "Stage") -> list[tuple[int, int, int, int]]:
        """Ranges of rows that were replaced: `before[a:b]` by `self[c:d]`.

        Passes renumber values freely, so the names of values are ignored.
        """
        if max(len(before.rows), len(self.rows)) > MAX_DIFF_ROWS:
            raise PallasLabError(f"Stages of over {MAX_DIFF_ROWS:,} rows are not compared.")
        old, new = ([_VALUE.sub("%", text) for text, _ in stage.rows] for stage in (before, self))
        if old == new:
            return []
        steps = difflib.SequenceMatcher(None, old, new, autojunk=len(new) > 500).get_opcodes()
        return [(a, b, c, d) for tag, a, b, c, d in steps if tag != "equal"]

    def diff(self, before: "Stage") -> str:
        """What changed since `before`, as a unified diff with no context."""
        lines = [f"--- {before.name}", f"+++ {self.name}"]
        for a, b, c, d in self.changes_from(before):
            lines.append(f"@@ -{a + 1},{b - a} +{c + 1},{d - c} @@")
            lines += [f"-{text}" for text, _ in before.rows[a:b]]
            lines += [f"+{text}" for text, _ in self.rows[c:d]]
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"<Stage {self.name}>"


def mosaic_rows(dump: str) -> list[Row]:
    """An MLIR module without its locations, which become each row's frame."""
    lines = dump.splitlines()
    aliases = dict(
        line.split(" = ", 1) for line in lines if line.startswith("#loc") and " = " in line
    )

    @functools.cache
    def frame_of(alias: str) -> Frame | None:
        text = aliases.get(alias, "")
        if match := FILE_LINE.search(text):
            return unescape(match[1]), int(match[2])
        return next(filter(None, map(frame_of, _ALIAS.findall(text))), None)

    rows: list[Row] = []
    for line in lines:
        if not line.startswith("#loc"):
            frame = frame_of(line[line.rfind("(") + 1 : -1]) if line.endswith(")") else None
            rows.append((_LOCATION.sub("", line), frame))
    return rows


def hlo_rows(hlo: str, is_authors: Callable[[str], bool]) -> list[Row]:
    """The optimised HLO without its tables of frames and its backend settings."""
    tables = {
        title: dict(re.findall(r"^(\d+) (.*)$", body, re.MULTILINE))
        for title, body in re.findall(r"^([A-Z]\w+)\n((?:\d+ .*\n)*)", hlo, re.MULTILINE)
    }

    def frame_of(line: str) -> Frame | None:
        entry = line
        for field, table in (
            ("stack_frame_id", "StackFrames"),
            ("file_location_id", "FileLocations"),
        ):
            match = re.search(rf"{field}=(\d+)", entry)
            entry = tables.get(table, {}).get(match[1], "") if match else ""
        match = re.search(r"file_name_id=(\d+) .*?\bline=(\d+)", entry)
        file = tables.get("FileNames", {}).get(match[1], "").strip('"') if match else ""
        return (file, int(match[2])) if match and file and is_authors(file) else None

    body = re.sub(r"^[A-Z]\w+\n(?:\d+ .*\n)*\n*", "", hlo, flags=re.MULTILINE)
    return [
        (re.sub(r", (?:metadata|backend_config)=\{.*", "", line), frame_of(line))
        for line in body.rstrip().splitlines()
    ]


def bundle_rows(bundles: Sequence[Bundle]) -> list[Row]:
    """One row an instruction. The first of each bundle carries its address and label."""
    rows: list[Row] = []
    for bundle in bundles:
        head = f"{bundle.address:#6x} {bundle.label:2} {'>' * bundle.depth:3} "
        issued = [instruction for instruction in bundle.instructions if instruction.unit]
        if not issued:
            rows.append((head + "(empty)", None))
        for n, instruction in enumerate(issued):
            frame = (instruction.file, instruction.line) if instruction.line else None
            rows.append(((" " * len(head) if n else head) + instruction.text, frame))
    return rows
