"""`lab.sweep`: estimates every configuration of a kernel."""

import concurrent.futures
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import cloudpickle
import pandas as pd
from tqdm.auto import tqdm

from pallas_lab.dispatch.estimation import check_compiler, estimate
from pallas_lab.errors import PallasLabError
from pallas_lab.results.display import Pictured
from pallas_lab.text import plural, table_text, time_text
from pallas_lab.topology import Topology, resolve

MOST_CONFIGURATIONS = 10_000
_COLUMNS = ("estimated_seconds", "bound", "status", "reason")
_ROWS_SHOWN = 20
Configuration = dict[str, Any]


class Sweep(Pictured):
    """Attributes:
    table: A row for each configuration, fastest first: its values, `estimated_seconds`, `bound`,
      `status` (`ok`, `rejected`, `faulty`, `failed` or `not run`) and the `reason` if not ok.
    best: The fastest configuration as keyword arguments, or None if none is ok.
    interrupted: Whether an interrupt left some configurations not run.
    """

    def __init__(
        self,
        configurations: list[Configuration],
        outcomes: dict[int, Configuration],
        interrupted: bool,
    ) -> None:
        blank = dict(zip(_COLUMNS, (math.nan, "", "not run", ""), strict=True))
        rows = [values | blank | outcomes.get(n, {}) for n, values in enumerate(configurations)]
        table = pd.DataFrame(rows).sort_values("estimated_seconds", kind="stable")
        self._configurations = [configurations[n] for n in table.index]
        self.table, self.interrupted = table.reset_index(drop=True), interrupted
        self.best = self._configurations[0] if self.table["status"][0] == "ok" else None

    def _rows(self) -> Iterator[tuple[str, Any]]:
        labels = (
            ", ".join(f"{k}={v}" for k, v in values.items()) for values in self._configurations
        )
        return zip(labels, self.table[list(_COLUMNS)].itertuples(), strict=True)

    def plot(self) -> Any:
        """The fastest configurations as bars."""
        from matplotlib.figure import Figure

        rows = [(label, row) for label, row in self._rows() if row.status == "ok"][:_ROWS_SHOWN]
        axes = Figure(figsize=(8, 0.9 + 0.25 * len(rows)), layout="constrained").subplots()
        bars = axes.barh(
            range(len(rows)), [row.estimated_seconds * 1e6 for _, row in rows], color="#0072b2"
        )
        axes.bar_label(
            bars,
            [f"{time_text(row.estimated_seconds)}, {row.bound}" for _, row in rows],
            padding=3,
            fontsize=8,
        )
        axes.set_yticks(range(len(rows)), [label for label, _ in rows], parse_math=False)
        axes.set_xlabel("estimated time, µs", fontsize=8)
        axes.margins(x=0.2)
        axes.invert_yaxis()
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        return axes.figure

    def __repr__(self) -> str:
        counts = ", ".join(
            f"{count} {status}" for status, count in self.table["status"].value_counts().items()
        )
        rows = list(self._rows())
        good = [
            (label, time_text(r.estimated_seconds), f"bound by {r.bound}")
            for label, r in rows
            if r.status == "ok"
        ]
        bad = [(label, r.status, r.reason[:120]) for label, r in rows if r.status != "ok"]
        head = (
            f"{plural(len(rows), 'configuration')}: "
            f"{counts}{' (interrupted)' * self.interrupted}. Times are estimates."
        )
        return f"{head}\n\n{table_text(good[:_ROWS_SHOWN] + bad[:_ROWS_SHOWN], right=[1])}"


def _failure(error: BaseException) -> Configuration:
    return {
        "status": "failed",
        "reason": f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}",
    }


def _try(
    make_fn: Callable[..., Any], args: Any, options: dict[str, Any], values: Configuration
) -> Configuration:
    try:
        run = estimate(make_fn(**values), *args, **options)
        for finding in run.findings:
            if finding.severity == "error":
                status = "rejected" if finding.kind == "compile-error" else "faulty"
                return {"status": status, "reason": str(finding).partition("\n")[0]}
        return {
            "status": "ok",
            "estimated_seconds": run.estimated_seconds,
            "bound": run.summary().bound,
        }
    except Exception as error:
        return _failure(error)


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
    if clash := [name for name in _COLUMNS if name in found[0]]:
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
      compiler: As for `estimate`. With the compiler, what it rejects is dropped.
      executor: Spreads the work, as `ipyparallel.Client().executor()` does.
      progress: Show a progress bar.
    """
    configurations = _configurations(space)
    options = {"topology": topology and resolve(topology), "compiler": check_compiler(compiler)}
    job = functools.partial(_try, make_fn, args, options)
    results: Any = ((n, job(values)) for n, values in enumerate(configurations))
    if executor is not None:
        results = _spread(executor, job, configurations)
    outcomes, interrupted = {}, False
    with tqdm(total=len(configurations), desc="Sweeping", leave=False, disable=not progress) as bar:
        try:
            for n, outcome in results:
                outcomes[n] = outcome
                bar.update()
        except KeyboardInterrupt:
            interrupted = True
        finally:
            results.close()
    return Sweep(configurations, outcomes, interrupted)
