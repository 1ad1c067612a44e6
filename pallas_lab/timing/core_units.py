"""How long straight-line code in a kernel takes, from what it gives each of the core's units to do.

The compiler unrolls each operation over registers, and packs instructions for different units into
one bundle. So the busiest unit sets the pace, and a chain of dependent results adds its latency.
"""

import collections
import math
from collections.abc import Sequence

from pallas_lab.primitives import mxu
from pallas_lab.program.ir import Op, Var, bits
from pallas_lab.timing.hardware import Hardware
from pallas_lab.topology.tiling import LANES, SUBLANES, packing, registers

Work = dict[str, float]
"""Cycles for `mxu`; for the other units, registers or instructions."""

# These only rename registers.
_FREE = {"reshape", "squeeze", "slice", "split", "unstack", "bitcast", "bitcast_convert_type"}
_FREE |= {"tile", "multiple_of", "iota"}
# The vector instructions around each use of the transcendental unit. `exp` is as libtpu compiled
# it for the tutorial; the others are assumed.
_TRANSCENDENTAL = dict.fromkeys(("exp2", "log2", "tanh", "reciprocal", "rsqrt"), 1)
_TRANSCENDENTAL |= dict.fromkeys(("exp", "log", "sqrt", "div"), 2)
_TRANSCENDENTAL |= dict.fromkeys(("log1p", "logistic", "pow", "erf", "erf_inv"), 4)
_TRANSCENDENTAL |= dict.fromkeys(("sin", "cos", "tan"), 8)
_CROSS_LANE = {"transpose", "roll", "gather", "top_k", "cumsum"}
_MOVES_BITS = {"select_n", "and", "or", "xor", "not", "concatenate", "convert_element_type"}
_SUBLANE_REDUCTION_STEPS = 6  # Three rotations, each with an operation.


def _bits(var: Var) -> int:
    return 32 if var.dtype.kind == "b" else bits(var.dtype)


def _registers(var: Var) -> int:
    return registers(var.shape, _bits(var)) if var.dtype is not None else 0


def matmul_shape(op: Op) -> tuple[int, int, int, int] | None:
    """Batch, rows, depth and columns."""
    if op.name == "dot_general":
        (summed, _), (batched, _) = op.params["dimension_numbers"]
        lhs = op.inputs[0].shape
        batch, depth = (math.prod(lhs[axis] for axis in axes) for axes in (batched, summed))
        rows, columns = (math.prod(var.shape) // max(batch * depth, 1) for var in op.inputs)
        return batch, rows, depth, columns
    if op.name in ("matmul_acc_lhs", "matmul_lhs_fifo"):
        rows, depth = op.inputs[0].shape
        return 1, rows, depth, depth
    if op.name in ("conv", "conv_general_dilated"):
        columns = op.inputs[1].shape[op.params["dimension_numbers"].rhs_spec[0]]
        rows, depth = (math.prod(var.shape) // columns for var in (op.outputs[0], op.inputs[1]))
        return 1, rows, depth, columns
    return None


def mxu_cycles(op: Op, chip: Hardware) -> float:
    if (shape := matmul_shape(op)) is None:
        return 0
    batch, rows, depth, columns = shape
    width, dtype = chip.mxu_width, max((var.dtype for var in op.inputs[:2]), key=bits)
    tiles = batch * math.ceil(depth / width) * math.ceil(columns / width)
    # A tile of weights takes as long to load as this many rows take to pass through it.
    rows = max(math.ceil(rows / SUBLANES) * SUBLANES, int(width) // 2)
    cycles = 2 * tiles * rows * width**2 / (chip.core_tflops * 1e3) * chip.clock_ghz
    if op.name != "dot_general":
        return cycles * chip.mxu_count
    if bits(dtype) >= 16:
        return cycles * (mxu.passes(op) if bits(dtype) == 32 else 1)
    if "int" not in dtype.name:
        return cycles / chip.fp8_speedup
    return cycles / (chip.int8_speedup if bits(dtype) == 8 else chip.int4_speedup)


def _is_reduction(op: Op) -> bool:
    return op.name.startswith(("reduce_", "arg")) and "axes" in op.params


def _reduction(op: Op) -> Work:
    """Registers are combined with one another first, and only then within each."""
    *_, rows, lanes = shape = (1, *op.inputs[0].shape)
    size, axes = registers(shape, 32), [axis + 1 for axis in op.params["axes"]]
    work: Work = {"vector": size}
    if len(shape) - 1 in axes:
        kept = [1 if n in axes else length for n, length in enumerate(shape)]
        work = {"vector": size - size / math.ceil(lanes / LANES), "cross-lane": registers(kept, 32)}
    if len(shape) - 2 in axes:
        work["vector"] += _SUBLANE_REDUCTION_STEPS * size / math.ceil(rows / SUBLANES)
    return work


def op_work(op: Op, chip: Hardware) -> Work:
    size = max(map(_registers, (*op.inputs, *op.outputs)), default=0)
    if not size:
        return {"scalar": 1}
    if op.name in ("load", "store"):
        return {op.name: size}
    if shape := matmul_shape(op):
        passes = (
            0
            if chip.has_accumulators or not op.outputs
            else math.ceil(shape[2] / chip.mxu_width) - 1
        )
        return {
            "mxu": mxu_cycles(op, chip),
            "vector": passes and passes * _registers(op.outputs[0]),
        }
    if op.name in _FREE or not op.outputs:
        return {}
    if op.name in _CROSS_LANE:
        return {"cross-lane": size}
    if _is_reduction(op):
        return _reduction(op)
    result = op.outputs[0]
    if op.name == "broadcast_in_dim":
        spreads = op.inputs[0].shape[-1:] == (1,) != result.shape[-1:]
        return {"cross-lane": _registers(op.inputs[0])} if spreads else {}
    if op.name in _MOVES_BITS:
        return {"vector": _registers(result)}
    rows = packing(min(_bits(var) for var in (*op.inputs, result) if var.dtype is not None))
    # A chip that cannot compute on packed rows unpacks them, and packs the result.
    is_unpacked = rows > 1 and not chip.has_packed_arithmetic
    size, around = (size * rows, size * (rows + 1)) if is_unpacked else (size, 0)
    if op.name in _TRANSCENDENTAL:
        return {"vector": size * _TRANSCENDENTAL[op.name] + around, "transcendental": size}
    return {"vector": size + around}


def _varying_axes(op: Op, known: dict[Var, frozenset[int]]) -> frozenset[int] | None:
    """The only axes along which a result's registers differ, if it is made from iotas alone."""
    if op.name == "iota":
        return frozenset([op.params["dimension"]])
    arrays = [var for var in op.inputs if var.shape]
    is_elementwise = op.compute and all(var.shape == op.outputs[0].shape for var in arrays)
    if is_elementwise and arrays and all(var in known for var in arrays):
        return frozenset().union(*(known[var] for var in arrays))
    return None


def _share_between_copies(ops: Sequence[Op], works: Sequence[Work], copies: int) -> None:
    """The copies of an unrolled loop's body are one run of code, which the compiler simplifies.

    What they all compute alike is computed once. What one stores and the next loads is passed on
    in registers, unless it is spilled.
    """
    stored = {op.views["ref"].base for op in ops if op.name == "store"}
    indices = {var for op in ops for view in op.views.values() for var in view.indices()}
    # The loop's counter comes from outside the run, as do the slots of a pipeline.
    made = {var for op in ops for var in op.outputs}
    alike = {var for var in indices if var not in made}
    for op, work in zip(ops, works, strict=True):
        view = op.views.get("ref")
        used = [*op.inputs, *view.indices()] if op.name == "load" and view else op.inputs
        if view and view.base in stored and alike.issuperset(view.indices()):
            size = work.get(op.name, 0)
            work |= {
                op.name: size / copies,
                "spill": size * (1 - 1 / copies) * (op.name == "store"),
            }
        elif (op.compute or op.name == "load") and all(
            v in alike or v.value is not None for v in used
        ):
            alike.update(op.outputs)
            work |= {unit: amount / copies for unit, amount in work.items()}


def run_work(ops: Sequence[Op], chip: Hardware, copies: int = 1) -> list[Work]:
    """The work of each operation, given those around it and how many copies of them there are."""
    works = [op_work(op, chip) for op in ops]
    if copies > 1:
        _share_between_copies(ops, works, copies)
    made = {var: n for n, op in enumerate(ops) if op.compute for var in op.outputs}
    reduced: set[Var] = set()
    varying: dict[Var, frozenset[int]] = {}
    for op, work in zip(ops, works, strict=True):
        # Masks are built from iotas, and the compiler computes equal registers once.
        if (axes := _varying_axes(op, varying)) is not None:
            varying[op.outputs[0]] = axes
            if len(axes) < 2:
                work.clear()
        # A value that is used again after its reduction waits in memory, if it is large.
        for var in reduced.intersection(op.inputs):
            reduced.remove(var)
            work["spill"] = work.get("spill", 0) + max(0, _registers(var) - chip.vector_registers)
        if _is_reduction(op) and op.inputs[0] in made:
            reduced.add(op.inputs[0])
    return works


def _busy_cycles(work: Work, chip: Hardware) -> list[float]:
    spills = work.get("spill", 0) * chip.spilled_share
    return [
        work.get("mxu", 0) / chip.mxu_efficiency,
        work.get("vector", 0) / chip.vector_slots,
        work.get("transcendental", 0) * chip.transcendental_cycles,
        work.get("cross-lane", 0) * chip.cross_lane_cycles,
        (work.get("load", 0) + spills) / chip.load_slots,
        (work.get("store", 0) + spills) / chip.store_slots,
        work.get("scalar", 0) / 2,
    ]


def weight(work: Work, chip: Hardware) -> float:
    """For sharing out the time of a run among its operations."""
    return sum(_busy_cycles(work, chip))


def _latency_cycles(ops: Sequence[Op], works: Sequence[Work], chip: Hardware) -> float:
    """Of the longest chain of results that each wait for the MXU or the cross-lane unit."""
    ready: dict[Var, float] = {}
    longest = 0.0
    for op, work in zip(ops, works, strict=True):
        at = max((ready.get(var, 0) for var in op.inputs), default=0)
        at += chip.mxu_latency_cycles * ("mxu" in work)
        at += chip.cross_lane_latency_cycles * ("cross-lane" in work)
        ready.update(dict.fromkeys(op.outputs, at))
        longest = max(longest, at)
    return longest


def run_cycles(ops: Sequence[Op], works: Sequence[Work], chip: Hardware, copies: int = 1) -> float:
    total: collections.Counter[str] = collections.Counter()
    for work in works:
        total.update(work)
    # A lightly used unit hides behind the busiest, and an equally busy one only in part.
    power = chip.overlap_power
    busy = sum(cycles**power for cycles in _busy_cycles(dict(total), chip)) ** (1 / power)
    return busy + _latency_cycles(ops, works, chip) / copies
