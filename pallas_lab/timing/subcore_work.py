"""What a SparseCore's subcores spend. It rests on one kernel, measured on one v6e chip."""

import math

from pallas_lab.program.ir import CoreKind, Op, bits
from pallas_lab.record.sites import Site
from pallas_lab.timing.hardware import Hardware
from pallas_lab.topology import Topology

_FREE = ("reshape", "squeeze", "broadcast_in_dim", "bitcast", "bitcast_convert_type")


def operation_cycles(op: Op, kind: CoreKind, chip: Hardware, topology: Topology) -> float:
    """Each vector that an operation makes or stores counts once. Scalars hide behind vectors."""
    vector_bits = 32 * (16 if topology.generation.name == "tpu7x" else 8)
    values = [var for var in op.outputs or op.inputs[:1] if var.dtype is not None]
    values = [var for var in values if kind is CoreKind.SCALAR or math.prod(var.shape) > 1]
    vectors = sum(-(-math.prod(var.shape) * bits(var.dtype) // vector_bits) for var in values)
    return 0 if op.name in _FREE else vectors * chip.subcore_operation_ns * chip.clock_ghz


def fixed_ns(site: Site, chip: Hardware) -> float:
    """For a subcore's site, besides its operations."""
    starts_a_dma = site.name in ("dma_start", "indirect_copy")
    return chip.subcore_issue_ns if starts_a_dma else 0
