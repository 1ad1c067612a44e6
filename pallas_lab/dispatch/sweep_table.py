"""The result of `lab.sweep`, as a table, as text and as a figure."""

import math
from typing import Any, NamedTuple

import pandas as pd

from pallas_lab.results.display import Pictured
from pallas_lab.text import plural, table_text, time_text

COLUMNS = ("estimated_seconds", "bound", "status", "reason")
_ROWS_SHOWN = 20
_REASON_WIDTH = 120
Configuration = dict[str, Any]


class _Row(NamedTuple):
    values: Configuration
    estimated_seconds: float = math.nan
    bound: str = ""
    status: str = "not run"
    reason: str = ""
    checks: str = ""
    basis: str = ""

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.values.items())


class Sweep(Pictured):
    """Attributes:
    table: A row for each configuration, fastest first: its values, `estimated_seconds`, `bound`,
      `status` (`ok`, `rejected`, `faulty`, `failed` or `not run`), the `reason` if it is not ok or
      else its first warning, and the `checks` that it had.
    best: The fastest configuration as keyword arguments, or None if none is ok.
    interrupted: Whether an interrupt left some configurations not run.
    """

    def __init__(
        self,
        configurations: list[Configuration],
        outcomes: dict[int, Configuration],
        interrupted: bool,
    ) -> None:
        rows = [_Row(values, **outcomes.get(n, {})) for n, values in enumerate(configurations)]
        self._good = sorted(
            (r for r in rows if r.status == "ok"), key=lambda r: r.estimated_seconds
        )
        self._bad = [row for row in rows if row.status != "ok"]
        # Version 0.1 allowed a parameter of this name.
        checks = "checks_" if "checks" in configurations[0] else "checks"
        self.table = pd.DataFrame(
            row.values | {name: getattr(row, name) for name in COLUMNS} | {checks: row.checks}
            for row in self._good + self._bad
        )
        self.best = self._good[0].values if self._good else None
        self.interrupted = interrupted

    def plot(self) -> Any:
        """The fastest configurations as bars."""
        from matplotlib.figure import Figure

        rows = self._good[:_ROWS_SHOWN]
        figure = Figure(figsize=(8, 0.9 + 0.25 * len(rows)), layout="constrained")
        if not rows:
            figure.text(0.01, 0.5, f"No configuration is ok: {self._counts()}.", va="center")
            return figure
        axes = figure.subplots()
        widths = [row.estimated_seconds * 1e6 for row in rows]
        notes = [f"{time_text(row.estimated_seconds)}, {row.bound}" for row in rows]
        axes.bar_label(
            axes.barh(range(len(rows)), widths, color="#0072b2"), notes, padding=3, fontsize=8
        )
        axes.set_yticks(range(len(rows)), [row.label for row in rows], parse_math=False)
        if len(rows) < len(self._good):
            axes.set_title(
                f"The fastest {len(rows)} of {len(self._good):,}", loc="left", fontsize=9
            )
        axes.set_xlabel("estimated time, µs", fontsize=8)
        axes.margins(x=0.2)
        axes.invert_yaxis()
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        return figure

    def _ipython_display_(self) -> None:
        from IPython.display import display

        if self._good:
            super()._ipython_display_()
        else:
            display({"text/plain": repr(self)}, raw=True)

    def _counts(self) -> str:
        counts = self.table["status"].value_counts()
        return ", ".join(f"{count:,} {status}" for status, count in counts.items())

    def __repr__(self) -> str:
        rows = [
            (
                row.label,
                time_text(row.estimated_seconds) if row.status == "ok" else row.status,
                row.checks or "none",
                "; ".join(
                    filter(
                        None, [row.bound and f"bound by {row.bound}", row.reason[:_REASON_WIDTH]]
                    )
                ),
            )
            for row in self._good[:_ROWS_SHOWN] + self._bad[:_ROWS_SHOWN]
        ]
        lines = [
            f"{plural(len(self.table), 'configuration')}: {self._counts()}"
            f"{' (interrupted)' * self.interrupted}.",
            "",
            table_text([("", "time", "checks", ""), *rows], right=[1]),
        ]
        if hidden := len(self.table) - len(rows):
            lines.append(f"and {plural(hidden, 'more row')} in .table")
        lines += dict.fromkeys(row.basis for row in self._good)
        if any("lint" in row.checks for row in self._good):
            lines.append(
                "Lint does not see temporaries or layouts, so the compiler may yet refuse."
            )
        return "\n".join(lines)
