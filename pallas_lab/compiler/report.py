"""`CompileReport`: the compiler's verdict on a function, and what it made of each kernel."""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pallas_lab.compiler import summaries
from pallas_lab.compiler.comparisons import ReportDiff
from pallas_lab.compiler.kernel import CompiledKernel
from pallas_lab.compiler.log import Log
from pallas_lab.errors import KernelError, PallasLabError
from pallas_lab.results.display import view_of
from pallas_lab.results.finding import Finding
from pallas_lab.text import plural
from pallas_lab.topology import Topology

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(repr=False, eq=False)
class CompileReport:
    """The result of `lab.compile` or `lab.lint`. In a notebook it displays as the explorer.

    Attributes:
      name: The function's.
      topology: What it was compiled for.
      findings: Why it was rejected or may be, or why it was not checked.
      log: Tracing, lowering and compiling, with durations, cache hits and warnings.
      kernels: Each distinct kernel, in order of first appearance.
      checked: Whether libtpu gave a verdict.
    """

    name: str
    topology: Topology
    findings: list[Finding]
    log: Log
    kernels: list[CompiledKernel]
    checked: bool

    @property
    def ok(self) -> bool:
        """Whether there is no error. From `lab.compile`, that the TPU compiler accepted it."""
        return not any(finding.fails for finding in self.findings)

    @property
    def verdict(self) -> str:
        """`compiles`, `rejected` or `not checked`; from `lab.lint`, `lowers` for `compiles`."""
        if self.checked:
            return "compiles" if self.ok else "rejected"
        if any(f.severity == "error" and "kernel" in f.details for f in self.findings):
            return "rejected"
        is_whole = all(finding.kind == "compile-error" for finding in self.findings)
        return "lowers" if self.ok and is_whole else "not checked"

    @property
    def headline(self) -> str:
        """The verdict, and what it leaves open."""
        parts = [self.verdict]
        if self.verdict == "lowers" and self.findings:
            parts = [f"lowers, with {plural(len(self.findings), 'warning')}"]
        if self.ok and not self.kernels:
            parts[0] += ", and calls no Pallas kernel"
        elif self.verdict == "lowers":
            fullest = max(self.kernels, key=lambda k: k.buffer_bytes / k.vmem_limit_bytes)
            parts += [summaries.budget_phrase(fullest), "temporaries and layouts not checked"]
        return "; ".join(parts)

    def raise_on_error(self) -> "CompileReport":
        """Raises `KernelError` unless `ok`, and otherwise returns this report."""
        if not self.ok:
            raise KernelError([f for f in self.findings if f.fails], self)
        return self

    def kernel_for(self, body: Any) -> CompiledKernel | None:
        """The kernel of a call in the traced function, given the jaxpr that the call holds."""
        return next((k for k in self.kernels if k.site and k.site.has_body(body)), None)

    def diff(self, other: "CompileReport") -> ReportDiff:
        """What changes from this version of the kernels to `other`."""
        if not isinstance(other, CompileReport):
            raise PallasLabError(
                f"diff takes another result of lab.compile, not a {type(other).__name__}."
            )
        return ReportDiff(self, other)

    def plot(self, kernel: int | str = 0) -> "Figure":
        """One kernel's instructions per line, unit use and VMEM, as a matplotlib figure."""
        return self._view().figure_of(self._kernel(kernel))

    def widget(self, **state: Any) -> Any:
        """The explorer as an ipywidget, with the traits `kernel`, `stage`, `line` and `diff`."""
        return self._view().widget(**state)

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Writes the explorer as one page that needs no kernel."""
        return self._view(standalone=True).to_html(path)

    def _kernel(self, which: int | str) -> CompiledKernel:
        for n, kernel in enumerate(self.kernels):
            if which in (n, kernel.name):
                return kernel
        known = ", ".join(kernel.name for kernel in self.kernels) or "none"
        raise PallasLabError(f"The report has no kernel {which!r}. It has: {known}.")

    def _view(self, *, standalone: bool = False) -> Any:
        return view_of(self, standalone=standalone)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return self._view()._repr_mimebundle_(**options)

    def __repr__(self) -> str:
        kernels = [summaries.kernel_text(k) for k in self.kernels if self.ok and self.checked]
        if not self.checked and self.verdict != "rejected":
            kernels = [summaries.buffers_text(kernel) for kernel in self.kernels if kernel.buffers]
        title = f"{self.name} for {self.topology.name}: {self.headline}"
        return "\n\n".join([title, *map(str, self.findings), *kernels, repr(self.log)])
