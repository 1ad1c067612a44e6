"""The compiler explorer: source beside each stage of a `CompileReport`."""

import dataclasses
import inspect
import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

from pallas_lab.compiler.bundles import UNITS
from pallas_lab.compiler.kernel import CompiledKernel
from pallas_lab.compiler.report import CompileReport
from pallas_lab.compiler.stages import Stage
from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.export.mlir_locations import Frame
from pallas_lab.results.finding import file_label
from pallas_lab.views.host import Payload, View

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Sizes of the dumps whose stages travel with the view. The rest are fetched when opened.
_EMBEDDED_BYTES = 2**20
_STANDALONE_BYTES = 48 * 2**20
_MAX_ROWS = 400_000
_MAX_SOURCE_ROWS = 3000
_CONTEXT_ROWS = 2
_SMALLEST_GAP_ROWS = 6
_UTILIZATION_COLUMNS = 2048


class CompilerView(View):
    """Lines are named `"<n>:<line>"`, where `n` counts the files in `content().data["files"]`."""

    kind = "compiler"

    def __init__(self, report: CompileReport, *, standalone: bool = False) -> None:
        self.report = report
        self.title = f"{report.name} for {report.topology.name}"
        self._budget_bytes = _STANDALONE_BYTES if standalone else _EMBEDDED_BYTES
        self._frames = [self._frames_of(kernel) for kernel in report.kernels]
        files = dict.fromkeys(file for frames in self._frames for file, _ in frames)
        self._files = {file: n for n, file in enumerate(files)}

    def text(self) -> str:
        return repr(self.report)

    def figure(self) -> "Figure | None":
        """Nothing if there is a finding, so that GitHub shows its text instead."""
        report = self.report
        is_clean = report.kernels and not report.findings
        return self.figure_of(report.kernels[0]) if is_clean else None

    def figure_of(self, kernel: CompiledKernel) -> "Figure":
        from pallas_lab.views.compiler_figure import draw

        return draw(
            kernel, f"{kernel.name} for {self.report.topology.name}: {self.report.headline}"
        )

    def state(self) -> dict[str, Any]:
        report = self.report
        blamed = {finding.details.get("kernel") for finding in report.findings}
        index = next((n for n, kernel in enumerate(report.kernels) if kernel.name in blamed), 0)
        has_code = bool(report.kernels and report.kernels[index].bundles)
        places = [place for finding in report.findings for place in finding.locations]
        line = self._key((places[0].file, places[0].line)) if places else None
        stage = "bundles" if has_code else "jaxpr" if report.kernels else "log"
        rules = {f.details.get("rule") for f in report.findings if f.kind == "compile-error"}
        if report.kernels and not report.checked and rules <= {"vmem"}:
            stage = "vmem"
        return {"kernel": index, "stage": stage, "line": line, "diff": False}

    def content(self) -> Payload:
        return self._content(self._budget_bytes)

    def reduced_content(self) -> Payload:
        return self._content(0)

    def answer(self, request: Any) -> Payload:
        kernel = self.report._kernel(request["kernel"])
        return Payload(self._listing(kernel, kernel.stage(request["stage"])))

    def _content(self, budget_bytes: int) -> Payload:
        report = self.report
        kernels = [self._kernel(n, kernel) for n, kernel in enumerate(report.kernels)]
        candidates = [
            (stage, kernel, entry)
            for kernel, described in zip(report.kernels, kernels, strict=True)
            for stage, entry in zip(kernel.stages, described["stages"], strict=True)
        ]
        for stage, kernel, entry in sorted(candidates, key=lambda c: c[0].kind == "mosaic"):
            if stage.size_bytes < budget_bytes:
                budget_bytes -= stage.size_bytes
                entry["listing"] = self._listing(kernel, stage)
        findings = [
            {
                "kind": finding.kind,
                "severity": finding.severity,
                "message": finding.message,
                "hint": finding.hint,
                "places": [
                    {"line": self._key((p.file, p.line)), "label": str(p), "note": p.note}
                    for p in finding.locations
                ],
            }
            for finding in report.findings
        ]
        data = {
            "name": report.name,
            "topology": report.topology.name,
            "verdict": report.verdict,
            "headline": report.headline,
            "units": UNITS,
            "files": list(self._files),
            "findings": findings,
            "log": [dataclasses.asdict(entry) for entry in report.log],
            "kernels": kernels,
        }
        arrays = {
            f"utilization{n}": _binned(kernel.utilization.fractions)
            for n, kernel in enumerate(report.kernels)
            if kernel.utilization
        }
        return Payload(data, arrays)

    def _key(self, frame: Frame | None) -> str | None:
        return f"{self._files[frame[0]]}:{frame[1]}" if frame and frame[0] in self._files else None

    def _frames_of(self, kernel: CompiledKernel) -> list[Frame]:
        """The lines that the source panel must show, the kernel's own first."""
        site, frames = kernel.site, []
        if site:
            frames += _function_lines(kernel, site.definition) if site.definition else []
            frames += [frame for op in site.ops for frame in op.frames[:1]] + list(site.frames[:1])
        places = [buffer.location for buffer in kernel.buffers if buffer.location]
        places += [place for finding in self.report.findings for place in finding.locations]
        frames += [*kernel.line_counts, *((place.file, place.line) for place in places)]
        return list(dict.fromkeys(frames))

    def _kernel(self, index: int, kernel: CompiledKernel) -> dict[str, Any]:
        utilization = kernel.utilization
        counts = {
            (self._key((c.location.file, c.location.line)) if c.location else "own"): {
                "units": list(c.by_unit.values()),
                "spills": c.spills,
                "fills": c.fills,
            }
            for c in kernel.lines
        }
        buffers = [
            {**vars(b), "location": b.location and self._key((b.location.file, b.location.line))}
            for b in kernel.buffers
        ]
        return {
            "name": kernel.name,
            "bundles": len(kernel.bundles),
            "vmem_bytes": kernel.vmem_bytes,
            "vmem_limit_bytes": kernel.vmem_limit_bytes,
            "buffers": buffers,
            "counts": counts,
            "source": self._source(kernel, self._frames[index]),
            "stages": [{"name": stage.name, "kind": stage.kind} for stage in kernel.stages],
            "utilization": utilization and utilization.mean,
            "missing": kernel.missing,
        }

    def _source(self, kernel: CompiledKernel, frames: list[Frame]) -> list[dict[str, Any]]:
        """Each file's lines of interest, with a little context."""
        wanted: dict[str, set[int]] = {}
        for file, line in frames[:_MAX_SOURCE_ROWS]:
            nearby = range(line - _CONTEXT_ROWS, line + _CONTEXT_ROWS + 1)
            last = len(kernel.source_of(file))
            wanted.setdefault(file, set()).update(n for n in nearby if 1 <= n <= last or n == line)
        files = []
        for file, lines in wanted.items():
            for before, after in itertools.pairwise(sorted(lines)):
                if after - before <= _SMALLEST_GAP_ROWS:
                    lines.update(range(before, after))
            text = kernel.source_of(file)
            rows = [(n, "".join(text[n - 1 : n]).rstrip()) for n in sorted(lines)]
            files.append({"file": self._files[file], "label": file_label(file), "lines": rows})
        return files

    def _listing(self, kernel: CompiledKernel, stage: Stage) -> dict[str, Any]:
        rows = stage.rows[:_MAX_ROWS]
        listing: dict[str, Any] = {
            "rows": [text[:2000] for text, _ in rows],
            "lines": [self._key(frame) for _, frame in rows],
            "left_out": len(stage.rows) - len(rows),
        }
        position = kernel.stages.index(stage)
        before = kernel.stages[position - 1]
        if position and stage.kind == before.kind == "mosaic":
            try:
                listing["changes"] = [
                    {"removed": [text[:2000] for text, _ in before.rows[a:b]], "start": c, "end": d}
                    for a, b, c, d in stage.changes_from(before)
                ]
            except PallasLabError as error:
                listing["no_changes"] = str(error)
        return listing


def _function_lines(kernel: CompiledKernel, definition: Frame) -> list[Frame]:
    file, first = definition
    try:
        length = len(inspect.getblock(kernel.source_of(file)[first - 1 :]))
    except Exception:  # A lambda in the middle of an expression does not tokenize alone.
        length = 1
    return [(file, line) for line in range(first, first + max(length, 1))]


def _binned(fractions: np.ndarray) -> np.ndarray:
    """`[units, columns]` from 0 to 255, each column the mean of a run of bundles."""
    columns = min(len(fractions), _UTILIZATION_COLUMNS)
    edges = np.arange(columns + 1) * len(fractions) // columns
    means = np.add.reduceat(fractions, edges[:-1]) / np.diff(edges)[:, None]
    return np.ceil(255 * means.T.clip(0, 1)).astype(np.uint8)
