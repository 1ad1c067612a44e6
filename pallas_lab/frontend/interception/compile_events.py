"""Hears what JAX says about its own compilations, through its monitoring and its loggers."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import jax

from pallas_lab.frontend.interception.jit_calls import Call, current_call, type_text

_STAGES = {
    "/jax/core/compile/jaxpr_trace_duration": "trace",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "lower",
    "/jax/core/compile/backend_compile_duration": "compile",
}
_CACHE_HIT = "/jax/compilation_cache/cache_hits"
_EXPLAINING_LOGGERS = (
    "jax._src.interpreters.partial_eval",
    "jax._src.pjit",
    "jax._src.compiler",
    "jax._src.compilation_cache",
    "jax._src.linear_util",
)
_LOWERING_LOGGER = "jax._src.interpreters.pxla"
_CACHE_NOTICES = ("CACHE MISS", "persistent cache entry", "persistent compilation cache")


class Listener(Protocol):
    def finished(self, stage: str, name: str, seconds: float, call: Call | None) -> None:
        """A `trace`, `lower` or `compile` stage has ended, for this call if it is known."""

    def explained(self, text: str) -> None:
        """JAX has said why it traced a function."""

    def lowering(self, name: str, types: str) -> None:
        """JAX is about to lower a function for these arguments."""

    def cache_hit(self) -> None:
        """The compilation under way came from the persistent cache."""


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Reports to `listener`, and prints nothing that JAX would not have printed anyway."""
    was_explaining = jax.config.jax_explain_cache_misses
    lowering_logger = logging.getLogger(_LOWERING_LOGGER)
    shown_level = lowering_logger.getEffectiveLevel()

    def on_duration(event: str, duration_secs: float, **details: Any) -> None:
        if event in _STAGES:
            stage, name = _STAGES[event], str(details.get("fun_name", ""))
            listener.finished(stage, name, duration_secs, current_call(stage))

    def on_event(event: str, **details: Any) -> None:
        if event == _CACHE_HIT:
            listener.cache_hit()

    def on_explanation(record: logging.LogRecord) -> bool:
        text = record.getMessage()
        if text.startswith("TRACING CACHE MISS"):
            listener.explained(text)
        return was_explaining or not any(notice in text for notice in _CACHE_NOTICES)

    def on_lowering(record: logging.LogRecord) -> bool:
        values: Any = record.args if isinstance(record.args, tuple) else ()
        if str(record.msg).startswith("Compiling %s with global shapes") and len(values) == 3:
            name, avals, _ = values
            listener.lowering(str(name), ", ".join(map(type_text, avals)))
        return record.levelno >= shown_level

    with contextlib.ExitStack() as undo:
        jax.monitoring.register_event_duration_secs_listener(on_duration)
        undo.callback(jax.monitoring.unregister_event_duration_listener, on_duration)
        jax.monitoring.register_event_listener(on_event)
        undo.callback(jax.monitoring.unregister_event_listener, on_event)
        for name in _EXPLAINING_LOGGERS:
            _filter(undo, logging.getLogger(name), on_explanation)
        _filter(undo, lowering_logger, on_lowering)
        undo.callback(lowering_logger.setLevel, lowering_logger.level)
        lowering_logger.setLevel(logging.DEBUG)
        undo.callback(jax.config.update, "jax_explain_cache_misses", was_explaining)
        jax.config.update("jax_explain_cache_misses", True)
        yield


def _filter(undo: contextlib.ExitStack, logger: logging.Logger, keep: Callable[..., bool]) -> None:
    logger.addFilter(keep)
    undo.callback(logger.removeFilter, keep)
