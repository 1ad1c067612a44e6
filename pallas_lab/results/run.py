"""The result of running a function."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pallas_lab.errors import KernelError, PallasLabError
from pallas_lab.results.accuracy import basis_phrase
from pallas_lab.results.display import view_of
from pallas_lab.results.finding import Finding, Location
from pallas_lab.results.named_value import NamedValue
from pallas_lab.results.saving import Usual, Values, save
from pallas_lab.results.trace import Trace
from pallas_lab.text import plural, table_text, time_text

if TYPE_CHECKING:
    from pallas_lab.results.summary import Summary

_IDLE_LINES_SHOWN = 4


class Run:
    """Values, findings and a timeline. At the end of a cell it displays as the debugger.

    Attributes:
      name: The function's name.
      target: What ran it: `simulator`, `estimate`, `tpu` or `cpu`.
      topology: The name of the slice.
      outputs: A pytree of NumPy arrays from the simulator, or of `jax.Array`s from devices. None
        for an estimate, and if the function did not finish.
      findings: The likeliest cause first.
      never_ran: The lines of kernels that no core ran, and so that no check has seen.
      trace: The estimated timeline, or None if nothing was simulated.
      measured_seconds: Time on the devices, without compiling; the median if it was repeated.
      samples_seconds: Each of those measurements.
    """

    def __init__(
        self,
        name: str,
        target: str,
        topology: str,
        outputs: Any = None,
        findings: Sequence[Finding] = (),
        trace: Trace | None = None,
        *,
        finished: bool = True,
        samples_seconds: Sequence[float] = (),
        values: Values | None = None,
        live: bool = False,
        never_ran: Sequence[Location] = (),
        races_checked: bool = True,
        inspector: Any = None,
        witness_of: Usual | None = None,
    ) -> None:
        self.name, self.target, self.topology = name, target, topology
        self.outputs, self.findings, self.trace = outputs, list(findings), trace
        self.samples_seconds = list(samples_seconds)
        self.measured_seconds = float(np.median(samples_seconds)) if samples_seconds else None
        self._finished, self._values, self._live = finished, values, live
        self.never_ran, self._races_checked = tuple(never_ran), races_checked
        self._inspector = inspector
        self._witness_of = witness_of

    @property
    def ok(self) -> bool:
        """Whether there is no error finding, other than those that are allowed."""
        return not any(finding.fails for finding in self.findings)

    @property
    def estimated_seconds(self) -> float | None:
        """The time model's figure, or None if the function did not finish, and for a witness."""
        if self.trace is None or not self._finished or self._witness_of:
            return None
        return self.trace._catalog["totals"]["end_ns"] * 1e-9

    def raise_on_error(self) -> "Run":
        """Raises `KernelError` if there is an error finding; else returns the run."""
        if not self.ok:
            raise KernelError([f for f in self.findings if f.fails], self)
        return self

    def _timeline(self) -> Trace:
        if self.trace is None:
            raise PallasLabError("This run has no timeline: it ran on devices with check=False.")
        return self.trace

    def _replayed(self, wanted: str) -> Any:
        if self._inspector is None:
            reason = {
                "estimate": "An estimate computes no values",
                "simulator": "A saved run holds only the values at its findings",
            }.get(self.target, "This run was not simulated")
            raise PallasLabError(f"{reason}, so it has no {wanted}. Run lab.simulate for that.")
        return self._inspector

    def values(
        self,
        name: str,
        *,
        line: int | None = None,
        device: str | int | None = None,
        step: int | Sequence[int] | None = None,
    ) -> list[NamedValue]:
        """What a kernel's variable or ref held, core by core in program order.

        A variable is listed each time that it is assigned, and a ref after each line that writes
        it or waits for a DMA into it. A ref that no line writes is listed at each grid step.

        Args:
          name: As in the kernel's source, or in a helper's.
          line: Only after this line, which need not be one that changes it.
          device: Only on this one: a name such as `"x=2"`, or a position in the mesh.
          step: Only at these grid indices.
        """
        return self._replayed(f"values of {name}").values(name, line, device, step)

    def witness(self, finding: Finding) -> "Run":
        """A run in a legal order in which one of this run's races goes the other way."""
        if finding not in self.findings:
            raise PallasLabError("Pass one of this run's findings: run.witness(run.findings[0]).")
        return self._replayed("witness").witness(finding)

    def summary(self) -> "Summary":
        """Where the estimated time goes, what bounds it, and what might help."""
        from pallas_lab.results.summary import summarize

        if self._witness_of:
            raise PallasLabError("A witness's pauses are invented, so it has no estimated time.")
        return summarize(self._timeline(), self._finished)

    def plot(self, ax: Any = None, *, start_ns: float = 0, end_ns: float | None = None) -> Any:
        """The timeline as a matplotlib figure."""
        return self._view().timeline(ax, start_ns, end_ns)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the run for `lab.load`. The usual suffix is `.plrun`."""
        save(self, path)

    def to_perfetto(self, path: str | os.PathLike[str]) -> None:
        """Writes the timeline as JSON for ui.perfetto.dev."""
        from pallas_lab.results.perfetto import export

        export(self._timeline(), path)

    def _view(self) -> Any:
        return view_of(self)

    def widget(self, *panels: str) -> Any:
        """The debugger as an ipywidget, or only the panels named."""
        return self._view().only(panels).widget()

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the debugger as one file that works offline."""
        self._view().to_html(path)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self._view()._repr_mimebundle_(**options) if self.trace else None

    def headline(self) -> str:
        """One line: what ran where, the verdict and the time."""
        errors = sum(finding.fails for finding in self.findings)
        allowed = sum(finding.allowed for finding in self.findings)
        warnings = len(self.findings) - errors - allowed
        where = {
            "simulator": "simulated on",
            "estimate": "for",
            "tpu": "ran on the attached",
        }
        clean = {"simulator": "no errors", "estimate": "no races" if self._races_checked else ""}
        is_clean = not errors and not (allowed and self.target == "estimate")
        parts = [clean.get(self.target, "") if is_clean else plural(errors, "error") * bool(errors)]
        parts.append(f"{allowed:,} allowed" if allowed else "")
        parts.append(plural(warnings, "warning") if warnings else "")
        if self.measured_seconds is not None:
            parts.append(f"{time_text(self.measured_seconds)} measured")
        if self.estimated_seconds is not None:
            basis = basis_phrase(self._timeline()._catalog)
            parts.append(f"{time_text(self.estimated_seconds)} estimated ({basis})")
        if self.target == "estimate" and not self._races_checked:
            parts.append("races not looked for")
        if self.never_ran and self._finished:
            parts.append(f"{plural(len(self.never_ran), 'line')} never ran")
        place = where.get(self.target, "ran on CPU devices in place of")
        place = "replayed as a witness on" if self._witness_of else place
        return f"{self.name} {place} {self.topology}: {', '.join(filter(None, parts))}"

    def __repr__(self) -> str:
        parts = [self.headline(), *map(str, self.findings)]
        if self.never_ran and self._finished:
            rows = [("", place, place.source[:80]) for place in self.never_ran[:_IDLE_LINES_SHOWN]]
            more = "; run.never_ran has them all" * (len(self.never_ran) > len(rows))
            parts.append(
                f"Never ran with these arguments, so not checked{more}:\n{table_text(rows)}"
            )
        return "\n\n".join(parts)
