"""Which of a loop's variables the author's counter and carry are.

JAX drops and reorders carries, so each is recognised by what the body returns for it.
"""

import types
from collections.abc import Sequence

from pallas_lab.program.ir import Var
from pallas_lab.program.origins import Equation, TracedBody
from pallas_lab.stepping.points import Carried, Meaning


class Loop:
    """One block of a `fori_loop`, a `scan` or a `while_loop`."""

    def __init__(self, equation: Equation, body: TracedBody) -> None:
        self._equation, self._body = equation, body
        self._carries: list[Carried] = []
        self._carries.append(Carried((), self._carries))

    def _counter(self, leading: Sequence[Equation]) -> Var | None:
        """`pl.loop` scales the counter before it calls the body."""
        if not self._body.block.inputs:
            return None
        counter = self._body.block.inputs[0]
        for equation in leading:
            is_derived = counter in equation.inputs and len(equation.outputs) == 1
            if is_derived and equation.outputs[0] not in self._body.outputs:
                counter = equation.outputs[0]
        return counter if counter.is_index else None

    def arguments(self, code: types.CodeType, leading: Sequence[Equation]) -> dict[str, Meaning]:
        """`leading` are the equations that JAX made before it called the author's function."""
        names, carry = code.co_varnames[: code.co_argcount], self._carries[0]
        given: list[Meaning] = [carry]
        if self._equation.api == "fori_loop":
            given = [self._counter(leading), carry]
        elif self._equation.api == "scan":
            given = [carry, None]
        # With more parameters than that, `functools.partial` may have filled the first.
        return dict(zip(names, given, strict=False)) if len(names) <= len(given) else {}

    def _position(self, var: Var) -> int | None:
        outputs = self._body.outputs
        converted = (
            equation.outputs[0]
            for equation in self._body.equations
            if equation.name == "convert_element_type" and equation.inputs == [var]
        )
        var = var if var in outputs else next(converted, var)
        return outputs.index(var) if outputs.count(var) == 1 else None

    def _among(self, returned: Meaning, variables: Sequence[Var]) -> Meaning:
        if isinstance(returned, tuple):
            return tuple(self._among(item, variables) for item in returned)
        position = self._position(returned) if isinstance(returned, Var) else None
        return None if position is None or position >= len(variables) else variables[position]

    def result(self, returned: Meaning) -> Meaning:
        """What the loop gives the author. It also settles what the carry was in the body."""
        if self._body is not self._equation.bodies[-1]:  # The test of a `while_loop`.
            return None
        is_scan = self._equation.api == "scan"
        carry = (returned[0] if isinstance(returned, tuple) else None) if is_scan else returned
        for part in self._carries:
            part.known = self._among(carry, self._body.block.inputs)
            for position in part.path:
                items = part.known if isinstance(part.known, tuple) else ()
                part.known = items[position] if position < len(items) else None
        return self._among(returned, self._equation.outputs)
