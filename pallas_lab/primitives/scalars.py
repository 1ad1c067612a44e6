"""Integer and Boolean scalars as Python expressions, with JAX's wrapping and division."""

from collections.abc import Callable
from typing import Any

from pallas_lab.program.ir import Op


def _divide(a: int, b: int) -> int:
    if b == 0:
        return -1
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def _remainder(a: int, b: int) -> int:
    return a if b == 0 else a - b * _divide(a, b)


HELPERS = {"divide": _divide, "remainder": _remainder}

_EXACT = {
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "lt_to": "{0} < {1}",
    "le_to": "{0} <= {1}",
    "max": "{0} if {0} > {1} else {1}",
    "min": "{0} if {0} < {1} else {1}",
    "clamp": "min(max({1}, {0}), {2})",
    "sign": "({0} > 0) - ({0} < 0)",
    "rem": "{0} % {1} if {0} >= 0 < {1} else remainder({0}, {1})",
}
_WRAPPED = {
    "add": "{0} + {1}",
    "add_any": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "neg": "-({0})",
    "abs": "abs({0})",
    "not": "~({0})",
    "div": "{0} // {1} if {0} >= 0 < {1} else divide({0}, {1})",
    "shift_left": "{0} << {1} if 0 <= {1} < {width} else 0",
    "shift_right_logical": "({0} & {mask}) >> {1} if 0 <= {1} < {width} else 0",
    "convert_element_type": "{0}",
}
# An operand that leaves the other as it is.
_NEUTRAL = {"add": "0", "mul": "1", "and": "True", "or": "False"}


def is_literal(expression: str) -> bool:
    return expression in ("True", "False") or expression.removeprefix("-").isdigit()


def value_of(literal: str) -> int:
    return int(literal == "True" if literal in ("True", "False") else literal)


def _wrapped(expression: str, dtype: Any) -> str:
    width = 8 * dtype.itemsize
    mask, half = (1 << width) - 1, 1 << width - 1
    if dtype.kind == "u":
        return f"({expression}) & {mask}"
    return f"(({expression}) + {half} & {mask}) - {half}"


def _select(op: Op, which: str, *cases: str) -> str:
    if is_literal(which):
        return cases[min(max(value_of(which), 0), len(cases) - 1)]
    if op.inputs[0].dtype.kind == "b":
        return f"{cases[-1]} if {which} else {cases[0]}"
    return f"({', '.join(cases)},)[min(max({which}, 0), {len(cases) - 1})]"


def _boolean(op: Op, *operands: str) -> str | None:
    if op.name == "not":
        return f"not {operands[0]}"
    return f"{operands[0]} != 0" if op.name == "convert_element_type" else None


def _unfolded(op: Op, operands: list[str]) -> str | None:
    dtype = op.outputs[0].dtype
    special: Callable[..., str | None] | None = _select if op.name == "select_n" else None
    if special is None and op.name in _WRAPPED and dtype.kind == "b":
        special = _boolean
    if special is not None:
        return special(op, *operands)
    if _NEUTRAL.get(op.name) in operands and op.inputs[0].dtype == dtype:
        return operands[1 - operands.index(_NEUTRAL[op.name])]
    if op.name == "convert_element_type" and op.inputs[0].dtype.kind == "b":
        return f"{operands[0]} + 0"
    if op.name == "convert_element_type" and op.inputs[0].dtype == dtype:
        return operands[0]
    if op.name in _EXACT:
        return _EXACT[op.name].format(*operands)
    if op.name in _WRAPPED:
        width = 8 * dtype.itemsize
        return _wrapped(
            _WRAPPED[op.name].format(*operands, width=width, mask=(1 << width) - 1), dtype
        )
    return None


def expression(op: Op, operands: list[str]) -> str | None:
    """Python for an operation on scalars, or None if it is left to NumPy or XLA."""
    text = _unfolded(op, operands)
    if text is not None and not is_literal(text) and all(map(is_literal, operands)):
        return repr(eval(text, dict(HELPERS)))
    return text
