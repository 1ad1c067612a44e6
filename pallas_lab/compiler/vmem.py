"""The VMEM that a kernel's buffers need, worked out from their shapes."""

import dataclasses
import math
import re
from collections.abc import Sequence

from pallas_lab.frontend.export.kernel_sites import KernelSite, RefType
from pallas_lab.results.finding import Location
from pallas_lab.text import size_text, table_text
from pallas_lab.topology import Topology

LANES = 128
SUBLANES = 8

# Read from the overflow messages of libtpu 0.0.42 and 0.0.53.
_DEFAULT_LIMIT_MIB = {"v4": 16, "v5e": 16, "v5p": 16, "v6e": 32, "tpu7x": 32}


@dataclasses.dataclass(frozen=True)
class Buffer:
    """One ref in VMEM.

    Attributes:
      role: `input`, `output`, `scratch` or `scoped`.
      padded_shape: `shape`, rounded up to whole tiles.
      copies: 2 if the pipeline double-buffers it.
      size_bytes: Of all copies, with padding.
      location: Its BlockSpec or allocation, where known.
    """

    name: str
    role: str
    dtype: str
    shape: tuple[int, ...]
    padded_shape: tuple[int, ...]
    copies: int
    size_bytes: int
    location: Location | None


def padded(shape: Sequence[int], bits: int) -> tuple[int, ...]:
    """The last two axes fill tiles of 8 by 128. A short array gets a shorter tile."""
    packing = max(1, 32 // bits)
    if len(shape) < 2:
        return (round_up(math.prod(shape), LANES * packing),)
    *leading, rows, columns = shape
    tile_rows = max(packing, min(SUBLANES, 1 << (rows - 1).bit_length()))
    return (*leading, round_up(rows, tile_rows), round_up(columns, LANES))


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def buffers_of(site: KernelSite) -> tuple[Buffer, ...]:
    """Largest first."""
    buffers = [_buffer(ref) for ref in site.refs if ref.space == "vmem"]
    return tuple(sorted(buffers, key=lambda buffer: -buffer.size_bytes))


def exceeds(site: KernelSite, capacity_bytes: int) -> bool:
    """Whether the buffers that last the whole kernel outgrow a core."""
    return sum(b.size_bytes for b in buffers_of(site) if b.role != "scoped") > capacity_bytes


def _buffer(ref: RefType) -> Buffer:
    shape = padded(ref.shape, ref.bits)
    size = ref.copies * math.prod(shape) * ref.bits // 8
    location = Location.at(*ref.frame) if ref.frame else None
    return Buffer(ref.name, ref.role, ref.dtype, ref.shape, shape, ref.copies, size, location)


def limit_bytes(site: KernelSite | None, topology: Topology, libtpu_flags: str) -> int:
    if site is not None and site.vmem_limit_bytes:
        return site.vmem_limit_bytes
    if flags := re.findall(r"--xla_tpu_scoped_vmem_limit_kib=(\d+)", libtpu_flags):
        return int(flags[-1]) * 2**10
    return _DEFAULT_LIMIT_MIB[topology.generation.name] * 2**20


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
    totals = {
        "all buffers": sum(buffer.size_bytes for buffer in buffers),
        "compiler's total": used_bytes,
        "limit": limit,
    }
    rows += [(name, "", "", "", "", size_text(n)) for name, n in totals.items() if n is not None]
    return table_text(rows, right=(4, 5))
