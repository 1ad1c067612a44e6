"""`lab.sweep`: estimates every configuration of a kernel."""

import concurrent.futures
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import cloudpickle

from pallas_lab.dispatch.compiling import lint
from pallas_lab.dispatch.counting_bar import counting
from pallas_lab.dispatch.estimation import check_compiler, estimate
from pallas_lab.dispatch.sweep_table import COLUMNS, Configuration, Sweep
from pallas_lab.errors import PallasLabError
from pallas_lab.results.finding import Finding
from pallas_lab.topology import Topology, resolve

MOST_CONFIGURATIONS = 10_000


def _failure(error: BaseException) -> Configuration:
    return {
        "status": "failed",
        "reason": f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}",
    }


def _first_line(finding: Finding) -> str:
    return str(finding).partition("\n")[0]


def _try(
    make_fn: Callable[..., Any], args: Any, options: dict[str, Any], values: Configuration
) -> Configuration:
    checks: list[str] = []
    try:
        fn, findings = make_fn(**values), []
        if not options["compiler"]:
            findings = lint(fn, *args, topology=options["topology"]).findings
            if all(finding.kind == "compile-error" for finding in findings):
                checks.append("lint")
        if all(not finding.fails for finding in findings):
            run = estimate(fn, *args, **options)
            if options["races"] and any(finding.kind == "limit" for finding in run.findings):
                # Loads and stores are events too, so the time alone may yet be had.
                options = options | {"races": False}
                run = estimate(fn, *args, **options)
            findings = [*findings, *run.findings]
            checks += [name for name in ("compiler", "races") if options[name]]
    except Exception as error:
        return _failure(error)
    outcome: Configuration = {"checks": ", ".join(checks)}
    if error_found := next((f for f in findings if f.fails), None):
        status = "rejected" if error_found.kind == "compile-error" else "faulty"
        return outcome | {"status": status, "reason": _first_line(error_found)}
    return outcome | {
        "status": "ok",
        "estimated_seconds": run.estimated_seconds,
        "bound": (summary := run.summary()).bound,
        "basis": summary.basis,
        "reason": _first_line(findings[0]) if findings else "",
    }


def _try_elsewhere(job: bytes, values: bytes) -> Configuration:
    """Both come from the caller of `sweep` by value, so notebook functions travel too."""
    return cloudpickle.loads(job)(cloudpickle.loads(values))


def _spread(
    executor: Any, job: Any, configurations: list[Configuration]
) -> Iterator[tuple[int, Configuration]]:
    try:
        packed = cloudpickle.dumps(job)
    except Exception as error:
        raise PallasLabError(
            f"make_fn or an argument cannot be sent to the executor: {error}. "
            "Build meshes and Pallas calls inside make_fn, not outside it."
        ) from None
    futures: dict[Any, int] = {}
    try:
        for n, values in enumerate(configurations):
            futures[executor.submit(_try_elsewhere, packed, cloudpickle.dumps(values))] = n
        for future in concurrent.futures.as_completed(futures):
            try:
                yield futures[future], future.result()
            except Exception as error:
                yield futures[future], _failure(error)
    finally:
        for future in futures:
            if not future.done():
                with contextlib.suppress(Exception):
                    future.cancel()


def _configurations(space: Any) -> list[Configuration]:
    if isinstance(space, Mapping):
        for name, values in space.items():
            if isinstance(values, str) or not isinstance(values, Iterable):
                raise PallasLabError(f"space[{name!r}] must be a list of values, not {values!r}.")
        choices = (itertools.islice(values, MOST_CONFIGURATIONS + 1) for values in space.values())
        names = list(space)
        space = (
            dict(zip(names, values, strict=True))
            for values in itertools.product(*choices)
            if values
        )
    found = (
        list(itertools.islice(space, MOST_CONFIGURATIONS + 1))
        if isinstance(space, Iterable)
        else []
    )
    if not found or not all(isinstance(values, Mapping) for values in found):
        raise PallasLabError(
            'space is a dict of lists, such as {"block": [128, 256]}, or a list of dicts; and '
            "not empty."
        )
    if len(found) > MOST_CONFIGURATIONS:
        raise PallasLabError(f"A sweep has at most {MOST_CONFIGURATIONS:,} configurations.")
    if clash := [name for name in COLUMNS if name in found[0]]:
        raise PallasLabError(
            f"The table has a column {clash[0]!r} of its own. Rename that parameter."
        )
    return [dict(values) for values in found]


def sweep(
    make_fn: Callable[..., Any],
    space: Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]],
    *args: Any,
    topology: Topology | str | None = None,
    compiler: bool | None = None,
    races: bool = True,
    executor: concurrent.futures.Executor | None = None,
    progress: bool = True,
) -> Sweep:
    """Estimates `make_fn(**configuration)(*args)` for each configuration.

    A configuration that fails gets its reason in the table, and an interrupt keeps what is done.

    Args:
      make_fn: Takes a configuration as keyword arguments, and returns the function.
      space: The values of each parameter, of which every combination is tried; or a list of
        configurations.
      *args: As for `estimate`.
      topology: As for `estimate`.
      compiler: As for `estimate`. What it rejects is dropped; without it, what `lint` does.
      races: Drop the configurations that race, as `faulty`.
      executor: Spreads the work, as `ipyparallel.Client().executor()` does.
      progress: Show a progress bar.
    """
    configurations = _configurations(space)
    options = {
        "topology": topology and resolve(topology),
        "compiler": check_compiler(compiler),
        "races": bool(races),
    }
    job = functools.partial(_try, make_fn, args, options)
    results: Any = ((n, job(values)) for n, values in enumerate(configurations))
    if executor is not None:
        results = _spread(executor, job, configurations)
    outcomes, interrupted = {}, False
    with counting("Sweeping", len(configurations), progress) as advance:
        try:
            for n, outcome in results:
                outcomes[n] = outcome
                advance(len(outcomes))
        except KeyboardInterrupt:
            interrupted = True
        finally:
            results.close()
    return Sweep(configurations, outcomes, interrupted)
