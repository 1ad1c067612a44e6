"""The places in a kernel at which a core can be stopped, and the names that are known there."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from pallas_lab.program.ir import Block, Op, Var


@dataclasses.dataclass(eq=False)
class Carried:
    """A part of a loop's carry. Which variable it is shows only when the body returns."""

    path: tuple[int, ...]
    carries: list["Carried"]
    known: "Meaning" = None


Meaning = Var | Carried | tuple["Meaning", ...] | None
"""What one of the author's names stands for, or None if that is not known."""


def variables(name: str, meaning: Meaning) -> list[tuple[str, Var]]:
    """A tuple's items are named `name[0]` and so on."""
    if isinstance(meaning, Carried):
        return variables(name, meaning.known)
    if isinstance(meaning, tuple):
        return [one for n, item in enumerate(meaning) for one in variables(f"{name}[{n}]", item)]
    return [] if meaning is None else [(name, meaning)]


class Activation(NamedTuple):
    """A call of one of the author's functions, as it stands at a point."""

    function: str
    file: str
    line: int
    names: Mapping[str, Meaning]

    def variables(self) -> list[tuple[str, Var]]:
        return [one for name, meaning in self.names.items() for one in variables(name, meaning)]


class Assignment(NamedTuple):
    """A name was given a value, or its ref was written."""

    name: str
    meaning: Meaning
    file: str
    line: int


@dataclasses.dataclass(eq=False)
class Point:
    """Attributes:
    stack: Outermost first.
    depth: How many helpers have been called. The body of a loop or a condition is not one.
    kind: `line` before a line, `resume` where a line goes on after a call, `end` after a kernel's
      last line, or empty if stepping passes it by.
    assigned: What has happened since the point before.
    """

    stack: tuple[Activation, ...]
    depth: int
    kind: str
    assigned: list[Assignment]
    refs: tuple[Var, ...]

    def variables(self) -> list[tuple[str, Var]]:
        """Those of the innermost function first, and last the refs that none of them names."""
        named = [one for activation in reversed(self.stack) for one in activation.variables()]
        seen = {var for _, var in named}
        return named + [(ref.name, ref) for ref in self.refs if ref not in seen]


@dataclasses.dataclass
class Points:
    """Attributes:
    before: The numbers of those that come just before an operation, or at the end of a block.
    """

    listed: list[Point] = dataclasses.field(default_factory=list)
    before: dict[Op | Block, list[int]] = dataclasses.field(default_factory=dict)
