"""What a live run can be asked afterwards, by running it again.

Most runs are asked nothing, so the modules that answer are loaded on first use.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from pallas_lab.dispatch.replaying import Replay
from pallas_lab.errors import PallasLabError
from pallas_lab.primitives import custom
from pallas_lab.program.ir import Frame
from pallas_lab.record.run_record import Record
from pallas_lab.results.finding import Finding
from pallas_lab.results.named_value import NamedValue
from pallas_lab.results.run import Run
from pallas_lab.simulator.capture import Stamp, capture

if TYPE_CHECKING:
    from pallas_lab.stepping.collecting import Wanted
    from pallas_lab.stepping.stepped_code import Recorder, SteppedCode
    from pallas_lab.stepping.stepper import Stepper


def _device_named(record: Record, device: str | int) -> int:
    known = {log.device_name: log.device for log in record.cores}
    if isinstance(device, numbers.Integral) and 0 <= device < len(record.mesh.devices):
        return record.mesh.devices[device]
    if isinstance(device, str) and (name := device.replace(" ", "")) in known:
        return known[name]
    first, *others = known
    span = f"{first!r} to {others[-1]!r}" if others else repr(first)
    raise PallasLabError(f"There is no device {device!r}. This run has {span}.")


def _step_indices(step: int | Sequence[int]) -> tuple[int, ...]:
    indices = np.atleast_1d(step)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise PallasLabError(f"step is the grid indices, such as 3 or (0, 2), not {step!r}.")
    return tuple(indices.tolist())


class Inspector:
    """Attributes:
    record: That of the run, without its outputs.
    """

    def __init__(self, replay: Replay, record: Record) -> None:
        self.replay, self.record = replay, record

    def event_values(self, stamps: Iterable[Stamp]) -> dict[Stamp, np.ndarray]:
        run = functools.partial(self.replay, watched=True)
        return capture(run, stamps, is_late=self.replay.conditions.is_late)

    @functools.cached_property
    def code(self) -> SteppedCode:
        from pallas_lab.frontend.conversion.with_origins import convert_with_origins
        from pallas_lab.stepping.naming import find_points
        from pallas_lab.stepping.stepped_code import stepped_code

        traced, pauses = self.replay.traced, self.replay.conditions.hold is not None
        mode = dataclasses.replace(self.replay.mode, pauses=pauses, watched=True)
        key = "stepped", mode, self.replay.prepared.code.program
        if key not in traced.derived:
            with traced.value_settings():
                program, origins = convert_with_origins(traced)
                custom.adopt(program.main)
                traced.derived[key] = stepped_code(program, find_points(program, origins), mode)
        return traced.derived[key]

    @functools.cached_property
    def stepper(self) -> Stepper:
        from pallas_lab.stepping.stepper import Stepper

        is_late = self.replay.conditions.is_late is not None
        return Stepper(self.code, self.record, self.run_with, has_late_copies=is_late)

    def kernel_lines(self) -> list[Frame]:
        """Every line that adds to a kernel, those of helpers included."""
        calls = (op for op in self.replay.prepared.code.program.main.walk() if op.name == "kernel")
        lines: dict[Frame, None] = {}
        for call in calls:
            for frames in {op.frames for op in call.params["kernel"].walk()}:
                lines |= dict.fromkeys(frame for frame in frames if frame not in call.frames)
        return sorted(lines)

    def run_with(self, recorder: Recorder) -> None:
        from pallas_lab.stepping.stepped_code import SeenEnough

        conditions = dataclasses.replace(self.replay.conditions, listener=recorder)
        with contextlib.suppress(SeenEnough):
            faults = self.replay.run(self.code.code, conditions).faults
            known = {fault.kind for _, fault in self.record.faults}
            for _, fault in faults:
                if fault.kind == "internal-error" and fault.kind not in known:
                    raise PallasLabError(f"The replay failed, which is our fault: {fault.message}")

    def witness(self, finding: Finding) -> Run:
        from pallas_lab.dispatch.witnessing import witness_run

        return witness_run(self.replay, finding, Inspector)

    def collect(
        self,
        wanted: Wanted,
        accepts: Callable[[int, tuple[int, ...]], bool] = lambda core, step: True,
    ) -> list[tuple[int, NamedValue]]:
        from pallas_lab.stepping import collecting

        self.run_with(collector := collecting.Collector(self.record, wanted, accepts))
        return collector.values()

    def values(
        self,
        name: str,
        line: int | None,
        device: str | int | None,
        step: int | Sequence[int] | None,
    ) -> list[NamedValue]:
        from pallas_lab.stepping import collecting

        if not isinstance(name, str):
            raise PallasLabError(f"Give the variable's name as a string, not {name!r}.")
        points, logs = self.code.points, self.record.cores
        if not (wanted := collecting.assignments(points, [name])):
            raise collecting.unknown_name(name, collecting.names_in(points))
        if line is not None:
            lines = sorted({one.line for listed in wanted.values() for one, _ in listed})
            if not (wanted := collecting.at_line(points, name, line)):
                raise PallasLabError(
                    f"{name} has no value at line {line!r}. It is given one at line "
                    f"{', '.join(map(str, lines))}."
                )
        chosen = None if device is None else _device_named(self.record, device)
        indices = None if step is None else _step_indices(step)
        ranks = {len(kernel.step) for kernel in self.code.code.program.kernels()}
        if indices is not None and len(indices) not in ranks:
            raise PallasLabError(
                f"step has {len(indices)} indices, and the grid has {max(ranks)} axes."
            )

        def accepts(core: int, at: tuple[int, ...]) -> bool:
            return chosen in (None, logs[core].device) and indices in (None, at)

        found = sorted(self.collect(wanted, accepts), key=lambda pair: pair[0])
        return [value for _, value in found]
