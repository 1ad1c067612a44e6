"""Turns the words of Pallas and of the compiler into findings on the author's lines."""

import dataclasses
import re
from collections.abc import Sequence

from pallas_lab.compiler import hints, vmem
from pallas_lab.compiler.dumps import scope_names
from pallas_lab.compiler.kernel import CompiledKernel
from pallas_lab.compiler.locations import Frame, frames_in
from pallas_lab.frontend.export.exporter import Refusal
from pallas_lab.frontend.export.kernel_sites import KernelSite, RefType
from pallas_lab.frontend.tracing.sources import is_authors
from pallas_lab.results.finding import Finding, Location
from pallas_lab.text import size_text
from pallas_lab.topology import Topology

_MAX_WORDS = 1500
_PREAMBLE = re.compile(
    r"^(?:[A-Z_]{4,}: )?(?:Mosaic failed to compile TPU kernel[^:]*: )?(?:E\d+: \w+:\s*)?"
    r"(?:Pallas encountered an internal verification error.*?Error details: )?"
)
_NOISE = re.compile(
    r"^at location: .*\n?| ?Please (?:file|report) (?:an issue|a bug) at:?\s+\S+"
    r"|\x1b\[[\d;]*m",  # JAX colours a jaxpr when it runs in a notebook.
    re.MULTILINE,
)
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
        if kernel.site and any(frames.intersection(op.frames[:1]) for op in kernel.site.operations):
            return kernel
    return kernels[0] if len(kernels) == 1 else None


def from_refusal(refusal: Refusal, sites: Sequence[KernelSite], topology: Topology) -> Finding:
    """A finding for what Pallas would not lower."""
    site = next((site for site in sites if site.name == refusal.kernel), None)
    operation, words = refusal.operation, refusal.words
    if site is None and (operation is None or re.search("callback|debug", operation.primitive)):
        return Finding(
            "unsupported",
            f"this function cannot be sent to the compiler\n{refusal.error_type}: {_cut(words)}",
            "Compile the part that calls the kernel, without host callbacks such as "
            "jax.pure_callback around it.",
            locations=tuple(_places(operation.frames[:1] if operation else (), "", None)),
        )
    if refusal.block:
        block = refusal.block
        hint = hints.for_block(block, words, topology)
        places = _places([block.frame] if block.frame else [], f"block {block.shape}", site)
        alike = (
            ref.name
            for ref in (site.refs if site else ())
            if dataclasses.replace(ref, name=block.name, role=block.role) == block
        )
        headline = f"the block shape {block.shape} of {next(alike, block.name)} is not allowed"
        # The rest describes the BlockSpec, which the finding points at, in Pallas's own terms.
        brief = words.partition(" Block spec for ")[0]
        finding = _finding(headline, brief, "Pallas", hint, places, site)
        return dataclasses.replace(finding, details={**finding.details, "compiler_message": words})
    frames = list(operation.frames) if operation else frames_in(refusal.cause)[:1]
    operand = next(iter(operation.operands), None) if operation else _operand_at(frames, site, "")
    places = _places(frames, operation.primitive if operation else "", site)
    hint = hints.for_words(words, operand, topology) if site else ""
    return _finding(_headline(words), words, "Pallas" if site else "JAX", hint, places, site)


def from_rejection(
    words: str, cause: str, kernel: CompiledKernel | None, topology: Topology
) -> Finding:
    """A finding for what libtpu would not compile, other than a VMEM overflow."""
    site = kernel.site if kernel else None
    frames = [frame for frame in frames_in(f"{words}\n{cause}") if is_authors(frame[0])][:1]
    match = re.search(r'loc\("(\w+):"', f"{words}\n{cause}")
    primitive = match[1] if match else ""
    places = _places(frames, primitive, site)
    if not frames and site and re.search(r"\bDMA|dma", words):
        copies = [
            op.frames[0] for op in site.operations if op.primitive == "dma_start" and op.frames
        ]
        notes = "a DMA; the compiler does not say which"
        places = [Location.at(*frame, notes) for frame in dict.fromkeys(copies)][:6] or places
    hint = hints.for_words(words, _operand_at(frames, site, primitive), topology)
    return _finding(_headline(words), words, "The compiler", hint, places, site)


def from_overflow(
    words: str, overflow: Overflow, kernel: CompiledKernel, capacity_bytes: int, topology: Topology
) -> Finding:
    """The compiler gives no line for an overflow, so this points at the biggest buffer."""
    buffers, chip = kernel.buffers, topology.generation.name
    declared = sum(buffer.size_bytes for buffer in buffers)
    needed = overflow.used_bytes if overflow.is_total else max(declared, overflow.used_bytes)
    table = vmem.budget_text(buffers, kernel.vmem_bytes, kernel.vmem_limit_bytes)
    places = _places([], "", kernel.site)
    advice = []
    if buffers:
        biggest = buffers[0]
        note = f"{biggest.name} is the biggest buffer, {size_text(biggest.size_bytes)}"
        if biggest.location:
            places.insert(0, dataclasses.replace(biggest.location, note=note))
        elif places:
            places[0] = dataclasses.replace(places[0], note=note)
        advice.append(f"Shrink {biggest.name} first.")
        if any(buffer.copies > 1 for buffer in buffers):
            advice.append(
                "The pipeline keeps two of each block, to copy one while using the other."
            )
    if declared <= kernel.vmem_limit_bytes:
        advice = [
            "The buffers fit, but the values that the kernel computes need VMEM too. Use smaller "
            "blocks, or work through a block in slices."
        ]
    if needed <= capacity_bytes:
        advice.append(
            f"Or raise the limit: pltpu.CompilerParams(vmem_limit_bytes={-(-needed // 2**20)} * "
            f"2**20) or more. A {chip} core has {size_text(capacity_bytes)}."
        )
    else:
        advice.append(f"No limit is enough: a {chip} core has {size_text(capacity_bytes)}.")
    headline = (
        f"{kernel.name} needs {size_text(needed)} of VMEM, and its limit is "
        f"{size_text(kernel.vmem_limit_bytes)}\n{table}\n"
    )
    # The middle of this message is the HLO instruction, which tells the author nothing.
    brief = re.sub(r" = .*?\}\. (?=Scoped allocation)", ". ", _clean(words)).split("\n")[0]
    brief = brief.partition(" It should not be possible")[0]
    finding = _finding(headline, brief, "The compiler", " ".join(advice), places, kernel.site)
    return dataclasses.replace(finding, details={**finding.details, "compiler_message": words})


def from_shapes(kernel: CompiledKernel, capacity_bytes: int, topology: Topology) -> Finding:
    """For a kernel that cannot fit in a core, and that the compiler was not left to finish."""
    overflow = Overflow(0, kernel.vmem_limit_bytes, is_total=False)
    finding = from_overflow("", overflow, kernel, capacity_bytes, topology)
    table = finding.message.rpartition("The compiler")[0]
    reason = "The compiler was stopped early, since these buffers alone cannot fit."
    return dataclasses.replace(finding, message=table + reason)


def _operand_at(frames: Sequence[Frame], site: KernelSite | None, primitive: str) -> RefType | None:
    on_line = [
        operation
        for operation in (site.operations if site and frames else ())
        if operation.frames[:1] == (frames[0],) and operation.operands
    ]
    on_line.sort(key=lambda operation: operation.primitive != primitive)
    return on_line[0].operands[0] if on_line else None


def _places(frames: Sequence[Frame], note: str, site: KernelSite | None) -> list[Location]:
    notes = {frame: "" if n else note for n, frame in enumerate(frames[:4])}
    if site and not notes and site.definition:
        notes[site.definition] = "the kernel"
    if site and site.frames:
        # The outermost frame is the author's own even when the kernel is a library's.
        notes.setdefault(site.frames[-1], f"calls {site.name}")
    return [Location.at(*frame, text) for frame, text in notes.items()]


def _clean(words: str) -> str:
    return re.sub(r"\n\s*\n", "\n", _NOISE.sub("", _PREAMBLE.sub("", words))).strip()


def _cut(text: str) -> str:
    return text if len(text) <= _MAX_WORDS else f"{text[:_MAX_WORDS]}…"


def _headline(words: str) -> str:
    first = re.split(r"(?<=\w\.) |\n", _clean(words), maxsplit=1)[0].rstrip(".")
    if len(first.split()) < 3:  # Some errors are only a type's name.
        return "this operation cannot be compiled"
    return first if len(first) <= 200 else f"{first[:200]}…"


def _finding(
    headline: str,
    words: str,
    speaker: str,
    hint: str,
    places: Sequence[Location],
    site: KernelSite | None,
) -> Finding:
    said = _cut(_clean(words))
    message = headline if said.rstrip(".") == headline else f"{headline}\n{speaker} says: {said}"
    details = {"compiler_message": words, "kernel": site.name if site else None}
    return Finding("compile-error", message, hint, locations=tuple(places), details=details)
