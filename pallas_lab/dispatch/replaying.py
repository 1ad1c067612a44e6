"""A program with its arguments, which can be run as often as the checks and the debugger need."""

import contextlib
import dataclasses
from typing import Any

from pallas_lab.dispatch.preparing import prepare, snapshot
from pallas_lab.dispatch.progress import Progress
from pallas_lab.frontend.tracing.tracer import Traced
from pallas_lab.record.run_record import Record
from pallas_lab.simulator.code import ProgramCode
from pallas_lab.simulator.conditions import Conditions, Mode
from pallas_lab.simulator.machine import run_program
from pallas_lab.simulator.python_tuning import on_one_thread, without_collection


class Replay:
    """Attributes:
    conditions: Those of the run that it repeats.
    """

    def __init__(self, traced: Traced, mode: Mode, conditions: Conditions) -> None:
        self.prepared, self.mode, self.conditions = prepare(traced, mode), mode, conditions
        self.arguments = snapshot(traced, self.prepared)
        self.traced = dataclasses.replace(traced, args=())

    def __call__(self, **changes: Any) -> Record:
        """Runs it with these changes to the conditions, in code that can meet them."""
        conditions = dataclasses.replace(self.conditions, **changes)
        observed, pauses = conditions.observer is not None, conditions.hold is not None
        if not (observed or pauses):
            return self.run(self.prepared.code, conditions)
        mode = dataclasses.replace(self.mode, observed=observed, pauses=pauses)
        return self.run(prepare(self.traced, mode).code, conditions)

    def run(self, code: ProgramCode, conditions: Conditions) -> Record:
        with (
            without_collection(),
            self.traced.value_settings(),
            on_one_thread(self.prepared.has_small_matmuls),
            contextlib.closing(Progress(self.traced.name)) as progress,
        ):
            conditions = dataclasses.replace(conditions, progress=progress)
            return run_program(code, self.traced.topology, conditions, self.arguments)
