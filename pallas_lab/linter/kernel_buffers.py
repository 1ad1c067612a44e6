"""The VMEM and SMEM that a kernel's buffers need, worked out from their shapes."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence

from pallas_lab.linter.problems import stored_bits
from pallas_lab.program.dataflow import uses
from pallas_lab.program.ir import Block, CoreKind, Frame, Kernel, Operand, Var
from pallas_lab.results.finding import Location
from pallas_lab.text import size_text, table_text
from pallas_lab.topology import Topology
from pallas_lab.topology.tiling import padded_in_vmem

# Read from the overflow messages of libtpu 0.0.42 and 0.0.53.
_DEFAULT_LIMIT_MIB = {"v4": 16, "v5e": 16, "v5p": 16, "v6e": 32, "tpu7x": 32}
# Of each vector subcore. Published in JAX's `tpu_info.py`.
SUBCORE_VMEM_KIB = {"v5p": 512, "v6e": 256, "tpu7x": 512}
_LIMIT_FLAG = "xla_tpu_scoped_vmem_limit_kib"


@dataclasses.dataclass(frozen=True)
class Buffer:
    """One ref in VMEM or SMEM.

    Attributes:
      role: `input`, `output`, `scratch` or `scoped`.
      shape: Of one block; a squeezed axis counts as 1.
      padded_shape: `shape`, rounded up to whole tiles.
      copies: 2 if the pipeline double-buffers it.
      size_bytes: Of all copies, with padding.
      location: Its BlockSpec or allocation, where known.
      is_whole_operand: XLA may hold such an array in VMEM itself, outside the kernel's limit.
    """

    name: str
    role: str
    dtype: str
    shape: tuple[int, ...]
    padded_shape: tuple[int, ...]
    copies: int
    size_bytes: int
    location: Location | None
    is_whole_operand: bool = False


def total_bytes(buffers: Sequence[Buffer]) -> int:
    return sum(buffer.size_bytes for buffer in buffers)


def buffers_of(
    kernel: Kernel, space: str = "vmem", kind: CoreKind = CoreKind.TENSOR
) -> tuple[Buffer, ...]:
    """Those of one kind of core that are alive when it needs the most, largest first."""
    body = next((body for body in kernel.bodies if body.kind is kind), None)
    if body is None:
        return ()
    found = [
        _of_operand(operand, kernel)
        for operand in kernel.operands
        # An operand that is in this memory already belongs to whoever put it there.
        if operand.ref.space == space and operand.array.space != space
    ]
    scratch = [ref for ref in kernel.scratch if ref.space == space and ref.owner in (None, kind)]
    is_tiled = kind is CoreKind.TENSOR
    found += [_buffer(ref, "scratch", None, is_tiled) for ref in scratch]
    found += _scoped_peak(body.block, space, is_tiled)
    return tuple(sorted(found, key=lambda buffer: -buffer.size_bytes))


def main_kind(kernel: Kernel) -> CoreKind:
    """The kind of core whose VMEM a report shows."""
    kinds = {body.kind for body in kernel.bodies}
    return CoreKind.TENSOR if CoreKind.TENSOR in kinds else CoreKind.VECTOR


def _buffer(
    ref: Var,
    role: str,
    frame: Frame | None,
    is_tiled: bool = True,
    shape: tuple[int, ...] = (),
    copies: int = 1,
) -> Buffer:
    shape, bits = shape or ref.shape, stored_bits(ref)
    padded = padded_in_vmem(shape, bits) if is_tiled and ref.space == "vmem" else shape
    size_bytes = copies * math.prod(padded) * bits // 8
    location = Location.at(*frame) if frame else None
    return Buffer(ref.name, role, str(ref.dtype), shape, padded, copies, size_bytes, location)


def _of_operand(operand: Operand, kernel: Kernel) -> Buffer:
    role, tiling = "output" if operand.is_output else "input", operand.tiling
    if tiling is None:
        return dataclasses.replace(_buffer(operand.ref, role, None), is_whole_operand=True)
    frame = next(iter(tiling.frames), None)
    copies = tiling.buffer_count if _moves(tiling.index_map, kernel) else 1
    buffer = _buffer(operand.ref, role, frame, shape=tiling.sizes, copies=copies)
    return dataclasses.replace(buffer, is_whole_operand=tiling.whole)


def _moves(index_map: Block, kernel: Kernel) -> bool:
    """Whether an index map uses a grid axis of more than one step."""
    blocks = [index_map, *(block for op in index_map.walk() for block in op.blocks)]
    read = {var for op in index_map.walk() for var in uses(op)}
    read.update(var for block in blocks for var in block.outputs)
    return any(
        step in read and extent.value != 1
        for step, extent in zip(kernel.step, kernel.grid, strict=True)
    )


def _scoped_peak(block: Block, space: str, is_tiled: bool) -> list[Buffer]:
    """Scopes that follow one another share their memory, and so do the branches of a `cond`."""
    alive: dict[Var, Buffer] = {}
    peak: list[Buffer] = []
    for op in block.ops:
        options = []
        if op.name in ("allocate", "allocate_once") and op.outputs[0].space == space:
            alive[op.outputs[0]] = _buffer(
                op.outputs[0], "scoped", next(iter(op.frames), None), is_tiled
            )
            options = [list(alive.values())]
        elif op.name == "release":
            for ref in op.params["refs"]:
                alive.pop(ref, None)
        elif op.blocks:
            options = [
                [*alive.values(), *_scoped_peak(inner, space, is_tiled)] for inner in op.blocks
            ]
        if options:
            peak = max([peak, *options], key=total_bytes)
    return peak


def limit_bytes(kernel: Kernel | None, topology: Topology, options: Mapping[str, object]) -> int:
    """The kernel's own limit, else that of `jax.jit` or of libtpu's flags, else the chip's."""
    chip = topology.generation.name
    if kernel is not None and main_kind(kernel) is CoreKind.VECTOR and chip in SUBCORE_VMEM_KIB:
        return SUBCORE_VMEM_KIB[chip] * 2**10
    if kernel is not None and kernel.vmem_limit_bytes:
        return int(kernel.vmem_limit_bytes)
    flags = re.findall(rf"--{_LIMIT_FLAG}=(\d+)", os.environ.get("LIBTPU_INIT_ARGS", ""))
    given = [text for text in (*flags, str(options.get(_LIMIT_FLAG))) if text.isdecimal()]
    return int(given[-1]) * 2**10 if given else _DEFAULT_LIMIT_MIB[chip] * 2**20


def budget_text(buffers: Sequence[Buffer], used_bytes: int | None, limit: int) -> str:
    """The buffers, their sum, the compiler's own figure and the limit."""
    rows: list[Sequence[object]] = [("buffer", "role", "block", "padded to", "copies", "size")]
    rows += [
        (
            buffer.name,
            buffer.role,
            f"{buffer.dtype}{list(buffer.shape)}",
            list(buffer.padded_shape) if buffer.padded_shape != buffer.shape else "",
            buffer.copies,
            size_text(buffer.size_bytes),
        )
        for buffer in buffers
    ]
    totals = {"all buffers": total_bytes(buffers), "compiler's total": used_bytes, "limit": limit}
    rows += [(name, "", "", "", "", size_text(n)) for name, n in totals.items() if n is not None]
    return table_text(rows, right=(4, 5))
