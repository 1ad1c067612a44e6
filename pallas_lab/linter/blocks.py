"""Which block shapes the pipeline can copy, and the nearest one that it can."""

from collections.abc import Iterator, Sequence

from pallas_lab.frontend.export.refusals import ALLOWS_SHORT_BLOCKS
from pallas_lab.linter.hints import tile_rule
from pallas_lab.linter.problems import Problem, Subject, stored_bits, tensor_blocks
from pallas_lab.program.ir import Operand, Tiling
from pallas_lab.topology.tiling import LANES, SUBLANES, array_tile, packing, round_up


def _short_sizes(operand: Operand, rank: int) -> list[int]:
    """The legal sizes below a whole tile: of the only axis, or else of the last but one."""
    least = packing(stored_bits(operand.ref))
    if rank == 1:
        return [LANES * n for n in (1, 2, 4) if n >= least]
    is_retiled = ALLOWS_SHORT_BLOCKS and operand.ref.space == "vmem"
    return [n for n in (1, 2, 4) if n >= least and is_retiled]


def _closest(size: int, whole: int, multiple: int, short: Sequence[int] = ()) -> int:
    if size == whole or size % multiple == 0:
        return size
    options = (round_up(size, multiple), size // multiple * multiple, *short)
    return min([whole, *(n for n in options if 0 < n < whole)], key=lambda n: abs(n - size))


def nearest_legal_block(operand: Operand, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The closest block shape that this JAX accepts; the shape itself if it is legal."""
    whole, short = operand.array.shape, _short_sizes(operand, len(shape))
    if len(shape) == 1:
        return (_closest(shape[0], whole[0], SUBLANES * LANES, short),)
    *leading, rows, columns = shape
    return (
        *leading,
        _closest(rows, whole[-2], SUBLANES, short),
        _closest(columns, whole[-1], LANES),
    )


def _blocked(subject: Subject) -> Iterator[tuple[Operand, Tiling]]:
    for operand in subject.kernel.operands if tensor_blocks(subject.kernel) else ():
        if operand.tiling and operand.tiling.sizes and not operand.tiling.whole:
            yield operand, operand.tiling


def check_block_shapes(subject: Subject) -> Iterator[Problem]:
    """Pallas lowering has the same rule, but stops at the first block."""
    seen = set()
    for operand, tiling in _blocked(subject):
        shape, ref = tiling.sizes, operand.ref
        nearest = nearest_legal_block(operand, shape)
        if nearest == shape or (tiling.frames, shape) in seen:
            continue
        seen.add((tiling.frames, shape))
        short = " or ".join(", ".join(map(str, _short_sizes(operand, len(shape)))).rsplit(", ", 1))
        if len(shape) == 1:
            rule = (
                f"A one-axis block of {ref.dtype} is the whole array, "
                f"{f'{short} long, ' if short else ''}or a multiple of {SUBLANES * LANES}."
            )
        else:
            rule = (
                f"{tile_rule(ref, subject.topology)}, and a block takes whole tiles or the whole "
                f"axis.{f' It may also have {short} rows.' if short else ''}"
            )
        hint = (
            f"{rule} The nearest legal block shape to {shape} in an array of "
            f"{operand.array.shape} is {nearest}."
        )
        message = f"the block shape {shape} of {ref.name} is not allowed"
        yield Problem("block-shape", True, message, hint, tiling.frames, f"block {shape}")


def check_tall_tiles(subject: Subject) -> Iterator[Problem]:
    """Lowering asks for 8 rows, but the array that XLA hands over may have taller tiles."""
    tall_from_bits = 8 if subject.is_before("tpu7x") else 16
    for operand, tiling in _blocked(subject):
        shape, whole, ref = tiling.sizes, operand.array.shape, operand.ref
        if len(shape) < 2 or ref.space != "vmem" or shape[-2] % SUBLANES:
            continue
        rows = array_tile(whole, stored_bits(ref), tall_from_bits=tall_from_bits)[0]
        if shape[-2] != whole[-2] and shape[-2] % rows:
            message = (
                f"the block shape {shape} of {ref.name} may not fit the array's tiles, which "
                f"have {rows} rows for {ref.dtype} on {subject.chip}"
            )
            hint = f"Give the block {round_up(shape[-2], rows)} rows."
            yield Problem("tall-tile", False, message, hint, tiling.frames, f"block {shape}")
