"""The time of straight-line code, from counts of its operations."""

import collections
import math
from collections.abc import Sequence

from pallas_lab.primitives import mxu
from pallas_lab.program.ir import Op, Var, bits
from pallas_lab.record.sites import Site
from pallas_lab.timing.hardware import Hardware, hardware_of
from pallas_lab.topology import Topology

_SUBLANES, _LANES = 8, 128
_FREE = {
    "reshape",
    "squeeze",
    "slice",
    "split",
    "unstack",
    "bitcast",
    "bitcast_convert_type",
    "tile",
}
_TRANSCENDENTAL = {
    "exp",
    "exp2",
    "log",
    "log2",
    "log1p",
    "tanh",
    "logistic",
    "rsqrt",
    "sqrt",
    "div",
}
_TRANSCENDENTAL |= {"reciprocal", "pow", "erf", "erf_inv", "sin", "cos", "tan"}
_CROSS_LANE = {"transpose", "roll", "gather", "top_k", "cumsum"}
_ISSUED = {
    "dma_start",
    "dma_wait",
    "semaphore_signal",
    "semaphore_wait",
    "block_copy",
    "block_wait",
}


def _registers(var: Var) -> float:
    if not var.shape or var.dtype is None:
        return 0
    *outer, rows, lanes = (1, *var.shape)
    packing = 1 if var.dtype.kind == "b" else max(1, 32 // bits(var.dtype))
    return math.prod(outer) * math.ceil(rows / (_SUBLANES * packing)) * math.ceil(lanes / _LANES)


def _matmul_shape(op: Op) -> tuple[int, int, int, int] | None:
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
        return (
            1,
            math.prod(op.outputs[0].shape) // columns,
            math.prod(op.inputs[1].shape) // columns,
            columns,
        )
    return None


def flops(op: Op) -> int:
    """The operations of a matmul; the vector unit's are not counted towards the roofline."""
    shape = _matmul_shape(op)
    return 2 * math.prod(shape) if shape else 0


def _mxu_cycles(op: Op, shape: tuple[int, int, int, int], chip: Hardware) -> float:
    batch, rows, depth, columns = shape
    width, dtype = chip.mxu_width, max((var.dtype for var in op.inputs[:2]), key=bits)
    tiles = batch * math.ceil(depth / width) * math.ceil(columns / width)
    rows = max(
        math.ceil(rows / _SUBLANES) * _SUBLANES, int(width) // 2
    )  # Weights take time to load.
    cycles = 2 * tiles * rows * width**2 / (chip.core_tflops * 1e3) * chip.clock_ghz
    if op.name != "dot_general":
        return cycles * chip.mxu_count
    if bits(dtype) == 32:
        return cycles * mxu.passes(op)
    return cycles / (
        1 if bits(dtype) == 16 else chip.int8_speedup if "int" in dtype.name else chip.fp8_speedup
    )


def unit_cycles(op: Op, chip: Hardware) -> dict[str, float]:
    """How long an operation keeps each of the core's units busy."""
    size = max(map(_registers, (*op.inputs, *op.outputs)), default=0)
    if not size:
        return {"scalar": 0.5}
    if op.name in ("load", "store"):
        return {op.name: size / (chip.load_slots if op.name == "load" else 1)}
    if shape := _matmul_shape(op):
        partial_sums = (
            _registers(op.outputs[0]) * (math.ceil(shape[2] / chip.mxu_width) - 1)
            if op.outputs
            else 0
        )
        return {"mxu": _mxu_cycles(op, shape, chip), "vector": partial_sums / chip.vector_slots}
    if op.name in _FREE:
        return {}
    if op.name in _CROSS_LANE:
        return {"cross-lane": size * chip.cross_lane_cycles}
    if op.name == "broadcast_in_dim":
        spreads = op.inputs[0].shape[-1:] == (1,) != op.outputs[0].shape[-1:]
        return {"cross-lane": _registers(op.inputs[0]) * chip.cross_lane_cycles} if spreads else {}
    cycles = {"vector": size / chip.vector_slots}
    if op.name in _TRANSCENDENTAL:
        cycles["transcendental"] = size * chip.transcendental_cycles
    elif op.name.startswith(("reduce_", "arg")) and len(op.inputs[0].shape) - 1 in op.params.get(
        "axes", ()
    ):
        cycles["cross-lane"] = (
            size / math.ceil(op.inputs[0].shape[-1] / _LANES) * chip.cross_lane_cycles
        )
    return cycles


def _kernel_cycles(ops: Sequence[Op], chip: Hardware) -> float:
    busy: collections.Counter[str] = collections.Counter()
    for op in ops:
        busy.update(unit_cycles(op, chip))
    # The units work at once: a lightly used one hides behind the busiest, an equal one does not.
    return math.hypot(*busy.values()) + (chip.mxu_latency_cycles if busy["mxu"] else 0)


def _xla_cycles(ops: Sequence[Op], chip: Hardware, cores: int) -> float:
    """XLA fuses a run of operations, so only what enters and leaves it passes through HBM."""
    made, used = (
        {var for op in ops for var in side(op)}
        for side in (lambda o: o.outputs, lambda o: o.inputs)
    )
    moved = [var for var in made ^ used if var.shape and var.dtype is not None]
    if not moved or all(op.name in ("reshape", "squeeze", "load", "store") for op in ops):
        return 0
    size_bytes = sum(math.prod(var.shape) * bits(var.dtype) / 8 for var in moved)
    memory_ns = size_bytes / (chip.hbm_gb_s * chip.hbm_efficiency)
    matmul_cycles = sum(unit_cycles(op, chip).get("mxu", 0) for op in ops) / cores
    return max(memory_ns * chip.clock_ghz, matmul_cycles) + chip.launch_ns * chip.clock_ghz


def weight(op: Op, chip: Hardware) -> float:
    return sum(unit_cycles(op, chip).values())


def site_costs(
    sites: Sequence[Site], topology: Topology, refined: dict[Op, float] | None = None
) -> list[float]:
    """The nanoseconds that pass before each site's event. `refined` gives operations' cycles."""
    chip, cores = hardware_of(topology.generation.name), topology.generation.cores_per_device
    segments: dict[int, list[int]] = collections.defaultdict(list)
    cycles = [0.0] * len(sites)
    for n, site in enumerate(sites):
        if site.ops:
            segments[site.segment if site.segment >= 0 else -n].append(n)
    for members in segments.values():
        first, ops = sites[members[0]], [op for n in members for op in sites[n].ops]
        if refined and all(op in refined for op in ops):
            for n in members:
                cycles[n] = sum(refined[op] for op in sites[n].ops)
            continue
        total = (
            _kernel_cycles(ops, chip)
            if first.kernel
            else _xla_cycles(ops, chip, cores) * first.share
        )
        weights = [sum(weight(op, chip) for op in sites[n].ops) + 1e-9 for n in members]
        for n, part in zip(members, weights, strict=True):
            cycles[n] = total * part / sum(weights)
    fixed = {"step": chip.step_cycles, "enter": chip.launch_ns * chip.clock_ghz}
    fixed |= dict.fromkeys(_ISSUED, chip.issue_cycles)
    return [
        (own + fixed.get(site.name, 0)) / chip.clock_ghz
        for own, site in zip(cycles, sites, strict=True)
    ]
