"""Compile reports side by side: two versions of a kernel, or one kernel on several chips."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from pallas_lab.compiler.bundles import UNITS
from pallas_lab.compiler.kernel import CompiledKernel
from pallas_lab.compiler.summaries import OWN_CODE, short
from pallas_lab.errors import PallasLabError
from pallas_lab.results.finding import Finding
from pallas_lab.text import size_text, table_text
from pallas_lab.topology import Topology, resolve

if TYPE_CHECKING:
    import pandas as pd

_SIZES = ("vmem_bytes", "vmem_limit_bytes", "buffer_bytes")
_MEASURES = ("bundles", "instructions", *UNITS, "spills", *_SIZES)


class Report(Protocol):
    """What is compared of a `CompileReport`."""

    name: str
    topology: Topology
    findings: list[Finding]
    kernels: list[CompiledKernel]

    @property
    def ok(self) -> bool: ...

    @property
    def verdict(self) -> str: ...


Reported = TypeVar("Reported", bound=Report)


def measures(kernel: CompiledKernel | None) -> dict[str, int | None]:
    """A kernel's figures, each None if the compiler did not give it."""
    found: dict[str, int | None] = dict.fromkeys(_MEASURES)
    if kernel is None:
        return found
    if kernel.bundles:
        found |= {unit: sum(count.by_unit[unit] for count in kernel.lines) for unit in UNITS}
        found |= {"bundles": len(kernel.bundles), "instructions": kernel.instructions}
        found["spills"] = kernel.spills
    return found | {name: getattr(kernel, name) for name in _SIZES}


def _frame(rows: Sequence[Mapping[str, Any]], columns: Sequence[str], whole: Sequence[str]) -> Any:
    import pandas as pd  # Slow to import, and most reports never need it.

    return pd.DataFrame(rows, columns=list(columns)).astype(dict.fromkeys(whole, "Int64"))


def _figure(measure: str, value: int | None) -> str:
    if value is None:
        return "-"
    return size_text(value) if measure.endswith("_bytes") else f"{value:,}"


def _change(before: int | None, after: int | None) -> str:
    if before is None or after is None or before == after:
        return ""
    return f"{after / before - 1:+.0%}" if before else "new"


def _by_source(kernel: CompiledKernel | None) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for count in kernel.lines if kernel else ():
        text = (count.location.source or str(count.location)) if count.location else f"({OWN_CODE})"
        counts[text] += count.instructions
    return counts


class ReportDiff:
    """What changed between two reports.

    Kernels are paired by name, and the rest in order. Lines are paired by their text.

    Attributes:
      pairs: `(before, after)` kernels; None where one side has no partner.
    """

    def __init__(self, before: Report, after: Report) -> None:
        self.before, self.after = before, after
        named = {kernel.name: kernel for kernel in after.kernels}
        earlier = {kernel.name for kernel in before.kernels}
        spare = (kernel for kernel in after.kernels if kernel.name not in earlier)
        self.pairs: list[tuple[CompiledKernel | None, CompiledKernel | None]] = [
            (kernel, named.get(kernel.name) or next(spare, None)) for kernel in before.kernels
        ]
        self.pairs += [(None, kernel) for kernel in spare]

    def _totals(self, pair: Sequence[CompiledKernel | None]) -> list[tuple[str, Any, Any]]:
        before, after = map(measures, pair)
        return [(measure, before[measure], after[measure]) for measure in _MEASURES]

    def _lines(self, pair: Sequence[CompiledKernel | None]) -> list[tuple[str, int, int]]:
        if not all(kernel and kernel.bundles for kernel in pair):
            return []
        before, after = map(_by_source, pair)
        rows = [(text, before[text], after[text]) for text in {**before, **after}]
        return sorted(rows, key=lambda row: -abs(row[2] - row[1]))

    def _table(self, key: str, rows_of: Any) -> "pd.DataFrame":
        rows = [
            {"kernel": _pair_name(pair), key: name, "before": before, "after": after}
            for pair in self.pairs
            for name, before, after in rows_of(pair)
        ]
        table = _frame(rows, ("kernel", key, "before", "after"), ("before", "after"))
        return table.assign(change=table["after"] - table["before"])

    @property
    def totals(self) -> "pd.DataFrame":
        """Bundles, instructions by unit, spills and VMEM: `before`, `after` and `change`."""
        return self._table("measure", self._totals)

    @property
    def lines(self) -> "pd.DataFrame":
        """Instructions for each line of source, largest change first."""
        return self._table("source", self._lines)

    def stage(self, name: str = "jaxpr", kernel: int = 0) -> str:
        """A unified diff of one stage of one pair of kernels."""
        before, after = self.pairs[kernel] if 0 <= kernel < len(self.pairs) else (None, None)
        if before is None or after is None:
            raise PallasLabError(f"The two reports do not both have a kernel {kernel}.")
        return after.stage(name).diff(before.stage(name))

    def __repr__(self) -> str:
        sides = (("before", self.before), ("after", self.after))
        parts = [
            table_text([(f"{side}:", r.name, r.topology.name, _outcome(r)) for side, r in sides])
        ]
        for pair in self.pairs:
            rows: list[Sequence[object]] = [(_pair_name(pair), "before", "after", "")]
            rows += [
                (f"  {name}", _figure(name, old), _figure(name, new), _change(old, new))
                for name, old, new in self._totals(pair)
                if old or new
            ]
            changed = [row for row in self._lines(pair) if row[1] != row[2]][:12]
            rows += [("instructions by line", "", "", "")] * bool(changed)
            rows += [(f"  {short(t)}", f"{a:,}", f"{b:,}", f"{b - a:+,}") for t, a, b in changed]
            parts.append(table_text(rows, right=(1, 2, 3)))
        return "\n\n".join(parts)


def _pair_name(pair: Sequence[CompiledKernel | None]) -> str:
    return " → ".join(dict.fromkeys(kernel.name if kernel else "(none)" for kernel in pair))


def _headline(report: Report) -> str:
    return report.findings[0].message.partition("\n")[0] if report.findings else ""


def _outcome(report: Report) -> str:
    return report.verdict if report.ok else f"{report.verdict}: {_headline(report)}"


class ChipReports(Mapping[str, Reported], Generic[Reported]):
    """One function compiled for several topologies: reports by name, which print as a table."""

    def __init__(self, reports: Sequence[Reported]) -> None:
        self._reports = {report.topology.name: report for report in reports}

    def __getitem__(self, name: str) -> Reported:
        try:
            return self._reports[resolve(name).name]
        except PallasLabError:
            raise KeyError(name) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._reports)

    def __len__(self) -> int:
        return len(self._reports)

    @property
    def ok(self) -> bool:
        """Whether it compiles for all of them."""
        return all(report.ok for report in self._reports.values())

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {"topology": name, "kernel": kernel.name if kernel else "", "verdict": report.verdict}
            | measures(kernel)
            | {"error": _headline(report)}
            for name, report in self._reports.items()
            for kernel in report.kernels or (None,)
        ]

    @property
    def table(self) -> "pd.DataFrame":
        """One row for each topology and kernel."""
        return _frame(
            self._rows(), ("topology", "kernel", "verdict", *_MEASURES, "error"), _MEASURES
        )

    def __repr__(self) -> str:
        shown = (
            "bundles",
            "instructions",
            "spills",
            "buffer_bytes",
            "vmem_bytes",
            "vmem_limit_bytes",
        )
        rows: list[Sequence[object]] = [
            ("topology", "kernel", "verdict", *shown[:3], "buffers", "VMEM", "limit", "")
        ]
        for row in self._rows():
            figures = (_figure(measure, row[measure]) for measure in shown)
            rows.append((row["topology"], row["kernel"], row["verdict"], *figures, row["error"]))
        return table_text(rows, right=range(3, 9))
