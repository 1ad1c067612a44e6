"""`CompileLog`: a live table of the compilations in this process."""

import collections
import dataclasses
import weakref
from typing import TYPE_CHECKING, Any

from IPython.core.getipython import get_ipython
from matplotlib.figure import Figure

from pallas_lab.compiler.monitor import Compilation, monitor
from pallas_lab.text import plural, table_text, time_text
from pallas_lab.views.captions import captioned
from pallas_lab.views.host import Output, Payload, View

if TYPE_CHECKING:
    import pandas as pd

    from pallas_lab.views.widget import ViewWidget

MAX_ENTRIES = 10_000
_ROWS_SHOWN = 200
_ROWS_PRINTED = 30
_STAGE_COLORS = {"trace": "#56b4e9", "lower": "#009e73", "compile": "#e69f00"}


class CompileLog(View):
    """Records from its creation until `stop()`. A display of it grows as functions compile.

    Attributes:
      entries: The latest 10,000 compilations, oldest first.
      recording: False once stopped.
    """

    kind = "compile-log"
    title = "Compilations"

    def __init__(self) -> None:
        self.entries: collections.deque[Compilation] = collections.deque(maxlen=MAX_ENTRIES)
        self.recording = True
        self._count = self._repeats = 0
        self._seconds = 0.0
        self._widgets: weakref.WeakSet[ViewWidget] = weakref.WeakSet()
        self._outputs: list[Output] = []
        self._stored_count = 0
        self._shell = get_ipython()
        monitor.subscribe(self._record)
        if self._shell is not None:
            self._shell.events.register("post_run_cell", self._after_cell)

    def stop(self) -> None:
        """Stops recording, and puts JAX's settings back once no log is left."""
        if not self.recording:
            return
        monitor.unsubscribe(self._record)
        if self._shell is not None:
            self._shell.events.unregister("post_run_cell", self._after_cell)
        self.recording = False
        self._push()
        self._store()

    def _ipython_display_(self) -> None:
        """Its widgets hold little, so they stay connected however many views follow."""
        self._outputs.append(Output(self))

    def _after_cell(self, _result: object) -> None:
        if self._stored_count != self._count:
            self._store()

    def _store(self) -> None:
        self._stored_count = self._count
        for output in self._outputs:
            output.store()

    def __enter__(self) -> "CompileLog":
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    @property
    def table(self) -> "pd.DataFrame":
        """One row a compilation."""
        import pandas as pd

        columns = [field.name for field in dataclasses.fields(Compilation)]
        return pd.DataFrame([_row(entry) for entry in list(self.entries)], columns=columns)

    def _record(self, entry: Compilation) -> None:
        self.entries.append(entry)
        self._count += 1
        self._repeats += entry.repeat
        self._seconds += entry.seconds
        self._push()

    def _push(self) -> None:
        for widget in list(self._widgets):
            if widget.comm is not None:
                widget.set_trait("history", self.state()["history"])

    def _widget(self, packed: bytes, state: dict[str, Any]) -> "ViewWidget":
        widget = super()._widget(packed, state)
        self._widgets.add(widget)
        return widget

    def _summary(self) -> str:
        counts = f"{plural(self._count, 'compilation')}, {self._repeats:,} repeated"
        return (
            f"{counts}, {time_text(self._seconds)} in all" if self._count else "No compilation yet"
        )

    def content(self) -> Payload:
        return Payload()

    def state(self) -> dict[str, Any]:
        rows = [_row(entry) for entry in list(self.entries)[-_ROWS_SHOWN:]]
        history = {"summary": self._summary(), "recording": self.recording, "count": self._count}
        return {"history": {**history, "rows": rows}, "repeats_only": False}

    def text(self) -> str:
        latest = list(self.entries)[-_ROWS_PRINTED:]
        if not latest:
            return self._summary()
        rows: list[tuple[object, ...]] = [("function", *_STAGE_COLORS, "called at", "why")]
        for entry in latest:
            reason = f"{entry.reason} (cached)" if entry.cached else entry.reason
            rows.append((entry.name, *map(time_text, _times(entry)), entry.location or "", reason))
        cut = f"; the last {len(latest)}:" if len(latest) < self._count else ""
        return f"{self._summary()}{cut}\n{table_text(rows, right=(1, 2, 3))}"

    def figure(self) -> Figure | None:
        latest = list(self.entries)[-_ROWS_PRINTED:]
        if not latest:
            return None
        figure = Figure(figsize=(8, 1.2 + 0.22 * len(latest)), layout="constrained")
        axes, rows = figure.subplots(), range(len(latest))
        for n, (stage, color) in enumerate(_STAGE_COLORS.items()):
            starts = [1e3 * sum(_times(entry)[:n]) for entry in latest]
            widths = [1e3 * _times(entry)[n] for entry in latest]
            axes.barh(rows, widths, left=starts, color=color, label=stage)
        names = [entry.name + " (again)" * entry.repeat for entry in latest]
        axes.set_yticks(rows, names, fontsize=8, parse_math=False)
        axes.invert_yaxis()
        axes.set_xlabel("milliseconds")
        axes.set_title(self._summary(), loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
        reasons = (f"{entry.name}: {entry.reason}" for entry in latest if entry.repeat)
        return captioned(figure, "\n".join(reasons))


def _times(entry: Compilation) -> tuple[float, float, float]:
    return entry.trace_seconds, entry.lower_seconds, entry.compile_seconds


def _row(entry: Compilation) -> dict[str, Any]:
    return {**vars(entry), "location": str(entry.location or "")}
