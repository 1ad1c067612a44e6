"""A program with its arguments, which can be run as often as the checks and the debugger need."""

import dataclasses
from typing import Any

import numpy as np

from pallas_lab.collector import without_collection
from pallas_lab.dispatch.preparing import BORROWED_BYTES, prepare, snapshot
from pallas_lab.dispatch.progress import showing
from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.tracing.tracer import Traced
from pallas_lab.record.run_record import Record
from pallas_lab.simulator.code import ProgramCode
from pallas_lab.simulator.conditions import Conditions, Mode
from pallas_lab.simulator.machine import run_program
from pallas_lab.simulator.python_tuning import on_one_thread


def _checksums(array: np.ndarray) -> bytes:
    """The sum of each page, which is several times quicker than a copy or a hash."""
    raw = array.reshape(-1).view(np.uint8)
    pages, rest = np.split(raw, [raw.size // 4096 * 4096])
    return pages.view(np.uint64).reshape(-1, 512).sum(1).tobytes() + rest.tobytes()


class Replay:
    """Attributes:
    conditions: Those of the run that it repeats.
    """

    def __init__(self, traced: Traced, mode: Mode, conditions: Conditions) -> None:
        self.prepared, self.mode, self.conditions = prepare(traced, mode), mode, conditions
        self.arguments = snapshot(traced, self.prepared)
        self._borrowed = [
            (name, value, _checksums(value))
            for name, given, value in zip(
                traced.arg_names, traced.args, self.arguments, strict=True
            )
            if isinstance(given, np.ndarray)
            and value is not None
            and given.nbytes >= BORROWED_BYTES
        ]
        self._has_run = False
        self.traced = dataclasses.replace(traced, args=())

    def __call__(self, *, watched: bool = False, **changes: Any) -> Record:
        """Runs it with these changes to the conditions, in code that can meet them.

        `watched` is for a listener that reads what loads and stores use.
        """
        conditions = dataclasses.replace(self.conditions, **changes)
        observed, pauses = conditions.observer is not None, conditions.hold is not None
        if not (observed or pauses or watched):
            return self.run(self.prepared.code, conditions)
        mode = dataclasses.replace(self.mode, observed=observed, pauses=pauses, watched=True)
        return self.run(prepare(self.traced, mode).code, conditions)

    def run(self, code: ProgramCode, conditions: Conditions) -> Record:
        for name, value, sums in self._borrowed if self._has_run else ():
            if _checksums(value) != sums:
                raise PallasLabError(
                    f"Argument {name} has changed since this run, and was too large to copy. "
                    "Simulate again to see its values."
                )
        self._has_run = True
        with (
            without_collection(),
            self.traced.value_settings(),
            on_one_thread(self.prepared.has_small_matmuls),
            showing(self.traced.name) as progress,
        ):
            conditions = dataclasses.replace(conditions, progress=progress)
            return run_program(code, self.traced.topology, conditions, self.arguments)
