"""A progress bar that appears only if a run lasts."""

import time
from typing import Any

_PATIENCE_SECONDS = 2.0


class Progress:
    def __init__(self, name: str) -> None:
        self._name, self._began = name, time.monotonic()
        self._bar: Any = None

    def __call__(self, steps_done: int, steps_expected: int, event_count: int) -> None:
        if self._bar is None:
            if time.monotonic() - self._began < _PATIENCE_SECONDS:
                return
            from tqdm import tqdm  # A widget would not survive reopening the notebook.

            self._bar = tqdm(
                desc=f"Simulating {self._name}",
                total=steps_expected,
                initial=steps_done,
                unit=" steps",
                leave=False,
                miniters=0,
            )
        self._bar.total = steps_expected
        self._bar.set_postfix_str(f"{event_count:,} events", refresh=False)
        self._bar.update(steps_done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
