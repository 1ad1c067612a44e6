"""Compiles a traced function: lowering here, libtpu in the worker, and a cache over both."""

import collections
import dataclasses
import functools
import importlib.util
import json
import os
import threading
import time

from pallas_lab.compiler import diagnostics, dumps, log, stages, vmem, worker_process
from pallas_lab.compiler.dumps import KernelDumps
from pallas_lab.compiler.kernel import CompiledKernel
from pallas_lab.compiler.log import Log, LogEntry
from pallas_lab.compiler.report import CompileReport
from pallas_lab.frontend.export.exporter import Export, export
from pallas_lab.frontend.tracing.sources import is_authors
from pallas_lab.frontend.tracing.tracer import Traced
from pallas_lab.results.finding import Finding

TIMEOUT_SECONDS = 600.0
# libtpu schedules a kernel before it allocates VMEM, which for huge blocks takes many minutes.
_HOPELESS_SECONDS = 10.0
# What lambdas and the results of `pallas_call` and `pl.kernel` call themselves.
_NAMELESS = ("<lambda>", "wrapped", "wrapper", "function")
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


_outcomes: collections.OrderedDict[str, _Outcome] = collections.OrderedDict()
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
    lowered = _lower(traced, steps)
    findings, outcome, checked = [], _Outcome(), False
    hopeless = [s.name for s in lowered.kernels if vmem.exceeds(s, lowered.vmem_capacity_bytes)]
    if hopeless:
        timeout_seconds = min(timeout_seconds, _HOPELESS_SECONDS)
    if lowered.refusal:
        findings.append(diagnostics.from_refusal(lowered.refusal, lowered.kernels, traced.topology))
    elif not libtpu_available():
        findings.append(_NO_LIBTPU)
    else:
        try:
            outcome, checked = _compile(traced, lowered, timeout_seconds, steps), True
        except _NotCompiled as error:
            findings.append(error.finding)
    kernels = _kernels(traced, lowered, outcome, checked)
    if hopeless and [finding.kind for finding in findings] == ["limit"]:
        kernel = next(kernel for kernel in kernels if kernel.name == hopeless[0])
        findings = [diagnostics.from_shapes(kernel, lowered.vmem_capacity_bytes, traced.topology)]
    if outcome.words:
        findings.append(_rejection(traced, lowered, outcome, kernels))
    name = kernels[0].name if kernels and traced.name in _NAMELESS else traced.name
    for listener in list(log.listeners):
        listener(name, steps)
    return CompileReport(name, traced.topology, findings, steps, kernels, checked)


_NO_LIBTPU = Finding(
    "unsupported",
    "only Pallas lowering was checked, because libtpu is not installed\n"
    "Layouts, alignment, VMEM use and machine code were not checked, and a TPU may still reject "
    "the kernel.",
    "Install it with `pip install 'jax[tpu]'`. It needs Linux on x86-64, but no TPU.",
)


def _lower(traced: Traced, steps: Log) -> Export:
    start, cached = time.perf_counter(), "export" in traced.derived
    if not cached:
        traced.derived["export"] = export(traced)
    lowered: Export = traced.derived["export"]
    message = "refused by Pallas" if lowered.refusal else "to Mosaic and StableHLO"
    steps.append(LogEntry("lower", time.perf_counter() - start, message, cached))
    steps += [LogEntry("warning", message=text) for text in lowered.warnings]
    return lowered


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
                outcome = _read(reply, lowered)
        except worker_process.WorkerLost as lost:
            steps.append(LogEntry("compile", time.perf_counter() - start, str(lost)))
            raise _NotCompiled(_loss(lost)) from None
    _remember(key, outcome)
    message = f"{'rejected' if outcome.words else 'accepted'} for {traced.topology.name}"
    steps += [LogEntry("compile", time.perf_counter() - start, message, cached), *outcome.warnings]
    return outcome


def _remember(key: str, outcome: _Outcome) -> None:
    with _outcomes_lock:
        _outcomes[key] = outcome
        _outcomes.move_to_end(key)
        while len(_outcomes) > _CACHED_PROGRAMS or (
            len(_outcomes) > 1 and sum(o.held_bytes for o in _outcomes.values()) > _CACHED_BYTES
        ):
            _outcomes.popitem(last=False)


def _read(reply: worker_process.Reply, lowered: Export) -> _Outcome:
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
    kernels = dumps.collect(reply.dumps, hlo, [site.name for site in lowered.kernels])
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


def _kernels(
    traced: Traced, lowered: Export, outcome: _Outcome, checked: bool
) -> list[CompiledKernel]:
    sites = {site.name: site for site in lowered.kernels}
    rows = functools.partial(stages.hlo_rows, outcome.hlo, is_authors)
    hlo = stages.Stage("hlo", "hlo", rows, len(outcome.hlo)) if outcome.hlo else None
    kernels = []
    for name in dict.fromkeys([*sites, *outcome.kernels]):
        found = outcome.kernels.get(name, KernelDumps())
        if not checked:
            absence = "The TPU compiler did not run to the end."
        elif outcome.words:
            absence = "The compiler rejected the program before this stage."
        elif not found.calls:
            absence = "The compiler removed this kernel unchecked, because nothing uses its result."
        else:
            absence = "This libtpu left no dump of this stage under a name that we know."
        limit = vmem.limit_bytes(sites.get(name), traced.topology, worker_process.user_flags())
        kernels.append(CompiledKernel(name, sites.get(name), found, hlo, limit, absence))
    return kernels


def _rejection(
    traced: Traced, lowered: Export, outcome: _Outcome, kernels: list[CompiledKernel]
) -> Finding:
    kernel = diagnostics.blamed_kernel(f"{outcome.words}\n{outcome.cause}", kernels)
    overflow = diagnostics.overflow_in(outcome.words)
    if overflow is None or kernel is None:
        return diagnostics.from_rejection(outcome.words, outcome.cause, kernel, traced.topology)
    if overflow.is_total:
        kernel.vmem_bytes, kernel.vmem_limit_bytes = overflow.used_bytes, overflow.limit_bytes
    return diagnostics.from_overflow(
        outcome.words, overflow, kernel, lowered.vmem_capacity_bytes, traced.topology
    )
