"""`lab.lint`, `lab.compile`, `lab.compile_for` and `lab.compile_log`."""

import numbers
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pallas_lab.compiler import service
from pallas_lab.compiler.comparisons import ChipReports
from pallas_lab.compiler.log import Log, LogEntry
from pallas_lab.compiler.report import CompileReport
from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.tracing.tracer import Traced, trace
from pallas_lab.topology import GENERATIONS, Topology, resolve

if TYPE_CHECKING:
    from pallas_lab.views.compile_log import CompileLog


def _timed_trace(
    fn: Callable[..., Any], args: Sequence[Any], topology: Topology | str | None
) -> tuple[Traced, Log]:
    start = time.perf_counter()
    traced = trace(fn, args, topology)
    return traced, Log([LogEntry("trace", time.perf_counter() - start, "to a jaxpr")])


def lint(
    fn: Callable[..., Any], *args: Any, topology: Topology | str | None = None
) -> CompileReport:
    """Says whether `fn(*args)` will compile and fit, from Pallas lowering and our own rules.

    It needs neither a TPU nor libtpu, and reports every problem at once.

    Args:
      fn: Any JAX function.
      *args: Pytrees of arrays, scalars or `jax.ShapeDtypeStruct`s.
      topology: The slice to check for. By default that of the function's mesh, else v5e.

    Returns:
      The report. A certain rejection is an error in it, and a likely one a warning.
    """
    traced, steps = _timed_trace(fn, args, topology)
    return service.lint_traced(traced, steps=steps)


def compile(
    fn: Callable[..., Any],
    *args: Any,
    topology: Topology | str | None = None,
    timeout_seconds: float = service.TIMEOUT_SECONDS,
) -> CompileReport:
    """Compiles `fn(*args)` with the real TPU compiler. No TPU is needed, and nothing runs.

    Without libtpu it gives the findings of `lint`, and is never `ok`.

    Args:
      fn: Any JAX function. Kernels that pass `interpret=` are compiled for real all the same.
      *args: Pytrees of arrays, scalars or `jax.ShapeDtypeStruct`s.
      topology: The slice to compile for. By default that of the function's mesh, else v5e.
      timeout_seconds: How long the compiler may take.

    Returns:
      The report. A rejection is a finding in it, not an exception.
    """
    if not isinstance(timeout_seconds, numbers.Real) or not timeout_seconds > 0:
        raise PallasLabError(f"timeout_seconds must be a positive number, not {timeout_seconds!r}.")
    traced, steps = _timed_trace(fn, args, topology)
    return service.compile_traced(traced, timeout_seconds=float(timeout_seconds), steps=steps)


def compile_for(
    fn: Callable[..., Any],
    *args: Any,
    topologies: Sequence[Topology | str] = tuple(GENERATIONS),
    mesh: Mapping[str, int] | None = None,
    timeout_seconds: float = service.TIMEOUT_SECONDS,
) -> ChipReports[CompileReport]:
    """Compiles `fn(*args)` for several chips.

    Args:
      fn: The function. With `mesh`, a function that takes a mesh and returns the function.
      *args: As for `compile`.
      topologies: By default, a slice of four chips of every generation.
      mesh: The shape of a mesh to make on each topology, such as `{"x": 4}`.
      timeout_seconds: How long the compiler may take for each.

    Returns:
      The reports by topology name. They print as a table, and `.table` is a DataFrame.
    """
    if isinstance(topologies, str) or not isinstance(topologies, Sequence) or not topologies:
        raise PallasLabError(
            f"topologies takes a list such as ['v5e', 'v6e:2x4'], not {topologies!r}."
        )
    targets = dict.fromkeys(map(resolve, topologies))
    meshes = [target.mesh(mesh) if mesh else None for target in targets]
    return ChipReports(
        [
            compile(
                fn if on is None else fn(on),
                *args,
                topology=target,
                timeout_seconds=timeout_seconds,
            )
            for target, on in zip(targets, meshes, strict=True)
        ]
    )


def compile_log() -> "CompileLog":
    """Starts recording every JAX compilation in this process, and why each one happened.

    Returns:
      The log, which displays as a live table. `stop()` it, or use it in a `with` block.
    """
    from pallas_lab.views.compile_log import CompileLog

    return CompileLog()
