"""The operation, the line and the operands that made a value."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pallas_lab.program.ir import Op, Var
from pallas_lab.stepping.stepper import Position, Reading, Stepper

_ONLY_ARRANGE = ("broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "multiple_of")


class Origin(NamedTuple):
    """`at` is the line that made it."""

    operation: str
    at: Position | None
    operands: list[Reading]


def _passed_on(op: Op, var: Var) -> list[Var]:
    """What a loop's or a condition's variable may be a copy of."""
    if op.name == "cond":
        return [block.outputs[op.outputs.index(var)] for block in op.blocks]
    body = op.blocks[-1]
    n = op.outputs.index(var) if var in op.outputs else body.inputs.index(var)
    is_carried = n < op.params.get("carried", len(op.inputs))
    return [body.outputs[n], op.inputs[n]] if is_carried else []


def _source(stepper: Stepper, op: Op, var: Var, at: Position, value: np.ndarray) -> Iterator[Var]:
    """Of those, the ones that hold this value, the most recent first."""
    held = ((stepper.read(one, at), one) for one in _passed_on(op, var))
    same = [(read[0], one) for read, one in held if read and read[1].tobytes() == value.tobytes()]
    return (one for _, one in sorted(same, key=lambda pair: -pair[0]))


def _operand(stepper: Stepper, var: Var, at: Position) -> Reading:
    """Looks through the changes of shape and type that JAX slips in."""
    makers, names = stepper.code.makers, stepper.code.names
    while var not in names and var in makers and makers[var].name in _ONLY_ARRANGE:
        var = makers[var].inputs[0]
    unnamed = "a constant" if var.value is not None else "a grid index"
    return Reading(
        names.get(var) or (f"{makers[var].name}(…)" if var in makers else unnamed), var, at
    )


def origin(stepper: Stepper, reading: Reading) -> Origin | None:
    var, core = reading.var, reading.at.core
    held, op = stepper.read(var, reading.at), stepper.code.makers.get(var)
    if var.space or held is None or op is None:
        return None
    made = Position(core, held[0])
    while op.name in _ONLY_ARRANGE:  # The last of what a call such as `jnp.max` makes.
        inner, name = stepper.code.makers.get(op.inputs[0]), stepper.code.names.get(op.inputs[0])
        if name or inner is None or inner.blocks or inner.frames != op.frames:
            break
        op = inner
    line = stepper.stop_before(Position(core, made.time - 1))
    if op.blocks:
        sources = list(_source(stepper, op, var, made, held[1]))[:1]
        operation = "a condition" if op.name == "cond" else "a loop"
        return Origin(operation, line, [_operand(stepper, one, made) for one in sources])
    operands = [_operand(stepper, one, made) for one in op.inputs]
    refs = [Reading(view.base.name, view.base, line or made) for view in op.views.values()]
    return Origin(op.name, line, [one for one in (*refs, *operands) if one.var.dtype])
