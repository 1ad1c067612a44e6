"""`lab.compare`: two runs side by side."""

from typing import Any

from pallas_lab.errors import PallasLabError
from pallas_lab.results.display import Pictured
from pallas_lab.results.run import Run
from pallas_lab.text import table_text


class Comparison(Pictured):
    """Attributes:
    before, after: The runs.
    speedup: The ratio of their estimated times, or None if one did not finish.
    """

    def __init__(self, before: Run, after: Run, names: tuple[str, str]) -> None:
        self.before, self.after, self._names = before, after, names
        self._summaries = before.summary(), after.summary()
        first, second = before.estimated_seconds, after.estimated_seconds
        self.speedup = first / second if first and second else None

    def plot(self) -> Any:
        """Both timelines, on one time axis."""
        from matplotlib.figure import Figure

        runs = self.before, self.after
        heights = [min(1 + 0.4 * len(run._timeline()._catalog["lanes"]), 5) for run in runs]
        figure = Figure(figsize=(10, sum(heights) + 0.8), layout="constrained")
        end_ns = 1.01e9 * max(
            1e-9, *(r._timeline()._catalog["totals"]["end_ns"] * 1e-9 for r in runs)
        )
        for run, name, axes in zip(
            runs, self._names, figure.subplots(2, height_ratios=heights), strict=True
        ):
            run.plot(axes, end_ns=end_ns)
            axes.set_title(f"{name}: {run.headline()}", loc="left", fontsize=10, parse_math=False)
        return figure

    def widget(self) -> Any:
        """Both DMA schedules, with one time cursor."""
        from pallas_lab.views.linked import LinkedViews  # ipywidgets is slow to import.

        panels = [run.widget("schedule") for run in (self.before, self.after)]
        return LinkedViews(list(zip(self._names, panels, strict=True)), "cursor")

    def __repr__(self) -> str:
        first, second = (
            dict(summary.rows()) | {"Bound by": summary.bound or "-"} for summary in self._summaries
        )
        rows = [(label, first.get(label, "-"), second.get(label, "-")) for label in first | second]
        verdict = "One of the runs did not finish."
        if self.speedup:
            ratio = (
                f"{self.speedup:.2f} times faster"
                if self.speedup >= 1
                else f"{1 / self.speedup:.2f} times slower"
            )
            verdict = f"{self._names[1]} is an estimated {ratio} than {self._names[0]}."
        bases = dict.fromkeys(summary.basis for summary in self._summaries)
        return "\n\n".join([verdict, table_text([("", *self._names), *rows]), *bases])


def compare(before: Run, after: Run, *, names: tuple[str, str] = ("before", "after")) -> Comparison:
    """Two runs' summaries and timelines, side by side."""
    if not (isinstance(before, Run) and isinstance(after, Run)):
        raise PallasLabError("compare takes two results of lab.simulate, lab.estimate or lab.run.")
    return Comparison(before, after, names)
