"""A progress bar that appears only if a run lasts, and names the phase that it is in."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

_PATIENCE_SECONDS, _REDRAW_SECONDS = 2.0, 0.5
_current = threading.local()


class Progress:
    """A thread of its own redraws it, since tracing and the checks report no steps."""

    def __init__(self, name: str) -> None:
        self.name, self._phase, self._began = name, "", time.monotonic()
        self._counts: tuple[int, int, int] | None = None
        self._bar: Any = None
        self._is_outdated = False
        self._drawing, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._keep_drawing, daemon=True).start()

    def enter(self, phase: str) -> None:
        if (phase, None) != (self._phase, self._counts):
            self._phase, self._counts, self._is_outdated = phase, None, True
            self._draw()

    def __call__(self, steps_done: int, steps_expected: int, event_count: int) -> None:
        self._counts = steps_done, steps_expected, event_count
        if self._is_outdated:
            self._is_outdated = False
            self._draw()

    def _keep_drawing(self) -> None:
        while not self._closed.wait(_REDRAW_SECONDS):
            self._draw()

    def _draw(self) -> None:
        if (seconds := time.monotonic() - self._began) < _PATIENCE_SECONDS:
            return
        from tqdm import tqdm  # A widget would not survive reopening the notebook.

        text = f"{self.name}: {self._phase}"
        if counts := self._counts:
            text += f", {counts[0]:,}/{counts[1]:,} steps, {counts[2]:,} events"
        with self._drawing:
            if not self._closed.is_set():
                if self._bar is None:
                    self._bar = tqdm(bar_format="{desc}", leave=False)
                self._bar.set_description_str(f"{text} [{tqdm.format_interval(seconds)}]")

    def close(self) -> None:
        self._closed.set()
        with self._drawing:
            if self._bar is not None:
                self._bar.close()


@contextlib.contextmanager
def showing(name: str, phase: str | None = None) -> Iterator[Progress]:
    """The bar of the call that this is part of. Without a phase, that call's phase stands."""
    if (progress := getattr(_current, "progress", None)) is not None:
        progress.name = name
        if phase:
            progress.enter(phase)
        yield progress
        return
    with contextlib.closing(Progress(name)) as progress:
        try:
            _current.progress = progress
            progress.enter(phase or "running")
            yield progress
        finally:
            _current.progress = None
