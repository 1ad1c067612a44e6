"""How generated code holds each variable, and the lines in which NumPy computes one."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pallas_lab.primitives import arrays, compact, elementwise, scalars
from pallas_lab.primitives.elementwise import BFLOAT16, FLOAT32
from pallas_lab.primitives.unit import Unit
from pallas_lab.primitives.writer import Writer
from pallas_lab.program.ir import Op, Var
from pallas_lab.simulator.background import ready

_FOLDED_ELEMENTS = 1 << 20
_FREED_ELEMENTS = 1 << 12
_SHARED_ELEMENTS = 1 << 24  # Of the masks that one function keeps for reuse.


class Variables(Writer, abc.ABC):
    """Attributes:
    abridges: Arrays may be compact or wide, as `compact.py` describes, and masks are reused.
    later: The variables that another thread may still be computing.
    """

    def __init__(self, unit: Unit, *, abridges: bool) -> None:
        super().__init__()
        self.unit, self.abridges = unit, abridges
        self.globals |= scalars.HELPERS | elementwise.HELPERS
        self.later: set[Var] = set()
        self._promised: set[Var] = set()
        self._names: dict[Var, str] = {}
        self._compact: set[Var] = set()
        self._wide: set[Var] = set()
        self._low_half_clear: set[Var] = set()
        self._masks: set[Var] = set()  # Arrays that are made of scalars and constants alone.
        self._shared_elements = 0

    @abc.abstractmethod
    def flush(self) -> None:
        """Writes the operations that compute the promised variables."""

    def target(self, var: Var) -> str:
        return self.unit.identifier(var)

    def targets(self, variables: Sequence[Var]) -> str:
        return "".join(f"{self.target(var)}, " for var in variables) or "_"

    def name(
        self, var: Var, *, compactly: bool = False, widely: bool = False, later: bool = False
    ) -> str:
        """An expression for a variable: a Python integer for an index, else NumPy.

        The options are the other forms that the caller can take.
        """
        if var in self._promised:
            self.flush()
        if var.value is not None and var not in self._names:
            self._names[var] = repr(var.value.item()) if var.is_index else self.hold(var.value[()])
        name = self._names.get(var) or self.target(var)
        if var in self._wide and not widely:
            name = f"{name}.astype({self.hold(BFLOAT16)})"
        if var in self._compact and not compactly:
            name = self._expanded(name, var.shape)
        return self.call(ready, name) if var in self.later and not later else name

    def _expanded(self, name: str, shape: tuple[int, ...]) -> str:
        expression = self.call(compact.expanded, name, shape)
        return self._folded((shape,), [name], expression) if name in self.globals else expression

    def is_at_hand(self, var: Var) -> bool:
        return bool(
            self.unit.wants(var) or var.space or var.semaphore or var in self.unit.in_flight
        )

    def names(self, variables: Sequence[Var], *, later: bool = False) -> str:
        """A tuple, with None for what is not computed."""
        names = (self.name(v, later=later) if self.is_at_hand(v) else "None" for v in variables)
        return f"({''.join(f'{name}, ' for name in names)})"

    def array(self, var: Var, **forms: bool) -> str:
        """An expression for a variable as NumPy."""
        if var.value is not None and not var.shape:
            return self.hold(var.value[()])
        name = self.name(var, **forms)
        if not var.is_index:
            return name
        if scalars.is_literal(name):
            return self.hold(var.dtype.type(scalars.value_of(name)))
        return self.call(var.dtype.type, name)

    def arrays(self, variables: Sequence[Var], **forms: bool) -> list[str]:
        return [self.array(var, **forms) for var in variables]

    def alias(self, var: Var, other: Var) -> None:
        if other.is_index:
            self._names[var] = self.name(other)
        else:  # It must outlive its other uses.
            self.line(f"{self.target(var)} = {self.name(other)}")

    def assign(self, var: Var, expression: str) -> None:
        """Sets a variable from a NumPy expression."""
        value = f"({expression}).item()" if var.is_index else expression
        self.line(f"{self.target(var)} = {value}")

    def assign_compactly(self, var: Var, expression: str) -> None:
        self.assign(var, expression)
        self._compact.add(var)

    def stretched(self, var: Var) -> str:
        """An expression for an array that is not to be written, and so need not be expanded."""
        name = self.name(var, compactly=True)
        return self.call(compact.stretched, name, var.shape) if var in self._compact else name

    def unpack(self, variables: Sequence[Var], expression: str) -> None:
        """Sets variables from a sequence of NumPy values."""
        self.line(f"{self.targets(variables)} = {expression}")
        for var in variables:
            if var.is_index and self.unit.wants(var):
                self.assign(var, f"np.asarray({self.target(var)})")

    def free(self, var: Var) -> None:
        """Freed at once, an array's memory is still in the cache for the next result."""
        if var not in self._names and math.prod(var.shape) >= _FREED_ELEMENTS:
            self.line(f"{self.target(var)} = None")

    def with_numpy(self, op: Op) -> None:
        (result,), elements = op.outputs, math.prod(op.outputs[0].shape)
        compactly = self.abridges and compact.takes_compact(op)
        operands = self.arrays(op.inputs, compactly=compactly, widely=compact.takes_wide(op))
        expression = arrays.expression(op, operands, self.hold)
        is_constant = elements <= _FOLDED_ELEMENTS and all(n in self.globals for n in operands)
        if self.abridges:
            if compactly and compact.gives_compact(op, self._compact):
                self._compact.add(result)
            if compact.clears_low_half(op, self._low_half_clear):
                self._low_half_clear.add(result)
            is_exact = op.inputs and op.inputs[0] in self._low_half_clear and result.shape
            if is_exact and not is_constant and compact.is_cast(op, FLOAT32, BFLOAT16):
                self._wide.add(result)
                expression = operands[0]
            elif compact.is_cast(op, BFLOAT16, FLOAT32) and op.inputs[0] in self._wide:
                expression = operands[0]
        elif op.name in ("iota", "broadcast_in_dim"):
            expression = self.call(compact.expanded, expression, result.shape)
        if is_constant:
            name = self._folded((op.identity, self.abridges), operands, expression)
            self._names[result] = repr(self.globals[name].item()) if result.is_index else name
            self._masks.add(result)
            if compact.has_clear_low_half(self.globals[name]):
                self._low_half_clear.add(result)
        elif self._is_reused(op, expression):
            self._names[result] = self.known[expression]
            self._masks.add(result)
        elif self.abridges and elements == 1:  # Unrolled code takes the same lanes again and again.
            self._names[result] = self.once(
                f"({expression}).item()" if result.is_index else expression
            )
        else:
            self.assign(result, expression)

    def _is_reused(self, op: Op, expression: str) -> bool:
        """Whether this is a mask, which each turn of an unrolled loop would compute again."""
        shape = op.outputs[0].shape
        if not (
            self.abridges and shape and all(not v.shape or v in self._masks for v in op.inputs)
        ):
            return False
        if expression not in self.known and self._shared_elements < _SHARED_ELEMENTS:
            self._shared_elements += math.prod(shape)
            self.once(expression, "mask")
        return expression in self.known

    def _folded(self, what: tuple[Any, ...], operands: list[str], expression: str) -> str:
        """Names the value of an expression of constants, which an unrolled loop asks for often."""
        values = [self.globals[name] for name in operands]
        key = *what, *[id(v) if v.ndim else (v.dtype, v.tobytes()) for v in values]
        if (known := self.unit.folded.get(key)) is None:
            with np.errstate(all="ignore"):
                value = eval(expression, self.globals)
            if isinstance(value, np.ndarray):
                value.flags.writeable = False  # It serves every run, so no caller may get it.
            # While the operands live, their ids are theirs.
            known = self.unit.folded[key] = value, values
        return self.hold(known[0])
