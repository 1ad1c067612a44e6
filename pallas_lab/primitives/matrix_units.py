"""The matrix unit's explicit operations."""

import collections
from collections.abc import Hashable

import numpy as np

from pallas_lab.primitives.emitter import Emitter, rule
from pallas_lab.program.ir import Op
from pallas_lab.record.faults import stop
from pallas_lab.simulator.core import Core


class MatrixUnits:
    """The staging registers, loaded weights, accumulators and result queues of one core."""

    def __init__(self) -> None:
        self._staged: dict[tuple[int, int], np.ndarray] = {}
        self._loaded: dict[int, np.ndarray] = {}
        self._accumulators: dict[Hashable, np.ndarray] = {}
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
            raise stop("uninitialized-read", site, message, "Call matmul_push_rhs first.")
        wide = np.int32 if "int" in lhs.dtype.name else np.float32
        return lhs.astype(wide) @ self._loaded[unit].astype(wide)

    def matmul_acc_lhs(self, site: int, op: Op, lhs: np.ndarray) -> None:
        key = op.params["accumulator"]
        self._accumulators[key] = self._accumulators.get(key, 0) + self._multiply(site, op, lhs)

    def matmul_pop(self, site: int, op: Op) -> np.ndarray:
        (result,) = op.outputs
        total = self._accumulators.pop(op.params["accumulator"], np.zeros(result.shape))
        if total.shape != result.shape:
            raise stop("unsupported", site, "the simulator does not model popping part of a sum")
        return total.astype(result.dtype)

    def matmul_lhs_fifo(self, site: int, op: Op, lhs: np.ndarray) -> None:
        self._queues[op.params["mxu_index"]].extend(self._multiply(site, op, lhs))

    def matmul_pop_fifo(self, site: int, op: Op) -> np.ndarray:
        (result,), unit = op.outputs, op.params["mxu_index"]
        queue, count = self._queues[unit], result.shape[0]
        if len(queue) < count:
            message = f"{count} rows are popped from MXU {unit}, which has {len(queue)}"
            raise stop("deadlock", site, message, "Pop only what matmul_lhs_fifo has queued.")
        rows, queue[:count] = queue[:count], []
        return np.stack(rows).astype(result.dtype)


@rule("matmul_push_rhs", "matmul_acc_lhs", "matmul_pop", "matmul_lhs_fifo", "matmul_pop_fifo")
def _matrix_unit(code: Emitter, op: Op) -> None:
    code.count(op)
    if op.state and code.unit.wants(op.state):
        units = code.call(Core.unit, "core", code.hold(MatrixUnits, "units"))
        arguments = code.site(op, timed=False), code.hold(op, "op"), *code.arrays(op.inputs)
        call = code.call(getattr(MatrixUnits, op.name), units, *arguments)
        code.line(f"{code.target(op.outputs[0])} = {call}" if op.outputs else call)
