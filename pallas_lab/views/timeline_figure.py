"""A run's timeline as a matplotlib figure."""

from typing import Any

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter

from pallas_lab.results.run import Run
from pallas_lab.results.schema import SPAN_KINDS
from pallas_lab.text import time_text

_SPAN_COLORS = {
    "compute": "#0072b2",
    "dma wait": "#e69f00",
    "peer wait": "#f0d9a8",
    "collective": "#cc79a7",
    "delay": "#999999",
    "blocked": "#d55e00",
}
_DMA_COLORS = {"local DMA": "#56b4e9", "remote DMA": "#009e73"}
_MOST_LANES, _MOST_BARS, _MOST_ARROWS, _DMA_ROWS = 32, 4000, 400, 3


def _bars(
    axes: Any, starts: Any, ends: Any, tops: Any, height: float, color: str, span_ns: float
) -> None:
    if len(starts) > _MOST_BARS:  # Of the bars that start in one pixel, keep the longest.
        order = np.argsort(starts - ends)
        rows = np.rint(tops * 100).astype(np.int64)
        cells = (starts / span_ns * 1000).astype(np.int64) * (rows.max() + 1) + rows
        kept = order[np.unique(cells[order], return_index=True)[1]]
        starts, ends, tops = starts[kept], ends[kept], tops[kept]
    corners = [(starts, tops), (ends, tops), (ends, tops + height), (starts, tops + height)]
    gap = 0.3 if len(starts) < 300 else 0
    axes.add_collection(
        PolyCollection(
            list(np.transpose(corners, (2, 0, 1))),
            facecolors=color,
            edgecolors="white",
            linewidths=gap,
        )
    )


def _active_lanes(run: Run) -> list[int]:
    return np.unique(run._timeline()._table("spans")["lane"]).tolist() or [0]


def mark(axes: Any, run: Run, moments: dict[str, dict[str, Any]]) -> None:
    """Puts each letter at its moment's `lane` and `time_ns`, on axes that `draw` has filled."""
    shown = _active_lanes(run)[:_MOST_LANES]
    for letter, moment in moments.items():
        if moment["lane"] in shown:
            axes.text(
                moment["time_ns"],
                shown.index(moment["lane"]) + 0.25,
                letter,
                bbox={"boxstyle": "circle,pad=0.2", "color": "#c62828"},
                color="white",
                size=8,
                weight="bold",
                ha="center",
                va="center",
            )


def draw(run: Run, axes: Any = None, start_ns: float = 0, end_ns: float | None = None) -> Figure:
    """A lane for each core: its compute and stalls above, its DMAs below."""
    trace = run._timeline()
    spans, dmas, lanes = trace._table("spans"), trace._table("dmas"), trace._catalog["lanes"]
    active = _active_lanes(run)
    shown = active[:_MOST_LANES]
    row = np.full(len(lanes), -1.0)
    row[shown] = range(len(shown))
    if end_ns is None:
        end_ns = max(spans["end_ns"].max(initial=1), trace._catalog["totals"]["end_ns"])
    if axes is None:
        axes = Figure(
            figsize=(10, 1.3 + min(0.5 * len(shown) + 0.3, 7)), layout="constrained"
        ).subplots()
    legend = {}

    def visible(table: Any) -> Any:
        return (
            (row[table["lane"]] >= 0)
            & (table["end_ns"] >= start_ns)
            & (table["start_ns"] <= end_ns)
        )

    for kind, color in _SPAN_COLORS.items():
        if (rows := visible(spans) & (spans["kind"] == SPAN_KINDS.index(kind))).any():
            _bars(
                axes,
                spans["start_ns"][rows],
                spans["end_ns"][rows],
                row[spans["lane"][rows]] + 0.05,
                0.4,
                color,
                end_ns - start_ns,
            )
            legend[kind] = color
    remote = dmas["peer"] != dmas["lane"]
    turn = np.arange(len(remote)) - np.searchsorted(dmas["lane"], dmas["lane"])
    tops = row[dmas["lane"]] + 0.5 + 0.14 * (turn % _DMA_ROWS)
    for (label, color), kind_rows in zip(_DMA_COLORS.items(), (~remote, remote), strict=True):
        if (rows := visible(dmas) & kind_rows).any():
            _bars(
                axes,
                dmas["start_ns"][rows],
                dmas["sent_ns"][rows],
                tops[rows],
                0.12,
                color,
                end_ns - start_ns,
            )
            legend[label] = color
    arrows = np.flatnonzero(visible(dmas) & remote & (row[dmas["peer"]] >= 0))
    arrows = arrows[np.argsort(dmas["start_ns"][arrows], kind="stable")][:_MOST_ARROWS]
    if len(arrows):
        x, y = dmas["sent_ns"][arrows], tops[arrows] + 0.06
        across, down = dmas["end_ns"][arrows] - x, row[dmas["peer"][arrows]] + 0.25 - y
        style = {
            "angles": "xy",
            "scale_units": "xy",
            "scale": 1,
            "width": 0.001,
            "headwidth": 7,
            "headlength": 9,
            "headaxislength": 8,
        }
        axes.quiver(x, y, across, down, color="#333333", alpha=0.7, **style)
    axes.set(xlim=(start_ns, end_ns), ylim=(len(shown), 0))
    axes.set_yticks(
        np.arange(len(shown)) + 0.45, [lanes[n]["name"] for n in shown], parse_math=False
    )
    axes.xaxis.set_major_formatter(FuncFormatter(lambda ns, _: time_text(ns * 1e-9)))
    axes.tick_params(labelsize=8, left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    hidden = f"; the first {len(shown)} of {len(active)} cores" if len(active) > len(shown) else ""
    axes.set_xlabel(f"estimated time{hidden}", fontsize=8)
    axes.set_title(run.headline(), loc="left", fontsize=10, parse_math=False)
    handles = [Patch(color=color, label=label) for label, color in legend.items()]
    axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
    return axes.figure
