"""Records each compilation in this process, and works out why it happened."""

import collections
import contextlib
import dataclasses
import os
import threading
import traceback
from collections.abc import Callable

import pallas_lab
from pallas_lab.compiler import log
from pallas_lab.compiler.recompilation import FIRST, reason_for
from pallas_lab.frontend.interception import compile_events
from pallas_lab.frontend.interception.jit_calls import Call
from pallas_lab.frontend.tracing.sources import is_authors
from pallas_lab.results.finding import Location

_PACKAGE = os.path.dirname(pallas_lab.__file__) + os.sep
_REMEMBERED_FUNCTIONS = 4096
_REMEMBERED_CALLS = 64


@dataclasses.dataclass(frozen=True)
class Compilation:
    """One function, compiled for one set of arguments.

    Attributes:
      target: `jax` for JAX's own backend, `libtpu` for `lab.compile`.
      arguments: Their types. `~` marks a weak type.
      cached: Whether the machine code came from a cache.
      repeat: Whether the function had been compiled before.
      reason: Why it was compiled.
      location: The line that called it.
    """

    name: str
    target: str
    arguments: str
    trace_seconds: float
    lower_seconds: float
    compile_seconds: float
    cached: bool
    repeat: bool
    reason: str
    location: Location | None

    @property
    def seconds(self) -> float:
        return self.trace_seconds + self.lower_seconds + self.compile_seconds


@dataclasses.dataclass
class _Pending:
    trace_seconds: float = 0.0
    lower_seconds: float = 0.0
    explanation: str = ""
    types: str = ""
    call: Call | None = None


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.pending: dict[str, _Pending] = collections.defaultdict(_Pending)
        self.explanation = ""
        self.cache_hit = False


class Monitor:
    """Listens to JAX and to `lab.compile` for as long as it has subscribers."""

    def __init__(self) -> None:
        self._subscribers: list[Callable[[Compilation], None]] = []
        self._listening = contextlib.ExitStack()
        self._thread = _ThreadState()
        self._seen: dict[str, collections.deque[Call]] = {}

    def subscribe(self, subscriber: Callable[[Compilation], None]) -> None:
        if not self._subscribers:
            self._seen.clear()
            self._listening.enter_context(compile_events.listening(self))
            log.listeners.append(self._compiled_by_libtpu)
            self._listening.callback(log.listeners.remove, self._compiled_by_libtpu)
        self._subscribers.append(subscriber)

    def unsubscribe(self, subscriber: Callable[[Compilation], None]) -> None:
        if subscriber in self._subscribers:
            self._subscribers.remove(subscriber)
        if not self._subscribers:
            self._listening.close()

    def explained(self, text: str) -> None:
        self._thread.explanation = text

    def lowering(self, name: str, types: str) -> None:
        self._thread.pending[_bare(name)].types = types

    def cache_hit(self) -> None:
        self._thread.cache_hit = True

    def finished(self, stage: str, name: str, seconds: float, call: Call | None) -> None:
        state, name = self._thread, _bare(name)
        if stage == "trace":
            if len(state.pending) > _REMEMBERED_FUNCTIONS:  # Most traces are never compiled.
                state.pending.clear()
            # JAX explains a trace when it ends, so inner functions have had their turn.
            state.pending[name] = _Pending(seconds, explanation=state.explanation, call=call)
            state.explanation = ""
        elif stage == "lower":
            state.pending[name].lower_seconds = seconds
        else:
            pending, cached = state.pending.pop(name, _Pending()), state.cache_hit
            state.cache_hit, pending.call = False, call or pending.call
            location, is_ours = _caller()
            if not is_ours:
                reason = self._reason(name, pending)
                times = (pending.trace_seconds, pending.lower_seconds, seconds)
                repeat = reason != FIRST
                self._publish(
                    Compilation(
                        name, "jax", pending.types, *times, cached, repeat, reason, location
                    )
                )

    def _reason(self, name: str, now: _Pending) -> str:
        if len(self._seen) > _REMEMBERED_FUNCTIONS:
            self._seen.clear()
        earlier = self._seen.setdefault(name, collections.deque(maxlen=_REMEMBERED_CALLS))
        call = now.call or Call(name, {("type", "the arguments"): now.types})
        reason = reason_for(call, earlier, now.explanation)
        earlier.append(call)
        return reason

    def _compiled_by_libtpu(self, name: str, steps: log.Log) -> None:
        trace, lower, start, compiling = (
            sum(step.seconds for step in steps if step.stage == stage)
            for stage in ("trace", "lower", "start", "compile")
        )
        last = [step for step in steps if step.stage != "warning"][-1]
        times = (trace, lower, start + compiling)
        self._publish(
            Compilation(name, "libtpu", "", *times, last.cached, False, last.message, _caller()[0])
        )

    def _publish(self, compilation: Compilation) -> None:
        for subscriber in list(self._subscribers):
            subscriber(compilation)


def _bare(name: str) -> str:
    return name[4:-1] if name.startswith("jit(") and name.endswith(")") else name


def _caller() -> tuple[Location | None, bool]:
    """The author's innermost line, and whether Pallas Lab's own work lies between it and here."""
    is_ours = False
    for frame, line in traceback.walk_stack(None):
        file = frame.f_code.co_filename
        if is_authors(file):
            return Location.at(file, line), is_ours
        is_ours |= file.startswith(_PACKAGE) and frame.f_globals["__name__"] not in (
            __name__,
            compile_events.__name__,
        )
    return None, is_ours


monitor = Monitor()
