"""A compiled kernel as text."""

import textwrap
from collections.abc import Sequence

from pallas_lab.compiler.bundles import UNITS
from pallas_lab.compiler.kernel import CompiledKernel, LineCount
from pallas_lab.linter.kernel_buffers import budget_text
from pallas_lab.text import plural, size_text, table_text

OWN_CODE = "grid loop, DMAs and other compiler code"
_LINES_SHOWN = 15
_SOURCE_WIDTH = 60


def heaviest(kernel: CompiledKernel, most: int) -> list[LineCount]:
    """The lines with the most instructions, in source order."""
    kept = sorted(kernel.lines, key=lambda count: -count.instructions)[:most]
    return [count for count in kernel.lines if any(count is other for other in kept)]


def short(source: str, width: int = _SOURCE_WIDTH) -> str:
    return source if len(source) <= width else f"{source[: width - 1]}…"


def budget_phrase(kernel: CompiledKernel) -> str:
    """`buffers take 4 of 32 MiB`."""
    used, limit = size_text(kernel.buffer_bytes), size_text(kernel.vmem_limit_bytes)
    return f"buffers take {used.removesuffix(limit[limit.index(' ') :])} of {limit}"


def buffers_text(kernel: CompiledKernel) -> str:
    table = budget_text(kernel.buffers, kernel.vmem_bytes, kernel.vmem_limit_bytes)
    return f"{kernel.name}:\n{textwrap.indent(table, '  ')}"


def kernel_text(kernel: CompiledKernel) -> str:
    facts = []
    if kernel.bundles:
        facts += [
            plural(len(kernel.bundles), "bundle"),
            plural(kernel.instructions, "instruction"),
            plural(kernel.spills, "spill"),
        ]
    if kernel.vmem_bytes is not None:
        facts.append(f"VMEM {size_text(kernel.vmem_bytes)} of {size_text(kernel.vmem_limit_bytes)}")
    parts = [f"{kernel.name}: {', '.join(facts) or 'no machine code'}"]
    if kernel.lines:
        parts.append(_lines_text(kernel))
    if kernel.utilization:
        busy = (f"{unit} {share:.0%}" for unit, share in kernel.utilization.mean.items() if share)
        parts.append(f"  Slots used: {', '.join(busy)}")
    parts += [f"  {reason}" for reason in dict.fromkeys(kernel.missing.values())]
    return "\n".join(parts)


def _lines_text(kernel: CompiledKernel) -> str:
    shown = heaviest(kernel, _LINES_SHOWN)
    rows: list[Sequence[object]] = [("", "line", "total", *UNITS, "spills", "")]
    for count in shown:
        numbers = (count.instructions, *count.by_unit.values(), count.spills)
        source = short(count.location.source) if count.location else f"({OWN_CODE})"
        rows.append(("", count.location or "", *(f"{n:,}" if n else "" for n in numbers), source))
    text = table_text(rows, right=range(2, len(UNITS) + 4))
    if hidden := len(kernel.lines) - len(shown):
        text += f"\n  and {plural(hidden, 'lighter line')}"
    return text
