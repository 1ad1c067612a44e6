"""`lab.estimate`: the timeline at full size, without the arithmetic."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from pallas_lab.compiler import service
from pallas_lab.compiler.report import CompileReport
from pallas_lab.dispatch.progress import showing
from pallas_lab.dispatch.simulation import Options, execute
from pallas_lab.dispatch.xla_additions import collective_cycles, copy_cycles
from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.tracing.tracer import trace
from pallas_lab.linter.linting import lint_errors
from pallas_lab.program.ir import Op
from pallas_lab.record.sites import Site
from pallas_lab.results.allowing import with_comments_applied
from pallas_lab.results.finding import Finding
from pallas_lab.results.run import Run
from pallas_lab.timing.bundle_cycles import op_cycles
from pallas_lab.timing.hardware import hardware_of
from pallas_lab.topology import Topology


def check_compiler(compiler: bool | None) -> bool:
    """Whether to use the compiler."""
    if compiler and not service.libtpu_available():
        raise PallasLabError(
            "compiler=True needs libtpu: install the `tpu` extra, or pass compiler=False."
        )
    return service.libtpu_available() if compiler is None else bool(compiler)


def _scheduled_cycles(report: CompileReport, sites: Mapping[Site, bool]) -> dict[Op, float]:
    chip, cycles = hardware_of(report.topology.generation.name), {}
    for call in dict.fromkeys(site.kernel for site in sites if site.kernel):
        if kernel := report.kernel_for(call.params["jaxpr"]):
            own = {site: ran for site, ran in sites.items() if site.kernel is call}
            cycles.update(op_cycles(own, kernel.bundles, chip))
    return cycles


def estimate(
    fn: Callable[..., Any],
    *args: Any,
    topology: Topology | str | None = None,
    compiler: bool | None = None,
    races: bool = False,
    max_steps: int = 2_000_000,
    max_events: int = 10_000_000,
) -> Run:
    """Estimates the time of `fn(*args)` at any size. It computes no outputs.

    Args:
      fn: An unmodified JAX function.
      *args: Pytrees of `jax.ShapeDtypeStruct`s or arrays. Those on which an index, a branch or a
        loop bound depends must be values.
      topology: As for `simulate`.
      compiler: Take compute times from the TPU compiler's schedule, and report what it rejects.
        By default, if libtpu is installed. Otherwise the errors of `lint` are warnings.
      races: Also make the checks of ordering, which need no values.
      max_steps: As for `simulate`.
      max_events: As for `simulate`.
    """
    options = Options(max_steps=max_steps, max_events=max_events)
    use_compiler = check_compiler(compiler)
    with showing("estimate", "tracing"):
        traced = trace(fn, args, topology)
    added: list[Finding] = []
    if use_compiler:
        service.worker.start_early()

    def refine(sites: Mapping[Site, bool]) -> dict[Op, float]:
        cycles, warnings = collective_cycles(traced, list(sites))
        added.extend(warnings)
        cycles |= copy_cycles(traced, sites)
        if use_compiler:
            report = service.compile_traced(traced)
            added.extend(report.findings)
            cycles |= _scheduled_cycles(report, sites)
        return cycles

    run = execute(traced, options, arithmetic=False, accesses=bool(races), refine=refine)
    if not use_compiler:
        added += [dataclasses.replace(f, severity="warning") for f in lint_errors(traced)]
    if not use_compiler or run.estimated_seconds is not None:
        # These stand in for the few rejections that every run is warned of.
        added += [finding for finding in run.findings if finding.kind != "compile-error"]
        run.findings[:] = sorted(with_comments_applied(added), key=lambda f: not f.fails)
    return run
