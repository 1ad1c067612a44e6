"""The SparseCore: what fits in a subcore, and what each kind of subcore may do."""

from collections.abc import Iterator

from pallas_lab.linter.budgets import biggest_buffer
from pallas_lab.linter.kernel_buffers import (
    SUBCORE_VMEM_KIB,
    budget_text,
    buffers_of,
    total_bytes,
)
from pallas_lab.linter.problems import Problem, Subject
from pallas_lab.program.ir import CoreKind, Op, bits
from pallas_lab.text import size_text

_SUBCORES = 16  # Of each SparseCore, on v5p, v6e and tpu7x.
_ACCESSES = ("load", "store", "vector_load", "vector_store")
_USE_VECTOR_SUBCORES = "Move this to a body that runs on a plsc.VectorSubcoreMesh."


def check_subcore_memory(subject: Subject) -> Iterator[Problem]:
    """Sizes are without padding, which is not published, so an excess is a certain one."""
    kinds = {body.kind for body in subject.kernel.bodies} - {CoreKind.TENSOR}
    if not kinds or subject.chip not in SUBCORE_VMEM_KIB:
        return
    capacity = SUBCORE_VMEM_KIB[subject.chip] * 2**10
    own = buffers_of(subject.kernel, "vmem", CoreKind.VECTOR)
    shared = max((buffers_of(subject.kernel, "vmem_shared", k) for k in kinds), key=total_bytes)
    has = f"a vector subcore of {subject.chip} has {size_text(capacity)}"
    if (needed := total_bytes(own)) > capacity:
        table = budget_text(own, None, capacity)
        message = f"{subject.name} needs {size_text(needed)} of VMEM, and {has}\n{table}\n"
        hint = f"Each subcore has its own copy of every buffer. Shrink {own[0].name} first."
        yield Problem("subcore-vmem", True, message, hint, *biggest_buffer(own))
    elif (needed := needed + total_bytes(shared) // _SUBCORES) > capacity:
        message = f"{subject.name} needs {size_text(needed)} of each subcore's VMEM, and {has}"
        hint = f"Shared VMEM is striped over the subcores' own. Shrink {shared[0].name}."
        yield Problem("subcore-vmem", False, message, hint, *biggest_buffer(shared))


def check_subcore_operations(subject: Subject) -> Iterator[Problem]:
    for body in subject.kernel.bodies:
        for op in () if body.kind is CoreKind.TENSOR else body.block.walk():
            if body.kind is CoreKind.SCALAR:
                yield from _on_scalar_subcore(op)
            if op.name == "indirect_copy" and bits(dtype := op.views["source"].base.dtype) != 32:
                yield from _narrow_indirect_copy(op, str(dtype))


def _narrow_indirect_copy(op: Op, dtype: str) -> Iterator[Problem]:
    if not any(kind == "bitcast" for kind, _ in op.views["source"].steps):
        message = f"an indirect copy moves 32-bit elements, and these are {dtype}"
        hint = "Bitcast the table to int32 outside the kernel, and unpack the rows after the copy."
        yield Problem("indirect-copy", False, message, hint, op.frames, "DMA")


def _on_scalar_subcore(op: Op) -> Iterator[Problem]:
    in_vmem = [view.base for view in op.views.values() if view.base.space == "vmem"]
    if in_vmem and op.name not in ("dma_wait", "fence"):
        # Only a copy to the VMEM of a vector subcore might be possible.
        is_certain = op.name in _ACCESSES or in_vmem[0].owner is not CoreKind.VECTOR
        message = f"the scalar subcore has no VMEM, and this uses {in_vmem[0].name}"
        hint = f"Keep its scalars in pltpu.SMEM. Or: {_USE_VECTOR_SUBCORES}"
        yield Problem("scalar-subcore", is_certain, message, hint, op.frames, op.name)
    elif op.name == "subcore_barrier":
        message = "subcore_barrier waits for vector subcores, and this is the scalar subcore"
        hint = "Signal and await a semaphore instead."
        yield Problem("scalar-subcore", False, message, hint, op.frames, op.name)
    elif op.compute and any(var.shape for var in op.outputs):
        message = f"the scalar subcore has no vector unit, and this {op.name} gives a vector"
        yield Problem("scalar-subcore", False, message, _USE_VECTOR_SUBCORES, op.frames, op.name)
