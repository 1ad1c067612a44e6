"""The matrix unit: how it rounds."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_lab.program.ir import Op, bits


def passes(op: Op) -> int:
    """The bfloat16 passes that a float32 matmul takes at its stated precision: 1, 3 or 6."""
    precision = op.params.get("precision")
    if isinstance(precision, lax.DotAlgorithm):
        return min(precision.num_primitive_operations, 6)
    stated = str(precision)
    if any(word in stated for word in ("HIGHEST", "X6", "X9", "F32_F32_F32")):
        return 6
    return 3 if "HIGH" in stated or "X3" in stated else 1


def has_algorithm(op: Op) -> bool:
    """Whether the author has named the types in which a matmul is computed."""
    precision = op.params.get("precision")
    is_named = isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    return is_named and precision is not lax.DotAlgorithmPreset.DEFAULT


def _as_multiplied(x: Any, accepted: Any) -> Any:
    """An algorithm that accepts float32 beside a narrower type rounds it to that type."""
    is_kept = not accepted or (x.dtype in accepted and x.dtype != np.float32)
    return (x if is_kept else x.astype(accepted[0])).astype(np.float32)


def _by_algorithm(op: Op, a: Any, b: Any) -> Any:
    """Of the algorithms with one pass. The CPU's compiler refuses most of them."""
    algorithm = op.params["precision"]
    if isinstance(algorithm, lax.DotAlgorithm):
        types = [algorithm.lhs_precision_type], [algorithm.rhs_precision_type]
    else:
        types = algorithm.supported_lhs_types, algorithm.supported_rhs_types
    a, b = map(_as_multiplied, (a, b), types)
    product = lax.dot_general(a, b, op.params["dimension_numbers"], "highest")
    return product.astype(algorithm.accumulation_type or np.float32).astype(op.outputs[0].dtype)


def _widened(x: Any) -> Any:
    """XLA's CPU backend cannot multiply types narrower than a byte."""
    if bits(x.dtype) >= 8:
        return x
    return x.astype(np.int8 if "int" in x.dtype.name else jnp.bfloat16)


def dot(op: Op, a: Any, b: Any, *, rounded: bool) -> Any:
    """If `rounded`, float32 operands are split into bfloat16 terms, as the MXU splits them."""
    assert op.compute is not None
    a, b = _widened(a), _widened(b)
    if has_algorithm(op) and passes(op) == 1:
        return _by_algorithm(op, a, b)
    rounded |= has_algorithm(op)
    if not rounded or passes(op) == 6 or np.float32 not in (a.dtype, b.dtype):
        if has_algorithm(op):
            a, b = a.astype(np.float32), b.astype(np.float32)
            return lax.dot_general(a, b, op.params["dimension_numbers"]).astype(op.outputs[0].dtype)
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
