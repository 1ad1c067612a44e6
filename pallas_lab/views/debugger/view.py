"""What the debugger is given to draw, and what it may ask for."""

import functools
import linecache
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pallas_lab.errors import PallasLabError
from pallas_lab.results import trace
from pallas_lab.results.finding import file_label
from pallas_lab.results.run import Run
from pallas_lab.results.saving import finding_values
from pallas_lab.results.schema import SPAN_KINDS
from pallas_lab.results.summary import Summary
from pallas_lab.views.debugger import findings
from pallas_lab.views.debugger.listings import listings
from pallas_lab.views.debugger.outcomes import outcomes
from pallas_lab.views.debugger.values import Sampler, real
from pallas_lab.views.host import STORED_PACKED_BYTES, Payload, View

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PANELS = ("findings", "schedule", "semaphores", "source", "variables", "mesh", "memory")
MOST_ROWS = 2_000_000
"""Of all four tables together. A longer trace is cut to the part around the opening cursor."""

_VALUE_BYTES = 256 << 10  # Of the values at the findings, in a notebook. A file keeps them all.
_FEWEST_ROWS = 1000


class Debugger(View):
    kind = "debugger"

    def __init__(self, run: Run, panels: Sequence[str] = ()) -> None:
        for panel in panels:
            if panel not in PANELS:
                raise PallasLabError(
                    f"The debugger has no panel {panel!r}. It has: {', '.join(PANELS)}."
                )
        self._run, self._panels = run, tuple(panels)
        self._trace = run._timeline()
        self._sampler = Sampler(run._values) if run._values else None
        self._witnesses: dict[int, Debugger] = {}
        self.title = run.headline()

    def only(self, panels: Sequence[str]) -> "Debugger":
        """The same run with these panels, or with all of them if none is named."""
        return Debugger(self._run, panels)

    def text(self) -> str:
        return repr(self._run)

    def timeline(self, ax: Any, start_ns: float, end_ns: float | None) -> "Figure":
        from pallas_lab.views.timeline_figure import draw

        return draw(self._run, ax, start_ns, end_ns)

    def figure(self) -> "Figure":
        """The timeline above the findings, as a reader on GitHub sees no other form."""
        from pallas_lab.views.captions import captioned
        from pallas_lab.views.timeline_figure import mark

        figure = self._run.plot()
        if self._run.findings and len(moments := self._findings[0]["moments"]) == 2:
            mark(figure.axes[0], self._run, dict(zip("AB", moments, strict=True)))
        texts = [str(finding) for finding in self._run.findings]
        others = "\n".join("Also " + text.partition("\n")[0] for text in texts[1:])
        return captioned(figure, "\n\n".join([*texts[:1], others]).strip())

    def standalone(self) -> dict[str, Any]:
        return self._saved(self._content(MOST_ROWS, math.inf).pack(), complete=True)

    def state(self) -> dict[str, Any]:
        errors = (n for n, finding in enumerate(self._run.findings) if finding.fails)
        index = next(errors, None)
        if index is None:
            return {"cursor": 0.0, "selection": None, "window": None}
        selection = {"kind": "finding", "index": index}
        cursor = self._findings[index]["time_ns"] or 0.0
        return {"cursor": cursor, "selection": selection, "window": None}

    def content(self) -> Payload:
        return self._content(MOST_ROWS)

    def reduced_content(self) -> Payload:
        """As much of the time around the opening cursor as a notebook can store."""
        rows = min(self._row_count, STORED_PACKED_BYTES // 8)
        while True:
            content = self._content(rows)
            size_bytes = len(content.pack())
            if size_bytes <= STORED_PACKED_BYTES or rows <= _FEWEST_ROWS:
                return content
            rows = int(rows * 0.8 * STORED_PACKED_BYTES / size_bytes)

    def answer(self, request: Any) -> Payload:
        if (index := request.get("witness")) is not None:
            if index not in self._witnesses:
                witness = self._run.witness(self._run.findings[index])
                self._witnesses = {index: Debugger(witness, self._panels)}
            view = self._witnesses[index]
            if (inner := request.get("request")) is not None:
                return view.answer(inner)
            content = view.content()
            return Payload(content.data | {"state": view.state()}, content.arrays)
        if "picks" in request:
            return Payload(None, self._sampler.sample(request["picks"]) if self._sampler else {})
        if "time_ns" in (go := request.get("go", {})):
            go["event"] = findings.event_at(self._tables, go["lane"], go["time_ns"])
        return self._variables.answer(request)

    @functools.cached_property
    def _variables(self) -> Any:
        from pallas_lab.views.debugger.variables import Variables  # Saved runs open without JAX.

        return Variables(
            self._run._replayed("variables").stepper,
            [file["path"] for file in self._files],
            functools.partial(findings.event_time_ns, self._catalog, self._tables),
        )

    @functools.cached_property
    def _kernel_lines(self) -> list[tuple[str, int]]:
        inspector = self._run._inspector
        idle = [(place.file, place.line) for place in self._run.never_ran]
        return idle + (inspector.kernel_lines() if inspector else [])

    @functools.cached_property
    def _files(self) -> list[dict[str, str]]:
        """The trace's, and then those of helpers that only compute."""
        files = {file["path"]: file for file in self._catalog["files"]}
        for path, _ in self._kernel_lines if self._run._inspector else ():
            if path not in files:
                text = "".join(linecache.getlines(path))
                files[path] = {"path": path, "label": file_label(path), "text": text}
        return list(files.values())

    @functools.cached_property
    def _tables(self) -> dict[str, trace.Columns]:
        return self._trace._everything()[1]

    @property
    def _catalog(self) -> dict[str, Any]:
        return self._trace._everything()[0]

    @property
    def _row_count(self) -> int:
        return sum(len(table["lane"]) for table in self._tables.values())

    @functools.cached_property
    def _summary(self) -> Summary | None:
        return None if self._run._witness_of else self._run.summary()

    @functools.cached_property
    def _findings(self) -> list[dict[str, Any]]:
        """The run's own findings in their order, and then the advice of its summary."""
        own = self._run.findings
        # Advice on speed is noise beside an error, and is drawn from a run that went wrong.
        warnings = self._summary.warnings if self._summary and self._run.ok else []
        advice = [one for one in warnings if one not in own]
        return [findings.describe(one, self._catalog, self._tables) for one in (*own, *advice)]

    @functools.cached_property
    def _finding_values(self) -> dict[str, np.ndarray]:
        if self._panels and not {"findings", "source", "memory"} & set(self._panels):
            return {}
        return {
            f"values.{lane}.{event}": numbers
            for (lane, event), array in finding_values(self._run).items()
            if (numbers := real(array)) is not None
        }

    @functools.cached_property
    def _data(self) -> dict[str, Any]:
        run, catalog, summary = self._run, self._catalog, self._summary
        places = [frame for site in catalog["sites"] for frame in site["frames"][:1]]
        places += [(p["file"], p["line"]) for one in self._findings for p in one["places"]]
        numbers = {file["path"]: n for n, file in enumerate(self._files)}
        places += [(numbers[path], line) for path, line in self._kernel_lines if path in numbers]
        idle = [(numbers[one.file], one.line) for one in run.never_ran if one.file in numbers]
        return catalog | {
            "name": run.name,
            "target": run.target,
            "finished": run._finished,
            "measured_seconds": run.measured_seconds,
            "replays": run._live,
            "panels": self._panels,
            "lanes": _briefly_named(catalog["lanes"], self._tables["spans"]),
            "files": listings(self._files, places),
            "never_ran": idle,
            "outcomes": self._outcomes[0] if run._witness_of else None,
            "findings": self._findings,
            "verdict": summary.verdict if summary else "",
            "figures": summary.rows() if summary else [],
            "basis": summary.basis if summary else "",
            "span_kinds": SPAN_KINDS,
        }

    @functools.cached_property
    def _outcomes(self) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
        usual = self._run._witness_of
        return outcomes(usual and usual.outputs, self._run.outputs)

    def _content(self, most_rows: int, value_bytes: float = _VALUE_BYTES) -> Payload:
        tables, kept = self._tables, None
        if self._row_count > most_rows:
            tables, kept = _around(tables, self.state()["cursor"], most_rows)
        arrays = {
            f"{name}.{column}": values
            for name, table in tables.items()
            for column, values in table.items()
        }
        for name, values in self._finding_values.items():
            if values.nbytes <= value_bytes:
                arrays[name] = values
                value_bytes -= values.nbytes
        return Payload(self._data | {"kept_ns": kept}, arrays | self._outcomes[1])


def _briefly_named(lanes: list[dict[str, Any]], spans: trace.Columns) -> list[dict[str, Any]]:
    """As findings name them: by device or by core alone, where that tells them apart."""
    if len({lane["device"] for lane in lanes}) == 1:
        own = (lane["name"].removeprefix(lane["device_name"]).strip() for lane in lanes)
        return [lane | {"name": name or "core 0"} for lane, name in zip(lanes, own, strict=True)]
    if any(lanes[n]["index"] for n in np.unique(spans["lane"])):
        return lanes
    return [lane if lane["index"] else lane | {"name": lane["device_name"]} for lane in lanes]


def _around(
    tables: dict[str, trace.Columns], time_ns: float, most_rows: int
) -> tuple[dict[str, trace.Columns], list[float]]:
    """The rows nearest to a time, and the interval in which none is missing."""
    distances = {
        name: np.maximum(
            table["start_ns"] - time_ns, time_ns - table.get("end_ns", table["start_ns"])
        )
        for name, table in tables.items()
    }
    reach = max(0, np.partition(np.concatenate(list(distances.values())), most_rows)[most_rows])
    near = {
        name: {column: values[distances[name] < reach] for column, values in table.items()}
        for name, table in tables.items()
    }
    return near, [max(0.0, time_ns - reach), time_ns + reach]
