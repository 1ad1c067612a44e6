"""What is wrong with a kernel, and where."""

import dataclasses
import linecache
import os
import sys
from typing import Any, Literal

from pallas_lab.text import table_text


def file_label(file: str) -> str:
    """`Cell [4]` for a notebook cell, else the file's base name."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name = shell.compile.format_code_name(file) if shell is not None else None
    return f"Cell {name[1].removeprefix('In')}" if name else os.path.basename(file)


@dataclasses.dataclass(frozen=True)
class Location:
    """A source line.

    Attributes:
      file: The path that Python knows the file or cell by.
      line: Counted from 1.
      source: The line's text.
      label: The file's short name, such as `Cell [4]`.
      note: The part that this line plays in the finding.
    """

    file: str
    line: int
    source: str = ""
    label: str = ""
    note: str = ""

    @classmethod
    def at(cls, file: str, line: int, note: str = "") -> "Location":
        """The location with its text, read now."""
        return cls(file, line, linecache.getline(file, line).strip(), file_label(file), note)

    def __str__(self) -> str:
        return f"{self.label or self.file}, line {self.line}"


@dataclasses.dataclass(frozen=True, repr=False)
class Finding:
    """One fault or warning, however many devices repeat it.

    Attributes:
      kind: Such as `race` or `deadlock`.
      message: What happens. The first line is the headline.
      hint: How it is usually repaired.
      severity: `"error"` or `"warning"`.
      devices: Names of the devices on which it happens, such as `x=2`.
      locations: The lines involved, the likeliest cause first.
      details: JSON data for the views.
      allowed: The author has accepted it. It stays listed, and does not count against `ok`.
    """

    kind: str
    message: str
    hint: str = ""
    severity: Literal["error", "warning"] = "error"
    devices: tuple[str, ...] = ()
    locations: tuple[Location, ...] = ()
    details: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    allowed: bool = False

    @property
    def fails(self) -> bool:
        """Whether it is an error that has not been allowed."""
        return self.severity == "error" and not self.allowed

    def __str__(self) -> str:
        headline, _, rest = self.message.partition("\n")
        prefix = self.kind if self.severity == "error" else f"{self.kind} (warning)"
        prefix = f"{self.kind} (allowed)" if self.allowed else prefix
        rows = [("", place, place.source, place.note) for place in self.locations]
        ending = [text for text in (rest.strip("\n"), self.hint and f"Hint: {self.hint}") if text]
        parts = [f"{prefix}: {headline}", table_text(rows), "\n".join(ending)]
        return "\n\n".join(part for part in parts if part)

    __repr__ = __str__

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Finding":
        places = tuple(Location(**place) for place in data["locations"])
        return cls(**{**data, "devices": tuple(data["devices"]), "locations": places})
