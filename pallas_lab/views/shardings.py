"""The view of a function's `Shardings`: a table, and the placement of the chosen row."""

from typing import Any

from matplotlib.figure import Figure

from pallas_lab.sharding import collective_rows
from pallas_lab.sharding.function_shardings import COLUMNS, Shardings
from pallas_lab.sharding.placement import Placement
from pallas_lab.text import table_text
from pallas_lab.timing.collective_costs import CollectiveCosts
from pallas_lab.views.captions import captioned
from pallas_lab.views.chip_sheet import chips_data
from pallas_lab.views.host import Payload, View
from pallas_lab.views.placement_view import placed_data

_ROWS_SHOWN = 2000
_ROWS_DRAWN = 30


class ShardingsView(View):
    kind = "shardings"

    def __init__(self, shardings: Shardings) -> None:
        self._shardings, self.title = shardings, shardings.headline()
        self._shown = shardings.notable(_ROWS_SHOWN)
        self._collectives = shardings.communication[:_ROWS_SHOWN]

    def state(self) -> dict[str, Any]:
        """A row of each table: at first the largest reshard, and the slowest collective."""
        sizes = [value.received_bytes for value in self._shown]
        times = [one.estimated_seconds or 0 for one in self._collectives]
        return {
            "selection": sizes.index(max(sizes)) if sizes else None,
            "collective": times.index(max(times)) if times else None,
        }

    def content(self) -> Payload:
        numbers: dict[Placement, int] = {}
        rows = [
            {
                "cells": value.cells(),
                "source": value.location.source if value.location else "",
                "notable": value.is_notable,
                "placed": value.placement and numbers.setdefault(value.placement, len(numbers)),
                "from": value.arrives_from and str(value.arrives_from.assignment),
            }
            for value in self._shown
        ]
        hidden = len(self._shardings) - len(rows)
        hidden += len(self._shardings.communication) - len(self._collectives)
        costs = CollectiveCosts(self._shardings.topology)
        patterns: dict[tuple[object, ...], int] = {}
        drawn: list[dict[str, Any]] = []
        moves = []
        for one in self._collectives:
            key = (one.is_pairwise, *map(tuple, one.groups))
            if patterns.setdefault(key, len(drawn)) == len(drawn):
                drawn.append(
                    {"groups": one.groups, "pairs": one.is_pairwise, "links": one.links(costs)}
                )
            source = one.location.source if one.location else ""
            moves.append({"cells": one.cells(), "source": source, "pattern": patterns[key]})
        return Payload(
            {
                "headline": self.title + (f"; {hidden:,} are not listed" if hidden else ""),
                "caveat": self._shardings.caveat(),
                "columns": COLUMNS,
                "rows": rows,
                "placements": list(map(placed_data, numbers)),
                "communication": {
                    "columns": collective_rows.COLUMNS,
                    "rows": moves,
                    "patterns": drawn,
                    "note": self._shardings.communication_note(),
                },
                "slices": chips_data(self._shardings.topology),
            }
        )

    def text(self) -> str:
        return repr(self._shardings)

    def figure(self) -> Figure:
        values = self._shardings.notable(_ROWS_DRAWN)
        figure = Figure(figsize=(9, 1.3 + 0.22 * len(values)), layout="constrained")
        held, received = figure.subplots(1, 2, sharey=True)
        sizes = [value.placement.bytes_per_device if value.placement else 0 for value in values]
        columns = (
            (held, sizes, 4, "#0072b2"),
            (received, [value.received_bytes for value in values], 5, "#e69f00"),
        )
        for axes, amounts, column, color in columns:
            bars = axes.barh(range(len(values)), amounts, color=color)
            axes.bar_label(bars, [value.cells()[column] for value in values], size=7, padding=2)
            axes.set(xticks=[], xlim=(0, 1.35 * max([1, *amounts])), frame_on=False)
            axes.set_title(COLUMNS[column], loc="left", size=8)
            axes.tick_params(length=0)
        labels = [
            "  ".join(cell[:40] for cell in (*value.cells()[:3], value.cells()[6]))
            for value in values
        ]
        held.set_yticks(range(len(values)), labels, size=7, parse_math=False)
        held.invert_yaxis()
        figure.suptitle(self.title, x=0.01, ha="left", size=9, parse_math=False)
        moves = [one.cells() for one in self._collectives]
        listed = table_text([collective_rows.COLUMNS, *moves], right=(2, 3, 4)) if moves else ""
        return captioned(figure, f"{listed}\n{self._shardings.communication_note()}".strip())
