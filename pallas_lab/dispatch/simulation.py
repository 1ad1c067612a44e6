"""`lab.simulate`, and the run of the simulator that the other entry points share."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from pallas_lab.call_stack import with_room
from pallas_lab.checks import coverage, strays
from pallas_lab.checks.evidence import Evidence
from pallas_lab.checks.verdict import judge
from pallas_lab.collector import without_collection
from pallas_lab.dispatch import self_test
from pallas_lab.dispatch.inspecting import Inspector
from pallas_lab.dispatch.last_run import last_run, signature
from pallas_lab.dispatch.preparing import print_if_asked, results
from pallas_lab.dispatch.progress import showing
from pallas_lab.dispatch.replaying import Replay
from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.tracing.tracer import Traced, trace
from pallas_lab.program.ir import Op
from pallas_lab.record.sites import Site
from pallas_lab.results.allowing import with_comments_applied
from pallas_lab.results.run import Run
from pallas_lab.results.trace import Trace
from pallas_lab.simulator.conditions import Conditions, Limits, Mode
from pallas_lab.timing.catalog import describe_code
from pallas_lab.timing.tables import Tables
from pallas_lab.timing.work import site_costs
from pallas_lab.topology import Topology


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword arguments of `simulate`, checked."""

    dma_order: str = "any"
    matmul_precision: str = "exact"
    check_nans: bool = False
    max_steps: int = Limits.max_steps
    max_events: int = Limits.max_events

    def __post_init__(self) -> None:
        for name, allowed in (
            ("dma_order", ("any", "fifo")),
            ("matmul_precision", ("exact", "tpu")),
        ):
            if getattr(self, name) not in allowed:
                raise PallasLabError(
                    f"{name} is {allowed[0]!r} or {allowed[1]!r}, not {getattr(self, name)!r}."
                )
        for name in ("max_steps", "max_events"):
            if not isinstance(getattr(self, name), int) or getattr(self, name) < 1:
                raise PallasLabError(
                    f"{name} must be a positive integer, not {getattr(self, name)!r}."
                )

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(set(given) - set(known)):
            raise PallasLabError(
                f"There is no option {unknown[0]}. The options are {', '.join(known)}."
            )
        return cls(**given)


def simulate_unproved(traced: Traced) -> Run:
    """For the self-test, which every other run waits for."""
    return _execute(traced, Options())


@with_room
def execute(traced: Traced, options: Options, **how: Any) -> Run:
    self_test.require(self_test.verdicts, simulate_unproved)
    with showing(traced.name, "generating code"):
        return _execute(traced, options, **how)


def _execute(
    traced: Traced,
    options: Options,
    *,
    arithmetic: bool = True,
    accesses: bool = True,
    refine: Callable[[Mapping[Site, bool]], dict[Op, float] | None] | None = None,
    plain: bool = False,
    **conditions: Any,
) -> Run:
    """Runs, checks and, when the trace is first used, times a function.

    Args:
      arithmetic: Compute all values; else only those that steer the program.
      accesses: Record loads and stores, and look for races.
      refine: Gives the cycles of operations that the compiler has scheduled, from whether each
        site ran.
      plain: Take no fast path, which must not change the result.
      **conditions: Such as a `seed`, which must not change the findings.
    """
    mode = Mode(arithmetic, accesses, options.matmul_precision, plain=plain)
    limits = Limits(options.max_steps, options.max_events)
    replay = Replay(traced, mode, Conditions(limits, quiet=True, **conditions))
    prepared, topology, name = replay.prepared, traced.topology, traced.name
    described = describe_code(prepared.code.sites)
    with without_collection(), showing(traced.name, "running") as progress:
        record = replay(quiet=False)
        if strays.matter(record, replay):
            replay.conditions = dataclasses.replace(replay.conditions, stray=None)
            record = replay()
        finished = record.outputs is not None
        may_repeat = finished and accesses and not conditions and refine is None
        events = signature(record, options.dma_order, described) if may_repeat else ()
        known = last_run.take(prepared, events)
        dma_order = options.dma_order if accesses and known is None else None
        rerun = replay if arithmetic else None
        findings = judge(
            Evidence(
                prepared.code.program, record, dma_order, rerun, options.check_nans, plain, accesses
            ),
            progress.enter,
        )
    outputs = results(traced, record.outputs) if arithmetic else None
    record.outputs, record.replicas = None, []
    progress.enter("estimating the time")
    refined = refine(record.sites_run()) if refine and finished else None

    def tables() -> Tables:
        costs = site_costs(record.sites, topology, refined) if refined else prepared.costs
        with without_collection(), showing(name, "estimating the time"):
            return Tables(record, described, costs)

    timeline = known or Trace(tables)
    if may_repeat and not findings:
        last_run.keep(prepared, events, timeline)
    inspector = Inspector(replay, record) if arithmetic else None
    return Run(
        traced.name,
        "simulator" if arithmetic else "estimate",
        topology.name,
        outputs,
        with_comments_applied(findings + prepared.lint_warnings),
        timeline._twin(),
        finished=finished,
        values=inspector.event_values if inspector else None,
        live=arithmetic,
        never_ran=coverage.never_ran(record),
        races_checked=accesses,
        inspector=inspector,
    )


def simulate(
    fn: Callable[..., Any],
    *args: Any,
    topology: Topology | str | None = None,
    dma_order: str = "any",
    matmul_precision: str = "exact",
    check_nans: bool = False,
    max_steps: int = Limits.max_steps,
    max_events: int = Limits.max_events,
) -> Run:
    """Runs `fn(*args)` on the CPU as a TPU slice would, and checks it.

    A fault in the kernel is a finding of the run, not an exception.

    Args:
      fn: An unmodified JAX function that calls Pallas TPU kernels.
      *args: Pytrees of NumPy arrays, JAX arrays or Python scalars. They are not modified.
      topology: Or its name. By default the one that the function's mesh came from, else the
        smallest v5e slice that fits.
      dma_order: `"fifo"` assumes that copies on one route finish in the order that they started.
      matmul_precision: `"tpu"` rounds float32 operands as the MXU does at the stated precision.
      check_nans: Report the first line that makes a NaN or an infinity.
      max_steps: The most iterations of one loop whose bound is known only at run time.
      max_events: The most loads, stores, DMAs and waits of all cores together.
    """
    options = Options(dma_order, matmul_precision, check_nans, max_steps, max_events)
    with without_collection(), showing("simulate", "tracing"):
        traced = trace(fn, args, topology)
        print_if_asked(traced)
        return execute(traced, options)
