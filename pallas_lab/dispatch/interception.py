"""`lab.simulating`: existing code, with its kernel calls sent to the simulator."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import numpy as np

from pallas_lab.checks.verdict import KINDS
from pallas_lab.dispatch import self_test
from pallas_lab.dispatch.preparing import as_warnings, print_if_asked, program_of, results
from pallas_lab.dispatch.replaying import Replay
from pallas_lab.dispatch.simulation import Options, execute, simulate_unproved
from pallas_lab.errors import KernelError, PallasLabError
from pallas_lab.frontend.conversion.converter import plain_value
from pallas_lab.frontend.interception.intercept import intercepted
from pallas_lab.frontend.interception.shared_rounding import round_alike
from pallas_lab.frontend.tracing.tracer import Traced, no_mesh
from pallas_lab.linter.linting import lint_errors
from pallas_lab.results.allowing import NEVER_ALLOWED, with_comments_applied
from pallas_lab.results.finding import Finding
from pallas_lab.results.run import Run
from pallas_lab.simulator.conditions import Conditions, Limits, Mode
from pallas_lab.topology import Topology, resolve

_REJECTIONS = "lint's warnings"
_RAISED = {kind.__name__: kind for kind in (NotImplementedError, ValueError, TypeError)}


def _outputs_with(garbage: str, traced: Traced, options: Options) -> Any:
    """A call's outputs with other garbage in unwritten memory; None if it does not end well."""
    conditions = Conditions(Limits(options.max_steps, options.max_events), garbage, quiet=True)
    record = Replay(traced, Mode(matmul_precision=options.matmul_precision), conditions)()
    leaks = any(semaphore.left for semaphore in record.semaphores)
    return None if leaks else results(traced, record.outputs)


def _bytes(arrays: Any) -> list[bytes]:
    return [plain_value(array).tobytes() for array in jax.tree.leaves(arrays)]


def _is_garbage(finding: Finding) -> bool:
    """Whether it says that garbage changes the result, as a run with other garbage showed."""
    return finding.kind == "uninitialized-read" and "steers" in finding.details


def _failure(errors: list[Finding], run: Run) -> KernelError:
    """A chip would never have run a kernel that Pallas refuses, so that is said first."""
    refusals = [f for f in run.findings if f.details.get("raises") in _RAISED and not f.allowed]
    if not refusals:
        return KernelError(errors, run)
    error = KernelError.also(_RAISED[refusals[0].details["raises"]])(errors, run)
    said = [refusals[0], *(finding for finding in errors if finding is not refusals[0])]
    error.args = ("\n\n".join(map(str, said)),)
    return error


class _Session:
    """An exception inside a callback would strand the other devices, so it waits here."""

    def __init__(
        self,
        options: Options,
        allow: Collection[str],
        on_call: Callable[[Traced], None] | None,
        review: Callable[[Run], object] | None,
    ) -> None:
        self._options, self._allow, self._on_call, self._review = options, allow, on_call, review
        self.runs: list[Run] = []
        self._unjudged: list[Run] = []
        self._crashes: list[BaseException] = []
        self._garbage: str | None = None  # Set while a program is repeated.
        self._derailed = False

    def on_lowering(self, traced: Traced) -> None:
        if _REJECTIONS not in traced.derived:
            round_alike(program_of(traced))
            traced.derived[_REJECTIONS] = as_warnings(lint_errors(traced))
        else:
            print_if_asked(traced)

    def handle(self, traced: Traced) -> Any:
        if self._crashes:
            return None
        try:
            if self._garbage is not None:
                outputs = _outputs_with(self._garbage, traced, self._options)
                self._derailed |= outputs is None
                return outputs
            if self._on_call:
                self._on_call(traced)
            run = execute(traced, self._options)
            others = [f for f in run.findings if f.kind != "compile-error"]
            run.findings = others + with_comments_applied(traced.derived[_REJECTIONS])
        except BaseException as error:
            self._crashes.append(error)
            return None
        self.runs.append(run)
        self._unjudged.append(run)
        return run.outputs

    def after_program(self, outputs: Any, repeat: Callable[[], Any] | None) -> None:
        """Garbage that leaves a kernel is a fault only if it leaves the jitted function too."""
        findings = [finding for run in self._unjudged for finding in run.findings]
        is_sound = all(_is_garbage(f) or f.severity != "error" for f in findings)
        suspect = any(map(_is_garbage, findings)) and is_sound and not self._crashes
        if suspect and repeat and not self._changes(outputs, repeat):
            for run in self._unjudged:
                run.findings = [finding for finding in run.findings if not _is_garbage(finding)]
        self.raise_failure()

    def _changes(self, outputs: Any, repeat: Callable[[], Any]) -> bool:
        expected = _bytes(outputs)
        self._derailed = any(run.outputs is None for run in self._unjudged)
        try:
            for garbage in ("high", "low", "zero"):
                self._garbage = garbage
                if self._derailed or _bytes(repeat()) != expected:
                    return True
            return self._derailed
        finally:
            self._garbage = None

    def _allows(self, finding: Finding) -> bool:
        return finding.kind in self._allow and finding.kind != NEVER_ALLOWED

    def raise_failure(self) -> None:
        runs, crashes, self._unjudged, self._crashes = self._unjudged, self._crashes, [], []
        for run in runs if self._review else ():
            self._review(run)  # type: ignore[misc]
        for run in runs:
            if errors := [f for f in run.findings if f.fails and not self._allows(f)]:
                raise _failure(errors, run)
            if run.outputs is None and not crashes:
                warnings.warn(
                    f"{run.name} did not finish ({run.findings[0].kind}), so its outputs are NaNs "
                    "or large integers, not results.",
                    stacklevel=1,
                )
        if crashes:
            raise crashes[0]


_next = jax.jit(lambda x: x + 1)


def _drain() -> None:
    """Each device runs its programs in order, so an empty one finishes after all the rest."""
    jax.effects_barrier()
    with no_mesh():
        jax.block_until_ready(
            [_next(jax.device_put(np.int32(0), d)) for d in jax.local_devices(backend="cpu")]
        )


def check_kinds(kinds: Collection[str]) -> Collection[str]:
    kinds = (kinds,) if isinstance(kinds, str) else kinds
    if not isinstance(kinds, Collection) or not all(isinstance(kind, str) for kind in kinds):
        raise PallasLabError(
            f"allow takes a list of kinds of finding, such as ['race'], not {kinds!r}."
        )
    if unknown := sorted(set(kinds) - set(KINDS)):
        raise PallasLabError(
            f"No kind of finding is called {unknown[0]!r}. The kinds are {', '.join(KINDS)}."
        )
    return kinds


def default_topology(topology: Topology | str | None) -> Topology:
    return resolve(topology or Topology.smallest(len(jax.local_devices(backend="cpu"))))


def use_cpu_devices(name: str) -> Topology:
    """Before JAX starts: gives it a CPU device for each device of the slice, and nothing else."""
    topology = Topology(name)
    count = len(topology.devices)
    if jax.config.jax_num_cpu_devices != count or jax.config.jax_platforms != "cpu":
        try:
            jax.config.update("jax_platforms", "cpu")
            jax.config.update("jax_num_cpu_devices", count)
        except RuntimeError:
            raise PallasLabError(
                f"JAX has already started, so it cannot be given {count} CPU devices."
            ) from None
    return topology


@contextlib.contextmanager
def watching(
    topology: Topology,
    on_call: Callable[[Traced], None] | None,
    allow: Collection[str],
    options: dict[str, Any],
    review: Callable[[Run], object] | None = None,
) -> Iterator[list[Run]]:
    """`simulating`, with each call also shown to `on_call`.

    `review` sees each run before it is judged, and may replace its findings.
    """
    for part in (self_test.verdicts, self_test.interception):
        self_test.require(part, simulate_unproved)
    session = _Session(Options.of(options), allow, on_call, review)
    cpu = None if jax.default_backend() == "cpu" else jax.local_devices(backend="cpu")[0]
    on_cpu = contextlib.nullcontext() if cpu is None else jax.default_device(cpu)
    try:
        with (
            on_cpu,
            intercepted(topology, session.handle, session.after_program, session.on_lowering),
        ):
            yield session.runs
    except Exception:  # A wrong kernel is the likelier cause of whatever the block raised.
        _drain()
        session.raise_failure()
        raise
    _drain()
    session.raise_failure()


def simulating(
    topology: Topology | str | None = None, *, allow: Collection[str] = (), **options: Any
) -> contextlib.AbstractContextManager[list[Run]]:
    """Sends every Pallas TPU call inside the block to the simulator, whatever `interpret=` says.

    The calls may be eager, or under `jax.jit`, `jax.grad` and `jax.shard_map` on CPU devices. An
    error finding raises `KernelError` from the call, or from the jitted function that made it.
    Unwritten memory is a finding only if it reaches an output of that function.

    Args:
      topology: Or its name. By default the smallest v5e slice with a chip for each CPU device.
      allow: Kinds of finding that do not raise.
      **options: As for `simulate`.

    Returns:
      A context manager. It gives a list that gains a `Run` for each call.
    """
    return watching(default_topology(topology), None, check_kinds(allow), options)
