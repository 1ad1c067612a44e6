"""The refs of a kernel whose arrays never change in place, so that a load need not copy."""

import math

from pallas_lab.program.ir import Kernel, Op, Var, View, Window


def is_plain_slice(view: View) -> bool:
    return all(
        kind == "index"
        and all(d.stride == 1 if isinstance(d, Window) else not d.shape for d in dims)
        for kind, dims in view.steps
    )


def _is_whole_store(op: Op, view: View) -> bool:
    if op.name != "store" or len(op.inputs) != 1 or op.inputs[0].dtype != view.base.dtype:
        return False
    return is_plain_slice(view) and math.prod(op.inputs[0].shape) == math.prod(view.base.shape) > 1


def unchanging_refs(kernel: Kernel) -> set[Var]:
    """Blocks and scratch that are only loaded and stored whole. A store replaces their array."""
    refs = {operand.ref for operand in kernel.operands if operand.tiling} | set(kernel.scratch)
    for op in kernel.walk():
        if op.compute:
            continue
        refs.difference_update(op.inputs, *(block.outputs for block in op.blocks))
        refs.difference_update(
            view.base
            for view in op.views.values()
            if op.name != "load" and not _is_whole_store(op, view)
        )
    return {ref for ref in refs if not ref.semaphore}
