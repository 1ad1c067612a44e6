"""Which kernels leave their arithmetic to other threads, and go on without its results."""

import math

from pallas_lab.primitives.sharing import is_plain_slice
from pallas_lab.program.ir import Block, Kernel, Op, Var

# Below these, handing over costs more than it saves. Above, XLA's own threads do as well.
_STEP_PRODUCTS = range(1 << 22, 1 << 32)
_LEAST_PRODUCTS, _LEAST_BLOCKS = 1 << 33, 4
_MOST_OPS, _MOST_STORES = 512, 24  # XLA has to compile them all.
_CONTROL = ("cond", "scan", "while")


def _products(block: Block) -> int:
    """The multiplications of its matmuls, with one turn for each loop of unknown length."""
    total = 0
    for op in block.ops:
        if op.name == "dot_general":
            (summed, _), _ = op.params["dimension_numbers"]
            total += math.prod([*op.outputs[0].shape, *(op.inputs[0].shape[n] for n in summed)])
        turns = op.params["length"] if op.name == "scan" else 1
        total += turns * max(map(_products, op.blocks), default=0)
    return total


def _never_waits(op: Op, written: set[Var], unchanging: set[Var]) -> bool:
    """Whether an operation can do without the values of arrays that the kernel computes."""
    if op.compute:
        return all(v.shape for v in op.outputs) or not any(v.shape for v in op.inputs)
    if op.name not in ("load", "store"):
        return op.name in (*_CONTROL, "multiple_of", "axis_index")
    view = op.views["ref"]
    if view.base not in written:
        return True
    is_slice = op.name == "store" or (op.outputs[0].shape and not op.inputs)
    return bool(is_slice) and view.base in unchanging and is_plain_slice(view)


def awaited_variables(kernel: Kernel, unchanging: set[Var]) -> set[Var] | None:
    """The arrays that its loads and loops may pass on uncomputed, or None if it is not suited."""
    steps = math.prod(1 if var.value is None else int(var.value) for var in kernel.grid)
    products = _products(kernel.bodies[0].block)
    if products not in _STEP_PRODUCTS or products * steps < _LEAST_PRODUCTS:
        return None
    outputs = [operand for operand in kernel.operands if operand.is_output]
    blocks = (math.prod(o.array.shape) // max(math.prod(o.ref.shape), 1) for o in outputs)
    ops = list(kernel.walk())
    written = {ref for ref in kernel.stored_refs if ref.space != "smem" or ref in unchanging}
    if (
        max(blocks, default=0) < _LEAST_BLOCKS
        or any(o.alias is not None or o.array.space for o in outputs)
        or len(ops) > _MOST_OPS
        or sum(op.name == "store" for op in ops) > _MOST_STORES
        or not all(_never_waits(op, written, unchanging) for op in ops)
    ):
        return None
    passed = [op.outputs for op in ops if op.name == "load" and op.views["ref"].base in written]
    for op in ops:
        passed += [op.outputs, *(block.inputs for block in op.blocks)] if op.blocks else []
    return {var for listed in passed for var in listed if var.shape and not var.space}
