"""Whether a kernel fits in VMEM and SMEM, and a function's arrays in HBM."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pallas_lab.linter.kernel_buffers import (
    Buffer,
    budget_text,
    buffers_of,
    limit_bytes,
    total_bytes,
)
from pallas_lab.linter.problems import Problem, Subject, type_text
from pallas_lab.program.ir import Frame, Program, Var, bits
from pallas_lab.text import size_text
from pallas_lab.topology import Topology

# Published in JAX's `tpu_info.py`. VMEM and SMEM are of one core, and HBM of one device.
VMEM_MIB = {"v4": 16, "v5e": 128, "v5p": 64, "v6e": 128, "tpu7x": 64}
HBM_GB = {"v4": 34.4, "v5e": 17.2, "v5p": 103, "v6e": 34.4, "tpu7x": 103}
SMEM_BYTES = 2**20
# Assumed: users' logs show the compiler keeping a few KiB of SMEM for itself.
_SMEM_RESERVE_BYTES = 4 * 2**10


def vmem_capacity_bytes(topology: Topology) -> int:
    return VMEM_MIB[topology.generation.name] * 2**20


def vmem_hint(buffers: Sequence[Buffer], needed: int, limit: int, topology: Topology) -> str:
    advice = []
    if total_bytes(buffers) <= limit:
        advice.append(
            "The buffers fit, but the values that the kernel computes need VMEM too. Use smaller "
            "blocks, or work through a block in slices."
        )
    else:
        advice.append(f"Shrink {buffers[0].name} first.")
        if any(buffer.copies > 1 for buffer in buffers):
            advice.append(
                "The pipeline keeps two of each block, to copy one while using the other."
            )
    capacity = vmem_capacity_bytes(topology)
    core = f"{topology.generation.name} core has {size_text(capacity)}."
    if needed <= capacity:
        advice.append(
            f"Or raise the limit: pltpu.CompilerParams(vmem_limit_bytes={-(-needed // 2**20)} * "
            f"2**20) or more. A {core}"
        )
    else:
        advice.append(f"No limit is enough: a {core}")
    return " ".join(advice)


def biggest_buffer(buffers: Sequence[Buffer]) -> tuple[list[Frame], str]:
    """The line of the first buffer if it has one, and a note for that line."""
    first = buffers[0]
    frames = [(first.location.file, first.location.line)] if first.location else []
    return frames, f"{first.name} is the biggest buffer, {size_text(first.size_bytes)}"


def check_vmem(subject: Subject, options: Mapping[str, object]) -> Iterator[Problem]:
    topology, buffers = subject.topology, buffers_of(subject.kernel)
    capacity = vmem_capacity_bytes(topology)
    limit = min(limit_bytes(subject.kernel, topology, options), capacity)
    if (needed := total_bytes(buffers)) <= limit:
        return
    # XLA has been seen to hold small whole operands itself, in the VMEM beyond the limit.
    movable = [b for b in buffers if b.is_whole_operand and b.size_bytes <= limit]
    is_certain = needed > capacity or needed - total_bytes(movable) > limit
    message = (
        f"{subject.name} needs {size_text(needed)} of VMEM, and its limit is {size_text(limit)}\n"
        f"{budget_text(buffers, None, limit)}\n"
    )
    if not is_certain:
        message += "It fits only if XLA keeps whole operands in VMEM itself, outside the limit."
    hint = vmem_hint(buffers, needed, limit, topology)
    yield Problem("vmem", is_certain, message, hint, *biggest_buffer(buffers))


def check_smem(subject: Subject) -> Iterator[Problem]:
    buffers = buffers_of(subject.kernel, "smem")
    if (needed := total_bytes(buffers)) <= SMEM_BYTES - _SMEM_RESERVE_BYTES:
        return
    message = (
        f"{subject.name} needs {size_text(needed)} of SMEM, and a core has "
        f"{size_text(SMEM_BYTES)}, of which the compiler keeps a little\n"
        f"{budget_text(buffers, None, SMEM_BYTES)}\n"
    )
    hint = (
        f"Prefetched scalars are copied to SMEM whole. Give {buffers[0].name} a BlockSpec with "
        "memory_space=pltpu.SMEM and a small block, or leave it in HBM and copy the rows that "
        "each step needs."
    )
    yield Problem("smem", needed >= SMEM_BYTES, message, hint, *biggest_buffer(buffers))


def _size_bytes(var: Var) -> int:
    return math.prod(var.shape) * bits(var.dtype) // 8 if var.dtype else 0


def _sum_bytes(arrays: Iterable[Var]) -> int:
    return sum(map(_size_bytes, set(arrays)))


def _hbm_bytes(topology: Topology) -> float:
    return HBM_GB[topology.generation.name] * 1e9


def _hbm_message(who: str, needed: float, topology: Topology) -> str:
    return (
        f"{who} {size_text(needed)} of HBM on a device, and a {topology.generation.name} has "
        f"{size_text(_hbm_bytes(topology))}"
    )


_HBM_HINT = "Shard the arrays over a mesh with jax.shard_map, or use a chip with more memory."


def check_kernel_hbm(subject: Subject) -> Iterator[Problem]:
    """A kernel's operands are all on one device at once."""
    arrays = {
        operand.array: operand.ref.name
        for operand in subject.kernel.operands
        if operand.alias is None and "host" not in (operand.ref.space, operand.array.space)
    }
    if (needed := _sum_bytes(arrays)) > _hbm_bytes(subject.topology):
        biggest = max(arrays, key=_size_bytes)
        message = _hbm_message(f"the operands of {subject.name} need", needed, subject.topology)
        note = f"{arrays[biggest]} is the biggest, {type_text(biggest)}"
        yield Problem("hbm", True, message, _HBM_HINT, (), note)


def check_function_hbm(program: Program, topology: Topology) -> Iterator[Problem]:
    """At best, the arguments and results are spread evenly over the mesh."""
    main, devices = program.main, len(program.mesh.devices)
    used = {var for op in main.ops for var in op.inputs}
    arguments = [var for var in main.inputs if var in used]
    sides = [_sum_bytes(side) / devices for side in (arguments, main.outputs)]
    needed = _sum_bytes([*arguments, *main.outputs]) / devices
    if needed <= _hbm_bytes(topology):
        return
    biggest = max([*arguments, *main.outputs], key=_size_bytes)
    touching = (op for op in main.ops if biggest in op.inputs or biggest in op.outputs)
    frames = next((op.frames for op in touching if op.frames), ())
    is_certain = max(sides) > _hbm_bytes(topology)
    message = _hbm_message("the arguments and results need", needed, topology)
    if not is_certain:
        message += "\nThey fit only if the results take the place of donated arguments."
    yield Problem("hbm", is_certain, message, _HBM_HINT, frames, type_text(biggest))
