"""Plain advice for the rejections that authors meet most."""

import re
from collections.abc import Sequence

from pallas_lab.compiler.vmem import LANES, SUBLANES, round_up
from pallas_lab.frontend.export.kernel_sites import RefType
from pallas_lab.topology import Topology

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
    (
        r"Cannot store scalars to VMEM",
        "Give the ref memory_space=pltpu.SMEM, or store a vector: o_ref[...] = x.reshape(1, 1).",
    ),
    (
        r"only allowed on VMEM and SMEM|only be accessed using async_copy",
        "A ref in HBM or ANY cannot be indexed. Copy it to VMEM scratch with pltpu.sync_copy, or "
        "give it a BlockSpec with no memory_space.",
    ),
    (
        r"matmul acc to be 32-bit",
        "The MXU accumulates in 32 bits. Pass preferred_element_type=jnp.float32 (jnp.int32 for "
        "integers), and cast the result.",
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
    (
        r"64-bit|[<x][fi]64\b|func\.return.*i64",
        "TPU kernels have no 64-bit types. Cast to float32 or int32. With jax_enable_x64, a "
        "Python integer in an index map is 64-bit too: write jnp.int32(0).",
    ),
    (
        r"xf16\b",
        "This chip cannot compute in float16. Cast to bfloat16 or float32 outside the kernel.",
    ),
    (
        r"gather",
        "A kernel can gather only in narrow cases. Read slices of the ref with pl.ds, or choose "
        "blocks in an index map with scalar prefetch.",
    ),
)


def tile_rule(ref: RefType | None, topology: Topology) -> str:
    """How this chip lays out arrays of the ref's type."""
    chip = topology.generation.name
    if ref is None:
        return f"On {chip}, the last two axes are stored in tiles of {SUBLANES} by {LANES}"
    rule = (
        f"On {chip}, the last two axes of {ref.dtype} are stored in tiles of {SUBLANES} by {LANES}"
    )
    if ref.bits < 32:
        rule += f", packed so that {SUBLANES * 32 // ref.bits} rows fill a register"
    return rule


def nearest_legal_block(ref: RefType) -> tuple[int, ...]:
    """The closest block shape that Pallas accepts for this array."""
    if len(ref.shape) == 1:
        size, whole = ref.shape[0], ref.array_shape[0]
        powers = [n for n in (128, 256, 512) if n >= LANES * 32 // ref.bits]
        return (_closest(size, whole, [*powers, *_multiples_around(size, SUBLANES * LANES)]),)
    *leading, rows, columns = ref.shape
    return (
        *leading,
        _closest(rows, ref.array_shape[-2], _multiples_around(rows, SUBLANES)),
        _closest(columns, ref.array_shape[-1], _multiples_around(columns, LANES)),
    )


def _multiples_around(size: int, multiple: int) -> list[int]:
    return [round_up(size, multiple), size // multiple * multiple]


def _closest(size: int, whole: int, options: Sequence[int]) -> int:
    return min([whole, *(n for n in options if 0 < n < whole)], key=lambda n: abs(n - size))


def for_block(ref: RefType, words: str, topology: Topology) -> str:
    if "divisible by" in words:
        rule = f"{tile_rule(ref, topology)}, and a block takes whole tiles or the whole axis."
    elif "rank 1 block" in words:
        rule = (
            f"A one-axis block of {ref.dtype} is the whole array, a multiple of "
            f"{SUBLANES * LANES}, or a power of two from {LANES * 32 // ref.bits} up."
        )
    else:
        return for_words(words, ref, topology)
    return (
        f"{rule} The nearest legal block shape to {ref.shape} in an array of {ref.array_shape} "
        f"is {nearest_legal_block(ref)}."
    )


def for_words(words: str, operand: RefType | None, topology: Topology) -> str:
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
        return (
            f"{tiles}, so a slice of axis {match[1]} must start at a multiple of {match[2]}. If it "
            f"always does, promise that with pl.ds(pl.multiple_of(start, {match[2]}), size). If "
            "not, move the aligned window around it and shift the values with pltpu.roll."
        )
    if re.search(r"aligned to til|[Ss]lice (shape|sizes?) along", words):
        return f"{tiles}, and a slice of a ref takes whole tiles. Pad the array or widen the slice."
    if re.search(r"shape cast|[Uu]nsupported reshape", words):
        return (
            f"{tiles}. A reshape is safe if it keeps the last axis, or if that axis is a multiple "
            f"of {LANES} before and after. Otherwise reshape outside the kernel."
        )
    for pattern, advice in _BY_WORDS:
        if re.search(pattern, words):
            return advice
    if operand and operand.bits < 32:
        return (
            f"{topology.generation.name} may lack this operation for {operand.dtype}. Cast to a "
            "32-bit type first, and back afterwards. lab.compile_for shows which chips accept it."
        )
    return (
        "Try the operation on 32-bit values whose last two axes are multiples of "
        f"{SUBLANES} and {LANES}, or move it out of the kernel."
    )
