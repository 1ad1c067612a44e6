"""The matrix unit: its rounding, and its explicit operations."""

import collections
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_lab.primitives.faults import Fault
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


class MatrixUnits:
    """The staging registers, loaded weights, accumulators and result queues of one core."""

    def __init__(self) -> None:
        self._staged: dict[tuple[int, int], np.ndarray] = {}
        self._loaded: dict[int, np.ndarray] = {}
        self._accumulators: dict[Any, np.ndarray] = {}
        self._queues: dict[int, list[np.ndarray]] = collections.defaultdict(list)

    def matmul_push_rhs(self, site: int, op: Op, rhs: np.ndarray) -> None:
        register = op.params["mxu_index"], op.params["staging_register"]
        self._staged[register] = rhs.T if op.params["transpose"] else rhs

    def _multiply(self, site: int, op: Op, lhs: np.ndarray) -> np.ndarray:
        unit, register = op.params["mxu_index"], op.params["load_staged_rhs"]
        if (unit, register) in self._staged:
            self._loaded[unit] = self._staged.pop((unit, register))
        elif register is not None or unit not in self._loaded:
            message = f"MXU {unit} multiplies by weights that were never pushed"
            raise Fault("uninitialized-read", site, message, "Call matmul_push_rhs first.")
        wide = np.int32 if "int" in lhs.dtype.name else np.float32
        return lhs.astype(wide) @ self._loaded[unit].astype(wide)

    def matmul_acc_lhs(self, site: int, op: Op, lhs: np.ndarray) -> None:
        key = op.params["accumulator"]
        self._accumulators[key] = self._accumulators.get(key, 0) + self._multiply(site, op, lhs)

    def matmul_pop(self, site: int, op: Op) -> np.ndarray:
        (result,) = op.outputs
        total = self._accumulators.pop(op.params["accumulator"], np.zeros(result.shape))
        if total.shape != result.shape:
            raise Fault("unsupported", site, "the simulator does not model popping part of a sum")
        return total.astype(result.dtype)

    def matmul_lhs_fifo(self, site: int, op: Op, lhs: np.ndarray) -> None:
        self._queues[op.params["mxu_index"]].extend(self._multiply(site, op, lhs))

    def matmul_pop_fifo(self, site: int, op: Op) -> np.ndarray:
        (result,), unit = op.outputs, op.params["mxu_index"]
        queue, count = self._queues[unit], result.shape[0]
        if len(queue) < count:
            message = f"{count} rows are popped from MXU {unit}, which has {len(queue)}"
            raise Fault("deadlock", site, message, "Pop only what matmul_lhs_fifo has queued.")
        rows, queue[:count] = queue[:count], []
        return np.stack(rows).astype(result.dtype)
