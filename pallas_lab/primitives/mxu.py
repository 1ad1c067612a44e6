"""The matrix unit: how it rounds."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_lab.program.ir import Op, bits


def passes(op: Op) -> int:
    """The bfloat16 passes that a float32 matmul takes at its stated precision: 1, 3 or 6."""
    stated = str(op.params.get("precision"))
    if any(word in stated for word in ("HIGHEST", "X6", "X9", "F32_F32_F32")):
        return 6
    return 3 if "HIGH" in stated or "X3" in stated else 1


def _widened(x: Any) -> Any:
    """XLA's CPU backend cannot multiply types narrower than a byte."""
    if bits(x.dtype) >= 8:
        return x
    return x.astype(np.int8 if "int" in x.dtype.name else jnp.bfloat16)


def dot(op: Op, a: Any, b: Any, *, rounded: bool) -> Any:
    """If `rounded`, float32 operands are split into bfloat16 terms, as the MXU splits them."""
    assert op.compute is not None
    a, b = _widened(a), _widened(b)
    if not rounded or passes(op) == 6 or np.float32 not in (a.dtype, b.dtype):
        return op.compute(a, b)[0].astype(op.outputs[0].dtype)

    def product(x: Any, y: Any) -> Any:
        return lax.dot_general(x, y, op.params["dimension_numbers"], "highest")

    a, b = a.astype(np.float32), b.astype(np.float32)
    high_a, high_b = lax.reduce_precision(a, 8, 7), lax.reduce_precision(b, 8, 7)
    result = product(high_a, high_b)
    if passes(op) == 3:
        low_a, low_b = (
            lax.reduce_precision(a - high_a, 8, 7),
            lax.reduce_precision(b - high_b, 8, 7),
        )
        result += product(high_a, low_b) + product(low_a, high_b)
    return result.astype(op.outputs[0].dtype)
