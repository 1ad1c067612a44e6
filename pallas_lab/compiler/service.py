"""Compiles a traced function: lowering here, libtpu in the worker, and a cache over both."""

import contextlib
import dataclasses
import functools
import importlib.util
import json
import os
import threading
import time
from collections.abc import Sequence

import cachetools

from pallas_lab.compiler import diagnostics, dumps, log, stages, worker_process
from pallas_lab.compiler.dumps import KernelDumps
from pallas_lab.compiler.kernel import CompiledKernel
from pallas_lab.compiler.log import Log, LogEntry
from pallas_lab.compiler.report import CompileReport
from pallas_lab.frontend.export.exporter import Export, export, lowerable
from pallas_lab.frontend.tracing.sources import is_authors
from pallas_lab.frontend.tracing.tracer import Traced
from pallas_lab.linter.budgets import vmem_capacity_bytes
from pallas_lab.linter.kernel_buffers import limit_bytes
from pallas_lab.linter.linting import from_refusal, lint_errors, lint_findings, lowering_of
from pallas_lab.results.allowing import with_comments_applied
from pallas_lab.results.finding import Finding
from pallas_lab.text import plural

TIMEOUT_SECONDS = 600.0
# libtpu schedules a kernel before it allocates VMEM, which for huge blocks takes many minutes.
_HOPELESS_SECONDS = 10.0
# What lambdas and the results of `pallas_call` and `pl.kernel` call themselves.
_NAMELESS = ("<lambda>", "wrapped", "wrapper", "function")
_STOPPED = "Lowering could not go on after its last refusal, so there may be more."
_CACHED_PROGRAMS = 128
_CACHED_BYTES = 256 * 2**20

worker = worker_process.Supervisor()


@dataclasses.dataclass(frozen=True)
class _Outcome:
    """What libtpu said about a program. `words` is empty if it compiled."""

    kernels: dict[str, KernelDumps] = dataclasses.field(default_factory=dict)
    hlo: str = ""
    words: str = ""
    cause: str = ""
    warnings: tuple[LogEntry, ...] = ()

    @functools.cached_property
    def held_bytes(self) -> int:
        return len(self.hlo) + sum(kernel.held_bytes for kernel in self.kernels.values())


class _NotCompiled(Exception):
    """The compiler gave no verdict."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding


_outcomes = cachetools.LRUCache[str, _Outcome](
    _CACHED_BYTES, lambda outcome: max(outcome.held_bytes, _CACHED_BYTES // _CACHED_PROGRAMS)
)
_outcomes_lock = threading.Lock()


def libtpu_available() -> bool:
    """Whether the TPU compiler is installed. Does not load it."""
    path = os.environ.get("TPU_LIBRARY_PATH")
    return bool(path and os.path.isfile(path)) or importlib.util.find_spec("libtpu") is not None


def clear_cache() -> None:
    """Forgets the compiler's verdicts."""
    with _outcomes_lock:
        _outcomes.clear()


def compile_traced(
    traced: Traced, *, timeout_seconds: float = TIMEOUT_SECONDS, steps: Log | None = None
) -> CompileReport:
    """Lowers and compiles. A fault of the kernel or of the compiler is a finding, never raised.

    Calls of one kernel are one entry of the report: `report.kernel_for(body)` finds it.

    Args:
      traced: The function.
      timeout_seconds: How long libtpu may take.
      steps: The log so far.
    """
    steps = Log(steps or ())
    outcome: _Outcome | None = None
    if not libtpu_available():
        findings = _lint(traced, steps)
        if not _has_error(findings):
            findings.append(_NO_LIBTPU)
    elif (lowered := _export(traced, steps)).refusal:
        sites = lowerable(traced).kernels
        findings = lint_errors(traced) or [from_refusal(lowered.refusal, sites, traced.topology)]
    else:
        findings, outcome = _ask_compiler(traced, lowered, timeout_seconds, steps)
    kernels = _kernels(traced, outcome)
    if outcome and outcome.words:
        findings.append(_rejection(traced, outcome, kernels))
    report = _report(traced, findings, steps, kernels, checked=outcome is not None)
    for listener in list(log.listeners):
        listener(report.name, steps)
    return report


def lint_traced(traced: Traced, *, steps: Log | None = None) -> CompileReport:
    """The report that Pallas lowering and our own rules give. It never asks libtpu."""
    steps = Log(steps or ())
    findings = _lint(traced, steps)
    return _report(
        traced, with_comments_applied(findings), steps, _kernels(traced, None), checked=False
    )


_NO_LIBTPU = Finding(
    "unsupported",
    "lint found no error, but libtpu is not installed, so the compiler has not seen this\n"
    "Temporaries, layouts and machine code were not checked, and a TPU may still reject the "
    "kernel.",
    "lab.lint gives lint's answer alone. Install the compiler with `pip install 'jax[tpu]'`: it "
    "needs Linux on x86-64, but no TPU.",
)


def _has_error(findings: list[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def _report(
    traced: Traced,
    findings: list[Finding],
    steps: Log,
    kernels: list[CompiledKernel],
    checked: bool,
) -> CompileReport:
    name = kernels[0].name if kernels and traced.name in _NAMELESS else traced.name
    return CompileReport(name, traced.topology, findings, steps, kernels, checked)


def _log_lowering(
    steps: Log, start: float, cached: bool, refused: bool, said: Sequence[str]
) -> None:
    message = "refused by Pallas" if refused else "to Mosaic and StableHLO"
    steps.append(LogEntry("lower", time.perf_counter() - start, message, cached))
    steps += [LogEntry("warning", message=text) for text in said]


def _lint(traced: Traced, steps: Log) -> list[Finding]:
    start, cached = time.perf_counter(), "lowering" in traced.derived
    lowering = lowering_of(traced)
    _log_lowering(steps, start, cached, bool(lowering.refusals), lowering.warnings)
    if not lowering.is_complete:
        steps.append(LogEntry("warning", message=_STOPPED))
    start, findings = time.perf_counter(), lint_findings(traced)
    errors = sum(finding.severity == "error" for finding in findings)
    message = f"{plural(errors, 'error')}, {plural(len(findings) - errors, 'warning')}"
    steps.append(LogEntry("lint", time.perf_counter() - start, message))
    return findings


def _export(traced: Traced, steps: Log) -> Export:
    start, cached = time.perf_counter(), "export" in traced.derived
    if not cached:
        traced.derived["export"] = export(traced)
    lowered: Export = traced.derived["export"]
    _log_lowering(steps, start, cached, bool(lowered.refusal), lowered.warnings)
    return lowered


def _ask_compiler(
    traced: Traced, lowered: Export, timeout_seconds: float, steps: Log
) -> tuple[list[Finding], _Outcome | None]:
    """The outcome, or why there is none."""
    capacity = vmem_capacity_bytes(traced.topology)
    kernels = _kernels(traced, None)
    is_hopeless = any(kernel.buffer_bytes > capacity for kernel in kernels)
    if is_hopeless:
        timeout_seconds = min(timeout_seconds, _HOPELESS_SECONDS)
    try:
        return [], _compile(traced, lowered, timeout_seconds, steps)
    except _NotCompiled as error:
        was_stopped = is_hopeless and error.finding.kind == "limit"
        return (lint_errors(traced) if was_stopped else []) or [error.finding], None


def _compile(traced: Traced, lowered: Export, timeout_seconds: float, steps: Log) -> _Outcome:
    start = time.perf_counter()
    request = {
        "job": "compile",
        "target": worker_process.target_of(traced.topology),
        "options": traced.compiler_options,
        **lowered.placement,
    }
    key = json.dumps([lowered.digest, request, worker_process.user_flags()])
    with _outcomes_lock:
        outcome = _outcomes.get(key)
    cached = outcome is not None
    if outcome is None:
        try:
            with worker.ask(request, lowered.program, timeout_seconds=timeout_seconds) as reply:
                if reply.started_worker:
                    waited = time.perf_counter() - start - reply.answer.get("seconds", 0)
                    steps.append(LogEntry("start", waited, "the compiler's process"))
                    start += waited
                outcome = _read(reply, [site.name for site in lowerable(traced).kernels])
        except worker_process.WorkerLost as lost:
            steps.append(LogEntry("compile", time.perf_counter() - start, str(lost)))
            raise _NotCompiled(_loss(lost)) from None
    _remember(key, outcome)
    message = f"{'rejected' if outcome.words else 'accepted'} for {traced.topology.name}"
    steps += [LogEntry("compile", time.perf_counter() - start, message, cached), *outcome.warnings]
    return outcome


def _remember(key: str, outcome: _Outcome) -> None:
    with _outcomes_lock, contextlib.suppress(ValueError):  # It alone may outgrow the cache.
        _outcomes[key] = outcome


def _read(reply: worker_process.Reply, names: Sequence[str]) -> _Outcome:
    if failure := reply.answer.get("failure"):
        raise _NotCompiled(
            Finding(
                "unsupported",
                "libtpu could not take this program, so it was not checked\n"
                f"{failure['type']}: {failure['text'][:1500]}",
                "Check that libtpu matches JAX: `pip install 'jax[tpu]'` brings the right one.",
            )
        )
    rejection = reply.answer.get("rejection", {})
    hlo = dumps.tidy_hlo(reply.answer.get("hlo", ""))
    kernels = dumps.collect(reply.dumps, hlo, names)
    words = (rejection["text"] or rejection["type"]) if rejection else ""
    warnings = tuple(log.compiler_warnings(reply.output))
    return _Outcome(kernels, hlo, words, rejection.get("cause", ""), warnings)


def _loss(lost: worker_process.WorkerLost) -> Finding:
    if lost.is_limit:
        hint = "Code is unrolled over each block, so smaller blocks compile faster."
        if "dumps" not in str(lost):
            hint = f"Raise timeout_seconds=. {hint}"
        return Finding("limit", str(lost), hint)
    said = "\n".join(entry.message for entry in log.compiler_warnings(lost.output, most=8))
    return Finding(
        "compile-error",
        f"{lost}\n{said}".strip(),
        "The next call starts a new one. If this repeats, check LIBTPU_INIT_ARGS, and remove parts "
        "of the kernel to find the operation that causes it.",
        details={"compiler_message": lost.output},
    )


def _kernels(traced: Traced, compiled: _Outcome | None) -> list[CompiledKernel]:
    sites, outcome = {site.name: site for site in lowerable(traced).kernels}, compiled or _Outcome()
    rows = functools.partial(stages.hlo_rows, outcome.hlo, is_authors)
    hlo = stages.Stage("hlo", "hlo", rows, len(outcome.hlo)) if outcome.hlo else None
    kernels = []
    for name in dict.fromkeys([*sites, *outcome.kernels]):
        found = outcome.kernels.get(name, KernelDumps())
        if compiled is None:
            absence = "This comes from the TPU compiler, which did not run, or not to the end."
        elif outcome.words:
            absence = "The compiler rejected the program before this stage."
        elif not found.calls:
            absence = "The compiler removed this kernel unchecked, because nothing uses its result."
        else:
            absence = "This libtpu left no dump of this stage under a name that we know."
        site = sites.get(name)
        limit = limit_bytes(site.kernel if site else None, traced.topology, traced.compiler_options)
        kernels.append(CompiledKernel(name, site, found, hlo, limit, absence))
    return kernels


def _rejection(traced: Traced, outcome: _Outcome, kernels: list[CompiledKernel]) -> Finding:
    kernel = diagnostics.blamed_kernel(f"{outcome.words}\n{outcome.cause}", kernels)
    overflow = diagnostics.overflow_in(outcome.words)
    if overflow is None or kernel is None:
        return diagnostics.from_rejection(outcome.words, outcome.cause, kernel, traced.topology)
    if overflow.is_total:
        kernel.vmem_bytes, kernel.vmem_limit_bytes = overflow.used_bytes, overflow.limit_bytes
    return diagnostics.from_overflow(outcome.words, overflow, kernel, traced.topology)
