"""A compiled kernel as a matplotlib figure."""

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pallas_lab.compiler.bundles import UNITS
from pallas_lab.compiler.kernel import CompiledKernel
from pallas_lab.compiler.summaries import OWN_CODE, heaviest, short
from pallas_lab.text import size_text

_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#999999", "#56b4e9")
_LINES_SHOWN = 14
_BUFFERS_NAMED = 5


def draw(kernel: CompiledKernel, title: str) -> Figure:
    """Instructions per line, unit use over the bundles, and the VMEM budget."""
    if not kernel.bundles and not kernel.utilization:
        figure = Figure(figsize=(10, 1.9), layout="constrained")
        figure.suptitle(title, x=0.01, ha="left", fontsize=10, parse_math=False)
        _draw_memory(_plain(figure.subplots()), kernel)
        return figure
    heights = (0.6 + 0.2 * max(2, min(len(kernel.lines), _LINES_SHOWN)), 1.9, 0.55)
    figure = Figure(figsize=(10, sum(heights) + 1.7), layout="constrained")
    lines, units, memory = figure.subplots(3, 1, height_ratios=heights)
    figure.suptitle(title, x=0.01, ha="left", fontsize=11, parse_math=False)
    _draw_lines(_plain(lines), kernel)
    _draw_units(_plain(units), kernel)
    _draw_memory(_plain(memory), kernel)
    return figure


def _plain(axes: Axes) -> Axes:
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _absent(axes: Axes, reason: str) -> None:
    axes.set_axis_off()
    axes.text(0, 0.5, textwrap.fill(reason, 90), fontsize=8, color="#5f6873", parse_math=False)


def _draw_lines(axes: Axes, kernel: CompiledKernel) -> None:
    axes.set_title("Instructions per source line", loc="left", fontsize=9)
    if not kernel.lines:
        return _absent(axes, kernel.missing.get("bundles", "No instructions."))
    shown = heaviest(kernel, _LINES_SHOWN)
    left = np.zeros(len(shown))
    for unit, color in zip(UNITS, _COLORS, strict=True):
        widths = [count.by_unit[unit] for count in shown]
        axes.barh(range(len(shown)), widths, left=left, color=color, label=unit)
        left += widths
    labels = [
        f"{short(c.location.source, 42)}  {c.location.line:>4}" if c.location else f"({OWN_CODE})"
        for c in shown
    ]
    axes.set_yticks(range(len(shown)), labels, family="monospace", fontsize=7, parse_math=False)
    axes.set_xlim(0, 1.03 * left.max())
    axes.invert_yaxis()
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=7)


def _draw_units(axes: Axes, kernel: CompiledKernel) -> None:
    axes.set_title("Issue slots used (darker is fuller)", loc="left", fontsize=9)
    if (utilization := kernel.utilization) is None:
        return _absent(axes, kernel.missing["utilization"])
    axes.imshow(
        utilization.fractions.T, aspect="auto", cmap="Blues", vmin=0, vmax=1, interpolation="none"
    )
    labels = [f"{unit}  {share:4.0%}" for unit, share in utilization.mean.items()]
    axes.set_yticks(range(len(labels)), labels, family="monospace", fontsize=7)
    axes.set_xlabel("bundle", fontsize=8)


def _draw_memory(axes: Axes, kernel: CompiledKernel) -> None:
    used, limit = kernel.vmem_bytes, kernel.vmem_limit_bytes
    total = f"{size_text(kernel.buffer_bytes)} of buffers" if used is None else size_text(used)
    axes.set_title(f"VMEM: {total}, limit {size_text(limit)}", loc="left", fontsize=9)
    left = 0.0
    for n, buffer in enumerate(kernel.buffers):
        size = buffer.size_bytes / 2**20
        named = n < _BUFFERS_NAMED
        label = f"{buffer.name} {size_text(buffer.size_bytes)}".lstrip("_") if named else None
        axes.barh(0, size, left=left, color=_COLORS[n] if named else "#cccccc", label=label)
        left += size
    if used is not None:
        axes.barh(1, used / 2**20, color="#5f6873")
    axes.axvline(limit / 2**20, color="#d55e00")
    labels = ["buffers"] if used is None else ["buffers", "compiler's total"]
    axes.set_yticks(range(len(labels)), labels)
    axes.set_xlim(0, 1.03 * max(left, limit / 2**20, (used or 0) / 2**20))
    axes.invert_yaxis()
    axes.set_xlabel("MiB", fontsize=8)
    if kernel.buffers:
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=7)
