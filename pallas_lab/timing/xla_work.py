"""The time of the operations that XLA runs between kernels."""

import math
from collections.abc import Sequence

from pallas_lab.program.ir import Op, Var, bits
from pallas_lab.timing.core_units import mxu_cycles
from pallas_lab.timing.hardware import Hardware
from pallas_lab.topology.generations import Generation
from pallas_lab.topology.tiling import LANES, round_up

_PICKS = ("gather", "dynamic_slice", "slice")
_ONLY_RENAME = ("reshape", "squeeze", "load", "store")


def size_bytes(var: Var) -> float:
    return math.prod(var.shape) * bits(var.dtype) / 8 if var.shape and var.dtype else 0


def update_of(op: Op) -> Var | None:
    """What an operation writes into part of its first operand, if it does that."""
    if op.name == "dynamic_update_slice":
        return op.inputs[1]
    return op.inputs[2] if op.name.startswith("scatter") else None


def _picked_bytes(op: Op) -> float:
    """Memory is read a row of a tile at a time, however few of its lanes are wanted."""
    result = op.outputs[0]
    lanes = (1, *op.params.get("slice_sizes", result.shape))[-1]
    return size_bytes(result) * round_up(lanes, LANES) / max(lanes, 1)


def hbm_bytes(ops: Sequence[Op]) -> float:
    """XLA fuses a run of operations, so only what enters and leaves it passes through HBM.

    A gather reads only what it picks, and an update is made in place.
    """
    if all(op.name in _ONLY_RENAME for op in ops):
        return 0
    read: dict[Var, float] = {}
    written: dict[Var, float] = {}
    for op in ops:
        sizes = [size_bytes(var) for var in op.inputs]
        written |= {var: size_bytes(var) for var in op.outputs}
        if op.name in _PICKS:
            sizes[0] = _picked_bytes(op)
        elif (update := update_of(op)) is not None:
            sizes[0] = 0
            written[op.outputs[0]] = written.get(op.inputs[0], 0) + size_bytes(update)
        for var, size in zip(op.inputs, sizes, strict=True):
            read[var] = min(size_bytes(var), read.get(var, 0) + size)
    entering = sum(size for var, size in read.items() if var not in written)
    return entering + sum(size for var, size in written.items() if var not in read)


def hbm_cycles(moved_bytes: float, chip: Hardware, generation: Generation) -> float:
    """On one device, whose cores all copy at once."""
    rate = chip.hbm_gb_s * chip.hbm_efficiency / generation.devices_per_chip
    return (
        moved_bytes / min(rate, chip.core_dma_gb_s * generation.cores_per_device) * chip.clock_ghz
    )


def fusion_cycles(ops: Sequence[Op], share: float, chip: Hardware, generation: Generation) -> float:
    """`share` is the part of the work that each device does."""
    if not (moved_bytes := hbm_bytes(ops)):
        return 0
    matmul_cycles = sum(mxu_cycles(op, chip) for op in ops) / generation.cores_per_device
    busy_cycles = max(hbm_cycles(moved_bytes, chip, generation), matmul_cycles)
    return share * busy_cycles + chip.launch_ns * chip.clock_ghz
