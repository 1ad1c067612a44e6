"""Turns the compiler's words into findings on the author's lines."""

import dataclasses
import re
from collections.abc import Sequence

from pallas_lab.compiler.dumps import scope_names
from pallas_lab.compiler.kernel import CompiledKernel
from pallas_lab.frontend.export.mlir_locations import frames_in
from pallas_lab.frontend.tracing.sources import is_authors
from pallas_lab.linter import budgets, hints
from pallas_lab.linter.compiler_words import clean, headline_of, operand_at, places_in, quoting
from pallas_lab.linter.kernel_buffers import budget_text
from pallas_lab.results.finding import Finding, Location
from pallas_lab.text import size_text
from pallas_lab.topology import Topology

_SIZE = r"([\d.]+)([BKMG]?)"
_OVERFLOWS = (
    re.compile(rf"memory space vmem.*?size {_SIZE} and limit {_SIZE}", re.DOTALL),
    re.compile(rf"Used {_SIZE} of {_SIZE} vmem"),
    re.compile(r"\(size=(\d+)()\) would exceed memory \(size=(\d+)()\).*space=vmem"),
)


@dataclasses.dataclass(frozen=True)
class Overflow:
    """The compiler's figures for a kernel that does not fit in VMEM.

    Attributes:
      is_total: Whether `used_bytes` is all that it needs, or just one oversized buffer.
    """

    used_bytes: int
    limit_bytes: int
    is_total: bool


def overflow_in(words: str) -> Overflow | None:
    for pattern in _OVERFLOWS:
        if match := pattern.search(words):
            used, limit = (
                round(float(match[n]) * 1024 ** "BKMG".index(match[n + 1] or "B")) for n in (1, 3)
            )
            return Overflow(used, limit, pattern is not _OVERFLOWS[-1])
    return None


def blamed_kernel(words: str, kernels: Sequence[CompiledKernel]) -> CompiledKernel | None:
    """The kernel that the compiler names, else the one on its line, else the only one."""
    named = re.findall(r"(?:module name `|stack for %?|XLA label: %?|\] :: |hlo: )(\w+)", words)
    frames = set(frames_in(words))
    for kernel in kernels:
        if kernel.name in (*named, *scope_names(words)):
            return kernel
    for kernel in kernels:
        if kernel.site and any(frames.intersection(op.frames[:1]) for op in kernel.site.ops):
            return kernel
    return kernels[0] if len(kernels) == 1 else None


def from_rejection(
    words: str, cause: str, kernel: CompiledKernel | None, topology: Topology
) -> Finding:
    """A finding for what libtpu would not compile, other than a VMEM overflow."""
    site = kernel.site if kernel else None
    frames = [frame for frame in frames_in(f"{words}\n{cause}") if is_authors(frame[0])][:1]
    match = re.search(r'loc\("(\w+):"', f"{words}\n{cause}")
    primitive = match[1] if match else ""
    places = places_in(site, frames, primitive)
    if not frames and site and re.search(r"\bDMA|dma", words):
        copies = [op.frames[0] for op in site.ops if op.name == "dma_start" and op.frames]
        notes = "a DMA; the compiler does not say which"
        places = [Location.at(*frame, notes) for frame in dict.fromkeys(copies)][:6] or places
    hint = hints.for_words(words, operand_at(site, frames, primitive), topology)
    return quoting(headline_of(words), words, "The compiler", hint, places, site)


def from_overflow(
    words: str, overflow: Overflow, kernel: CompiledKernel, topology: Topology
) -> Finding:
    """The compiler gives no line for an overflow, so this points at the biggest buffer."""
    buffers, site, limit = kernel.buffers, kernel.site, kernel.vmem_limit_bytes
    needed = overflow.used_bytes
    if not overflow.is_total:
        needed = max(kernel.buffer_bytes, needed)
    frames, note = budgets.biggest_buffer(buffers) if buffers else ([], "")
    headline = (
        f"{kernel.name} needs {size_text(needed)} of VMEM, and its limit is {size_text(limit)}\n"
        f"{budget_text(buffers, kernel.vmem_bytes, limit)}\n"
    )
    # The middle of this message is the HLO instruction, which tells the author nothing.
    brief = re.sub(r" = .*?\}\. (?=Scoped allocation)", ". ", clean(words)).split("\n")[0]
    brief = brief.partition(" It should not be possible")[0]
    hint, places = (
        budgets.vmem_hint(buffers, needed, limit, topology),
        places_in(site, frames, note),
    )
    return quoting(headline, words, "The compiler", hint, places, site, brief)
