"""Plain advice for the rejections that authors meet most."""

import re

from pallas_lab.linter.problems import stored_bits
from pallas_lab.program.ir import Var
from pallas_lab.topology import Topology
from pallas_lab.topology.tiling import LANES, SUBLANES, packing

SCALAR_STORE = (
    "Give the ref memory_space=pltpu.SMEM, or store a vector: o_ref[...] = x.reshape(1, 1)."
)
HBM_ACCESS = (
    "A ref in HBM or ANY cannot be indexed. Copy it to VMEM scratch with pltpu.sync_copy, or "
    "give it a BlockSpec with no memory_space."
)
WIDE_TYPES = (
    "TPU kernels have no 64-bit types. Cast to float32 or int32. With jax_enable_x64, a "
    "Python integer in an index map is 64-bit too: write jnp.int32(0)."
)
FLOAT16 = "This chip cannot compute in float16. Cast to bfloat16 or float32 outside the kernel."

_WITHOUT_RULE = {
    "sort": "Sort outside the kernel, or take repeated maxima for a small top-k.",
    "top_k": "Take repeated maxima, masking each one out, or call it outside the kernel.",
    "cumsum": "Multiply by a triangular matrix of ones, or add shifted copies with pltpu.roll.",
    "dynamic_slice": "Slice the ref, not the value: x_ref[pl.ds(start, size)].",
    "dynamic_update_slice": "Store into a slice of a ref: o_ref[pl.ds(start, size)] = value.",
    "scatter": "Use jnp.where with a mask, or store into a slice of a ref.",
    "rev": "Reverse outside the kernel, or multiply by a permutation matrix.",
}

_BY_WORDS = (
    (r"Cannot store scalars to VMEM", SCALAR_STORE),
    (r"only allowed on VMEM and SMEM|only be accessed using async_copy", HBM_ACCESS),
    (
        r"only (load|store) scalars (from|to) SMEM",
        "SMEM is read and written one scalar at a time. Index every axis, or keep the array in "
        "VMEM.",
    ),
    (
        r"matmul acc to be 32-bit",
        "The MXU accumulates in 32 bits. Pass preferred_element_type=jnp.float32 (jnp.int32 for "
        "integers), and cast the result.",
    ),
    (
        r"[Uu]p to 1 batch dim",
        "A matmul has at most one batch axis. Merge the batch axes with a reshape, loop over "
        "one, or move it into the grid.",
    ),
    (
        r"[Uu]nsigned",
        "Cast to a signed type first, or bitcast with pltpu.bitcast if the top bit is clear.",
    ),
    (
        r"memory space ANY only blocks",
        "A ref in HBM or ANY is not cut into blocks. Drop the block shape and slice the ref in "
        "the kernel, or drop memory_space.",
    ),
    (
        r"only blocks of rank >= 1",
        "Reshape the scalar to (1,) and give it memory_space=pltpu.SMEM.",
    ),
    (
        r"and double \(2\) buffering|Lookahead is not supported",
        "pallas_call keeps one or two buffers of a block. pltpu.emit_pipeline can keep more.",
    ),
    (
        r"DMAs with bool",
        "Cast the array to int32 outside the kernel, and compare with 0 inside.",
    ),
    (
        r"DMA source and target|DMA.*mismatch",
        "Give both ends of the copy the same shape and dtype. A DMA converts nothing.",
    ),
    (r"priority", "A local DMA has priority 0 or 1, and a remote one has priority 0."),
    (
        r"[Ss]trided slices of references",
        "ref.at takes no stride. Put the stride in the load or store: x_ref[pl.ds(0, n, stride)].",
    ),
    (
        r"assume_multiple|not a multiple of",
        "pl.multiple_of promises what is not so. Correct the index, or promise a smaller multiple.",
    ),
    (
        r"[Mm]asked (load|store|swap)",
        "Load without a mask, choose with jnp.where, and store all of it back.",
    ),
    (
        r"1d memref reshape|1D bitcast|bitcast 1D",
        "Give the array two axes outside the kernel, such as (1, n).",
    ),
    (
        r"cannot be automatically partitioned",
        "Call the kernel inside jax.shard_map, so that each device runs it on its own part.",
    ),
    (
        r"collective_id",
        "Pass compiler_params=pltpu.CompilerParams(collective_id=n) exactly when the kernel calls "
        "pltpu.get_barrier_semaphore().",
    ),
    (
        r"space=smem|memory space smem",
        "SMEM is for indices and scalars. Keep large arrays in VMEM, or pass them in blocks.",
    ),
    (
        r"HbmOom|memory on HBM|memory space hbm|space=hbm",
        "The arrays do not fit one chip's HBM. Shard them over a mesh, or use a larger chip.",
    ),
    (r"64-bit|[<x][fi]64\b|func\.return.*i64", WIDE_TYPES),
    (r"xf16\b", FLOAT16),
    (
        r"gather|int indexing|[Aa]dvanced index",
        "A kernel can gather only in narrow cases. Read slices of the ref with pl.ds, or choose "
        "blocks in an index map with scalar prefetch.",
    ),
)
_ABOUT_TYPES = re.compile(r"[Tt]ype|bitwidth|\d-bit|legalize|[<x](bf16|i16|i8|i4|f8)|[fi]32")


def tile_rule(ref: Var | None, topology: Topology) -> str:
    """How this chip lays out arrays of the ref's type."""
    chip = topology.generation.name
    if ref is None:
        return f"On {chip}, the last two axes are stored in tiles of {SUBLANES} by {LANES}"
    rule = (
        f"On {chip}, the last two axes of {ref.dtype} are stored in tiles of {SUBLANES} by {LANES}"
    )
    if (rows := packing(stored_bits(ref))) > 1:
        rule += f", packed so that {SUBLANES * rows} rows fill a register"
    return rule


def promise_hint(ref: Var | None, topology: Topology, axis: int, multiple: int) -> str:
    return (
        f"{tile_rule(ref, topology)}, so a slice of axis {axis} must start at a multiple of "
        f"{multiple}. If it always does, promise that with pl.ds(pl.multiple_of(start, "
        f"{multiple}), size). If not, move the aligned window around it and shift the values with "
        "pltpu.roll."
    )


def reshape_hint(operand: Var | None, topology: Topology) -> str:
    return (
        f"{tile_rule(operand, topology)}. A reshape is safe if it keeps the last axis, or if that "
        f"axis is a multiple of {LANES} before and after. Otherwise reshape outside the kernel."
    )


def for_words(words: str, operand: Var | None, topology: Topology) -> str:
    """Advice that follows from the compiler's words and the failing operation's first operand."""
    tiles = tile_rule(operand, topology)
    if match := re.search(r"Unimplemented primitive.*?: ([\w-]+)", words):
        general = "Compute it outside the kernel, or build it from operations that have one."
        advice = _WITHOUT_RULE.get(match[1], general)
        return f"Pallas has no TPU lowering for {match[1]}. {advice}"
    if match := re.search(
        r"index \w+ dimension (\d+) is (?:a multiple of|divisible by the tile dimension) (\d+)",
        words,
    ):
        return promise_hint(operand, topology, int(match[1]), int(match[2]))
    if re.search(r"aligned to til|[Ss]lice (shape|sizes?) along", words):
        return f"{tiles}, and a slice of a ref takes whole tiles. Pad the array or widen the slice."
    if re.search(r"shape cast|[Uu]nsupported reshape", words):
        return reshape_hint(operand, topology)
    if re.search(r"your block shape|rank 1 block", words):
        return f"{tiles}, and a block takes whole tiles or the whole axis."
    for pattern, advice in _BY_WORDS:
        if re.search(pattern, words):
            return advice
    if operand and stored_bits(operand) < 32 and _ABOUT_TYPES.search(words):
        return (
            f"{topology.generation.name} may lack this operation for {operand.dtype}. Cast to a "
            "32-bit type first, and back afterwards. lab.compile_for shows which chips accept it."
        )
    return "Write the operation another way, or move it out of the kernel."
