"""Proves from one run that garbage reached nothing, which spares the runs with other garbage.

Garbage floats are NaN at first, and arithmetic passes a NaN on. So if no operation on its way could
have turned it into something else, outputs with no NaN owe nothing to it.
"""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from pallas_lab.primitives.arrays import is_float
from pallas_lab.program import dataflow
from pallas_lab.program.ir import Op, Program, Var
from pallas_lab.record.run_record import Record, Touch

_HAVE_NAN = np.dtype(np.float32), np.dtype(jnp.bfloat16), np.dtype(np.float16)
ARITHMETIC = (
    *("add", "sub", "mul", "div", "max", "min", "neg", "abs", "square", "exp", "exp2", "log"),
    *("sqrt", "rsqrt", "tanh", "logistic", "reduce_sum", "reduce_max", "reduce_min"),
)
_KEEP_NAN = (
    *ARITHMETIC,
    *("dot_general", "reciprocal", "convert_element_type", "select_n", "reshape", "squeeze"),
    *("broadcast_in_dim", "transpose", "slice", "concatenate", "tile", "roll"),
)
_MOVE_DATA = (
    *("load", "store", "dma_start", "dma_wait", "allocate", "allocate_once", "release"),
    *("kernel", "shard_map", "cond", "while", "scan"),
)


def _guarded_operand(op: Op, users: list[Op | None]) -> Var | None:
    """The `x` of `where(x == c, other, x)`, which is NaN where `x` is."""
    value, chosen = op.inputs[0], 1 if op.name == "eq" else 2
    selects = (user is not None and user.name == "select_n" for user in users)
    keeps = all(selects) and all(user.inputs[chosen] is value for user in users if user)
    return value if keeps else None


def _hidden_from(program: Program) -> Iterator[Var]:
    """The operands of operations that might make a NaN look like a number."""
    ops = list(program.main.walk())
    users: dict[Var, list[Op | None]] = {op.outputs[0]: [] for op in ops if op.name in ("eq", "ne")}
    for op in ops:
        for var in filter(users.__contains__, dataflow.uses(op)):
            users[var].append(op)
    for block in (program.main, *(block for op in ops for block in op.blocks)):
        for var in filter(users.__contains__, block.outputs):
            users[var].append(None)
    for op in ops:
        if op.name in ("eq", "ne"):
            guarded = _guarded_operand(op, users[op.outputs[0]])
            yield from (var for var in op.inputs if var is not guarded)
        elif op.name in _MOVE_DATA:
            views = op.views.values()
            if any(kind == "bitcast" for view in views for kind, _ in view.steps):
                yield from dataflow.uses(op)
        elif op.name not in _KEEP_NAN or op.outputs[0].dtype not in _HAVE_NAN:
            yield from dataflow.uses(op)


def is_harmless(program: Program, record: Record, touches: Sequence[Touch]) -> bool:
    """False if it cannot be proved."""
    if record.outputs is None or any(
        touch.how != "read" or touch.var.dtype not in _HAVE_NAN for touch in touches
    ):
        return False
    results = (np.asarray(v) for v in (*record.outputs, *record.replicas) if v is not None)
    if any(is_float(array.dtype) and np.isnan(array).any() for array in results):
        return False
    graph = dataflow.Graph(program.main)
    unsafe = graph.needed_by([*graph.roots, *_hidden_from(program)])
    # Several refs can stand for one buffer, and they have its type.
    touched = {(touch.var.shape, touch.var.dtype) for touch in touches}
    return unsafe.isdisjoint(touch.var for touch in touches) and not any(
        var.space and (var.shape, var.dtype) in touched for var in unsafe
    )
