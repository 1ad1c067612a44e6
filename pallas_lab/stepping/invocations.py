"""The calls of the author's functions that made a run of equations, as a tree."""

import dataclasses
import itertools
import types
from collections.abc import Iterator, Sequence

from pallas_lab.program.origins import Equation
from pallas_lab.stepping.bytecode import function_of


@dataclasses.dataclass(eq=False)
class Visit:
    """One run of one instruction, with what it made and what it called."""

    offset: int
    parts: list["Equation | Invocation"] = dataclasses.field(default_factory=list)

    def equations(self) -> Iterator[Equation]:
        for part in self.parts:
            if isinstance(part, Equation):
                yield part
            else:
                for visit in part.visits:
                    yield from visit.equations()


@dataclasses.dataclass(eq=False)
class Invocation:
    code: types.CodeType
    is_direct: bool
    visits: list[Visit] = dataclasses.field(default_factory=list)


Path = list[tuple[types.CodeType, int]]


def _path(equation: Equation) -> Path:
    return [(c.code, function_of(c.code).instruction_at(c.offset)) for c in equation.calls]


def _shared_depth(opened: Sequence[Invocation], path: Path) -> tuple[int, bool]:
    """How many of the open visits go on, and whether the invocation after those does."""
    for depth, (invocation, (code, offset)) in enumerate(zip(opened, path, strict=False)):
        last = invocation.visits[-1].offset
        if invocation.code is not code:
            return depth, False
        if offset != last:
            if offset > last or function_of(code).in_one_loop(offset, last):
                return depth, True
            return _called_again(opened[: depth + 1]) or (depth, False)
    return min(len(opened), len(path)), False


def _called_again(opened: Sequence[Invocation]) -> tuple[int, bool] | None:
    """Where the loop is that calls the innermost function again: in JAX, or in a caller."""
    for depth in reversed(range(len(opened))):
        if not opened[depth].is_direct:
            return (depth, False) if depth else None
        caller = opened[depth - 1]
        if function_of(caller.code).in_one_loop(caller.visits[-1].offset):
            return depth - 1, True
    return None


def _turns(equations: Sequence[Equation]) -> Iterator[tuple[Equation, bool]]:
    """Each of a run of equations from one instruction, and whether it begins to repeat them."""
    yield equations[0], False
    for previous, equation in itertools.pairwise(equations):
        ended = previous.route == equations[-1].route
        yield equation, ended and previous.binding is not equation.binding


def call_tree(equations: Sequence[Equation]) -> Visit:
    root, opened = Visit(0), list[Invocation]()
    for path, run in itertools.groupby(equations, _path):
        for equation, repeats in _turns(list(run)):
            depth, goes_on = _shared_depth(opened, path)
            if repeats and path and function_of(path[-1][0]).in_one_loop(path[-1][1]):
                depth, goes_on = len(path) - 1, True
            elif repeats and opened:
                depth, goes_on = _called_again(opened) or (depth, goes_on)
            del opened[depth + goes_on :]
            for n in range(depth, len(path)):
                if n == len(opened):
                    invocation = Invocation(path[n][0], equation.calls[n].is_direct)
                    (opened[-1].visits[-1] if opened else root).parts.append(invocation)
                    opened.append(invocation)
                opened[n].visits.append(Visit(path[n][1]))
            (opened[-1].visits[-1] if opened else root).parts.append(equation)
    return root
