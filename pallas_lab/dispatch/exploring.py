"""`lab.explore`: searches the arguments that steer a kernel for a fault, and shrinks it."""

import dataclasses
import numbers
from collections.abc import Callable, Hashable
from typing import Any

import cachetools
import hypothesis
import jax
import numpy as np
from hypothesis.strategies import SearchStrategy

from pallas_lab.dispatch.counting_bar import counting
from pallas_lab.dispatch.simulation import Options, execute
from pallas_lab.dispatch.source_lines import lines_of
from pallas_lab.errors import KernelError, PallasLabError
from pallas_lab.frontend.tracing.tracer import Traced, trace
from pallas_lab.program.ir import Frame
from pallas_lab.results.finding import Location
from pallas_lab.results.run import Run
from pallas_lab.text import plural, table_text
from pallas_lab.topology import Topology

MOST_EXAMPLES = 1_000_000
_KEPT_TRACES = 32
_LINES_SHOWN = 10
_VALUES_SHOWN = 32


@dataclasses.dataclass(repr=False)
class Exploration:
    """What `lab.explore` found.

    Attributes:
      examples: How many cases were simulated, those of the shrinking included.
      args, run: The smallest faulty case; None if there was none.
      never_ran: The lines of kernels that no case ran.
      interrupted: Whether an interrupt ended the search, or the shrinking.
    """

    name: str
    examples: int = 0
    args: tuple[Any, ...] | None = None
    run: Run | None = None
    never_ran: tuple[Location, ...] = ()
    interrupted: bool = False
    arg_names: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether the search came to its end, and no case had an error."""
        return self.run is None and not self.interrupted

    def raise_on_error(self) -> "Exploration":
        """Raises `KernelError` for a faulty case; else returns this."""
        if self.run is not None:
            error = KernelError([f for f in self.run.findings if f.fails], self)
            error.add_note(self._case_text())
            raise error
        if self.interrupted:
            raise PallasLabError("The search was interrupted.")
        return self

    def _case_text(self) -> str:
        named = zip(self.arg_names, jax.tree.leaves(self.args), strict=True)
        rows = [("", name, _value_text(value)) for name, value in named]
        return f"The smallest faulty case found:\n{table_text(rows)}"

    def __repr__(self) -> str:
        verdict = "no errors" if self.run is None else "a fault"
        head = f"{self.name}: {verdict} in {plural(self.examples, 'case')}"
        parts = [head + " (interrupted)" * self.interrupted]
        if self.run is not None:
            parts += [self._case_text(), *(str(f) for f in self.run.findings if f.fails)]
        elif self.never_ran:
            rows = [("", place, place.source[:80]) for place in self.never_ran[:_LINES_SHOWN]]
            more = "; .never_ran has them all" * (len(self.never_ran) > len(rows))
            parts.append(
                f"No case ran these lines, so they are not checked{more}:\n{table_text(rows)}"
            )
        else:
            parts[0] += ", which ran every line"
        return "\n\n".join(parts)


def _value_text(value: Any) -> str:
    if np.size(value) <= _VALUES_SHOWN and not jax.dtypes.issubdtype(
        jax.typeof(value).dtype, jax.dtypes.extended
    ):
        return str(np.asarray(value).tolist())
    return f"{value.dtype}{list(value.shape)}"


class _Faulty(Exception):
    """Tells Hypothesis to shrink the case."""


class _Search:
    def __init__(
        self, fn: Callable[..., Any], topology: Topology | str | None, options: Options
    ) -> None:
        self._fn, self._topology, self._options = fn, topology, options
        # The function cannot be edited during the search, so one trace serves for each shape.
        self._traces = cachetools.LRUCache[Hashable, Traced](_KEPT_TRACES)
        self._ran: set[Frame] = set()
        self._idle: dict[Frame, Location] = {}
        self.found = Exploration(getattr(fn, "__name__", "function"))

    def _traced(self, args: tuple[Any, ...]) -> Traced:
        leaves, tree = jax.tree.flatten(args)
        names = "shape", "dtype", "weak_type", "sharding"
        key = tree, *((type(x), *(getattr(x, name, None) for name in names)) for x in leaves)
        if key not in self._traces:
            self._traces[key] = trace(self._fn, args, self._topology)
        return dataclasses.replace(self._traces[key], args=tuple(leaves))

    def attempt(self, args: object) -> None:
        if not isinstance(args, tuple | list):
            raise PallasLabError(
                f"The strategy must give a tuple of arguments, not a {type(args).__name__}. "
                "Use hypothesis.strategies.tuples(...)."
            )
        traced, found = self._traced(tuple(args)), self.found
        run = execute(traced, self._options)
        idle = {(place.file, place.line): place for place in run.never_ran}
        ran = lines_of(traced) - idle.keys()
        self._ran |= ran
        self._idle |= idle
        found.name, found.examples = run.name, found.examples + 1
        found.never_ran = tuple(self._idle[line] for line in sorted(self._idle.keys() - self._ran))
        if not run.ok:
            # Hypothesis ends by running the smallest case again.
            found.args, found.run, found.arg_names = tuple(args), run, traced.arg_names
            raise _Faulty
        hypothesis.target(len(ran), label="lines that ran")


def explore(
    fn: Callable[..., Any],
    strategy: SearchStrategy[Any],
    *,
    topology: Topology | str | None = None,
    max_examples: int = 100,
    seed: int = 0,
    progress: bool = True,
    **options: Any,
) -> Exploration:
    """Simulates `fn` on cases that a strategy draws, and shrinks the first fault that it finds.

    The search favours cases that run more lines of the kernels. An interrupt keeps what is done.

    Args:
      fn: An unmodified JAX function.
      strategy: A Hypothesis strategy of argument tuples. `lab.strategies` has parts for one.
      topology: As for `simulate`.
      max_examples: How many cases to try before a fault is found. Shrinking takes more.
      seed: The same seed tries the same cases.
      progress: Show a progress bar.
      **options: As for `simulate`.
    """
    if not isinstance(strategy, SearchStrategy):
        raise PallasLabError(
            f"strategy must be a Hypothesis strategy of argument tuples, not {strategy!r:.80}."
        )
    if not isinstance(max_examples, numbers.Integral) or not 1 <= max_examples <= MOST_EXAMPLES:
        raise PallasLabError(f"max_examples is from 1 to {MOST_EXAMPLES:,}, not {max_examples!r}.")
    if not isinstance(seed, numbers.Integral):
        raise PallasLabError(f"seed must be an integer, not {seed!r}.")
    search = _Search(fn, topology, Options.of(options))
    crashes: list[Exception] = []
    with counting("Exploring", int(max_examples), progress) as advance:

        @hypothesis.seed(int(seed))
        @_settings(int(max_examples))
        @hypothesis.given(strategy)
        def attempt(args: object) -> None:
            try:
                search.attempt(args)
            except _Faulty:
                raise
            except Exception as error:  # A wrong call is not a case to shrink.
                crashes.append(error)
                raise _Stop from None
            advance(min(search.found.examples, int(max_examples)))

        try:
            attempt()
        except (_Faulty, _Stop):
            pass
        except KeyboardInterrupt:
            search.found.interrupted = True
        except hypothesis.errors.Flaky:
            if search.found.run is None:  # Otherwise that case did fail, whatever followed.
                raise
        except hypothesis.errors.Unsatisfiable:
            raise PallasLabError(
                "The strategy gave no case: its filters reject them all."
            ) from None
    if crashes:
        raise crashes[0]
    return search.found


class _Stop(BaseException):
    """Ends the search at once, which an `Exception` would not."""


def _settings(max_examples: int) -> hypothesis.settings:
    phases = hypothesis.Phase.generate, hypothesis.Phase.target, hypothesis.Phase.shrink
    return hypothesis.settings(
        max_examples=max_examples,
        phases=phases,
        deadline=None,
        database=None,
        derandomize=False,
        report_multiple_bugs=False,
        print_blob=False,
        verbosity=hypothesis.Verbosity.quiet,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
