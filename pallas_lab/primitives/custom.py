"""Rules that users give for primitives of their own."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.tracing.hidden_kernels import HAVE_RULES
from pallas_lab.primitives import emitter
from pallas_lab.program.ir import Block, Op

REGISTERED: dict[str, Callable[..., Any]] = {}


def register_primitive(primitive: Any, rule: Callable[..., Any]) -> None:
    """Teaches the simulator a primitive that computes values from values.

    Args:
      primitive: A `jax.extend.core.Primitive`, or its name.
      rule: Called as `rule(*operands, **params)` with NumPy arrays. Returns an array, or a
        sequence of them if the primitive has several results.
    """
    name = getattr(primitive, "name", primitive)
    if not isinstance(name, str) or not callable(rule):
        raise PallasLabError("register_primitive takes a JAX primitive, then a function.")
    REGISTERED[name] = rule
    HAVE_RULES.add(name)


def _apply(name: str, params: dict[str, Any], op: Op, *operands: Any) -> list[np.ndarray]:
    given = REGISTERED[name](*operands, **params)
    results = [np.asarray(r) for r in (given if isinstance(given, tuple | list) else [given])]
    shapes, expected = [r.shape for r in results], [var.shape for var in op.outputs]
    if shapes != expected:
        raise PallasLabError(f"The rule for {name} gave the shapes {shapes}, not {expected}.")
    return [result.astype(var.dtype) for result, var in zip(results, op.outputs, strict=True)]


def adopt(main: Block) -> None:
    """Hands each operation that has a registered rule over to it."""
    for op in main.walk():
        if op.compute is not None and op.name in REGISTERED:
            op.params = {"rule": functools.partial(_apply, op.name, op.params, op)}
            op.name, op.compute = "custom", None


@emitter.rule("custom")
def _custom(code: emitter.Emitter, op: Op) -> None:
    code.count(op)
    if any(map(code.unit.wants, op.outputs)):
        operands = ", ".join(code.arrays(op.inputs))
        code.unpack(op.outputs, f"{code.hold(op.params['rule'], 'rule')}({operands})")
