"""What may be done with a ref in each memory."""

from collections.abc import Iterator

from pallas_lab.linter import hints
from pallas_lab.linter.problems import Problem, Subject


def check_accesses(subject: Subject) -> Iterator[Problem]:
    """Pallas lowering has the same rules. They are here for callers that do not lower."""
    for op in subject.ops:
        if op.name not in ("load", "store"):
            continue
        ref = op.views["ref"].base
        if ref.space == "hbm":
            verb = "loaded from" if op.name == "load" else "stored to"
            message = f"{ref.name} is in HBM, which cannot be {verb} directly"
            yield Problem("hbm-access", True, message, hints.HBM_ACCESS, op.frames, op.name)
        elif op.name == "store" and ref.space == "vmem" and not op.inputs[0].shape:
            message = f"a scalar is stored to {ref.name}, which is in VMEM"
            yield Problem("scalar-store", True, message, hints.SCALAR_STORE, op.frames, op.name)


def check_dma_semaphores(subject: Subject) -> Iterator[Problem]:
    if not subject.is_before("v6e"):
        return
    for op in subject.ops:
        used = [view.base for view in op.views.values()] if op.name == "dma_start" else []
        if name := next((ref.name for ref in used if ref.semaphore == "regular"), None):
            message = f"a DMA signals the regular semaphore {name}, which needs v6e or later"
            hint = "Allocate it as pltpu.SemaphoreType.DMA."
            yield Problem("dma-semaphore", False, message, hint, op.frames, "DMA")
