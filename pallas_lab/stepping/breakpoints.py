"""A breakpoint's condition, such as `x == 2 and step[1] > 3`, or `x=2, i > 3`."""

import ast
import re
from collections.abc import Mapping
from typing import NamedTuple

from pallas_lab.errors import PallasLabError

_ALLOWED = (
    *(ast.Expression, ast.BoolOp, ast.Compare, ast.BinOp, ast.UnaryOp, ast.Subscript, ast.Tuple),
    *(ast.Name, ast.Constant, ast.Load, ast.boolop, ast.cmpop, ast.unaryop),
    *(ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.BitAnd, ast.BitOr),
)
_SINGLE_EQUALS = re.compile(r"""("[^"]*"|'[^']*')|(?<![=!<>])=(?!=)""")


class OnlyIndex(int):
    """The step of a grid with one axis: it is both `3` and `(3,)`."""

    def __getitem__(self, axis: int) -> int:
        return (int(self),)[axis]

    def __eq__(self, other: object) -> bool:
        return other in (int(self), (int(self),))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


class Condition:
    """Attributes:
    names: Those that it reads.
    """

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        typed = _SINGLE_EQUALS.sub(lambda match: match[1] or "==", self.text) or "True"
        try:
            tree = ast.parse(typed, mode="eval")
        except (SyntaxError, ValueError, RecursionError):
            raise self.error("is not a Python expression") from None
        if not all(isinstance(node, _ALLOWED) for node in ast.walk(tree)):
            raise self.error("may use only names, numbers, arithmetic and comparisons")
        if isinstance(tree.body, ast.Tuple):
            tree.body = ast.BoolOp(ast.And(), [*tree.body.elts, *[ast.Constant(True)] * 2])
        self.names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        self._code = compile(ast.fix_missing_locations(tree), "<condition>", "eval")

    def error(self, problem: str) -> PallasLabError:
        return PallasLabError(f"The condition `{self.text}` {problem}.")

    def holds(self, known: Mapping[str, object]) -> bool:
        try:
            return bool(eval(self._code, {"__builtins__": {}}, known))
        except (TypeError, IndexError, ArithmeticError) as error:
            raise self.error(f"failed: {error}") from None


class Breakpoint(NamedTuple):
    file: str
    line: int
    condition: Condition
