"""The devices of one run, and what they share."""

import copy
import dataclasses
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from pallas_lab.frontend.tracing.tracer import on_host
from pallas_lab.primitives import events
from pallas_lab.primitives.calls import ProgramCode
from pallas_lab.primitives.faults import Fault
from pallas_lab.program.ir import MeshLayout, Operand, Var
from pallas_lab.simulator import kernels, xla_collectives
from pallas_lab.simulator.core import Core
from pallas_lab.simulator.memory import Buffer, garbage_value
from pallas_lab.simulator.record import Lane, Meeting, Record
from pallas_lab.simulator.scheduler import Scheduler
from pallas_lab.topology import Topology

_FORCED_ROUNDS = 3
_CHANGED_BY_RUNNING = ("faults", "touches", "strays", "polls", "halted")


@dataclasses.dataclass(frozen=True)
class Limits:
    """Attributes:
    max_steps: Iterations of one `while` loop, or of a loop with run-time bounds.
    max_events: Events of all cores together.
    """

    max_steps: int = 200_000
    max_events: int = 5_000_000


@dataclasses.dataclass(frozen=True)
class Conditions:
    """What can differ between two runs of one program on the same arguments.

    Attributes:
      garbage: What unwritten memory holds; `garbage_in` overrides it by a variable's number.
      stray: The garbage that a scalar load outside its ref gives; None makes it a fault.
      quiet: Print nothing, and skip callbacks that return nothing.
      seed: Run the cores in a random order.
      progress: Called now and then with the grid steps done and expected, and the events so far.
      new_log: Makes the list to which a core, given by number, appends its events.
    """

    limits: Limits = dataclasses.field(default_factory=Limits)
    garbage: str = "nan"
    garbage_in: Mapping[int, str] = dataclasses.field(default_factory=dict)
    stray: str | None = "zero"
    quiet: bool = False
    seed: int | None = None
    progress: Callable[[int, int, int], None] | None = None
    new_log: Callable[[int], list[Any]] | None = None


def _device_name(mesh: MeshLayout, device: int) -> str:
    if not mesh.axes or device not in mesh.devices:
        return f"id={device}"
    indices = np.unravel_index(mesh.devices.index(device), [size for _, size in mesh.axes])
    return ",".join(f"{name}={n}" for (name, _), n in zip(mesh.axes, indices, strict=True))


class Machine:
    run_kernel = staticmethod(kernels.run_kernel)
    run_sharded = staticmethod(xla_collectives.run_sharded)
    run_collective = staticmethod(xla_collectives.run_collective)

    def __init__(self, code: ProgramCode, topology: Topology, conditions: Conditions) -> None:
        self._code, self._conditions = code, conditions
        self.mode, self.limits, self.quiet = code.unit.mode, conditions.limits, conditions.quiet
        self.reloaded, self.stray = code.reloaded, conditions.stray
        mesh = code.unit.program.mesh
        self.record = Record(topology, mesh, code.unit.sites, [])
        self.scheduler = Scheduler(self.record, conditions.seed)
        self.devices = {device: self._new_device(device) for device in code.devices}
        self.in_flight: dict[tuple[int, int], Buffer] = {}
        self.steps_done = self._steps_expected = self._events = 0
        self._meetings: dict[Hashable, Meeting] = {}
        self._array_vars: dict[Var, Var] = {}

    def _new_device(self, device: int) -> list[Core]:
        lanes, cores = self.record.lanes, []
        count = self.record.topology.generation.cores_per_device
        name, new_log = _device_name(self.record.mesh, device), self._conditions.new_log
        for index in range(count):
            log = new_log(len(lanes)) if new_log else []
            cores.append(Core(self, len(lanes), index, log))
            lanes.append(
                Lane(device, index, name, f"{name} core {index}" if count > 1 else name, log)
            )
        for core in cores:
            core.siblings = cores
        return cores

    def run(self, arguments: Sequence[Any]) -> Record:
        inputs = self._code.unit.program.main.inputs
        values = [
            value.item() if var.is_index and value is not None else value
            for value, var in zip(arguments, inputs, strict=True)
        ]
        first = next(iter(self.devices.values()))[0]
        main = self.scheduler.spawn(first, self._code.main(first, *values))
        with on_host(), np.errstate(all="ignore"):
            self.scheduler.run()
            self.record.outputs = None if main.result is None else list(main.result)
            self.record.blocked = self.scheduler.blocked()
            if self.record.blocked and not self.record.halted:
                self._find_signallers()
        for semaphore in self.record.semaphores:
            semaphore.waiter = None
        for cores in self.devices.values():
            for core in cores:
                core.power_off()
        return self.record

    def _find_signallers(self) -> None:
        """Lets the deadlocked cores go on for a while, off the record, to see who would signal."""
        record, self.quiet = self.record, True
        lengths = [len(lane.events) for lane in record.lanes]
        kept = {name: copy.copy(getattr(record, name)) for name in _CHANGED_BY_RUNNING}
        self.limits = Limits(1000, self._events + 1000 * len(lengths))
        for _ in range(_FORCED_ROUNDS):
            self.scheduler.force()
            self.scheduler.run()
        signallers: dict[Any, tuple[int, int]] = {}
        for core, (lane, length) in enumerate(zip(record.lanes, lengths, strict=True)):
            for event in lane.events[length:]:
                credited = {events.COPY: event[7:], events.SIGNAL: event[2:3]}.get(event[0], ())
                for semaphore in credited:
                    signallers.setdefault(semaphore, (core, event[1]))
            del lane.events[length:]
        vars(record).update(kept)
        signallers.pop(None, None)
        record.blocked = [
            dataclasses.replace(one, signaller=signallers.get(one.semaphore))
            for one in record.blocked
        ]

    def record_everywhere(self, event: tuple[Any, ...]) -> None:
        for cores in self.devices.values():
            cores[0].record(event)

    def array_of(self, operand: Operand) -> Var:
        """Describes the array behind an operand, under the name of its ref."""
        ref = operand.ref
        if operand.tiling is None:
            return ref
        if ref not in self._array_vars:
            number = operand.array.number
            self._array_vars[ref] = Var(
                operand.array.shape, ref.dtype, "hbm", None, ref.name, None, number
            )
            self._array_vars[self._array_vars[ref]] = ref
        return self._array_vars[ref]

    def garbage_for(self, var: Var) -> Any:
        conditions = self._conditions
        return garbage_value(var.dtype, conditions.garbage_in.get(var.number, conditions.garbage))

    def fill(self, buffer: Buffer) -> bool:
        """Gives a buffer fresh garbage, if its values are computed at all."""
        var = buffer.var
        if (
            not self._code.unit.wants(var)
            and self._array_vars.get(var) not in self._code.unit.steering
        ):
            return False
        buffer.data = np.empty(var.shape, var.dtype)
        buffer.data[...] = self.garbage_for(var)
        if self.mode.arithmetic:
            buffer.forget()
        return True

    def meet(
        self,
        core: Core,
        site: int,
        key: Hashable,
        cores: tuple[int, ...],
        brings: Any = None,
        follows: tuple[int, ...] | None = None,
    ) -> Generator[Any, Any, Meeting]:
        """Blocks until all of `cores` have come. The chip would wait only for `follows`."""
        meeting = self._meetings.get(key) or self._meetings.setdefault(key, Meeting(cores))
        meeting.arrivals[core.number] = brings
        if len(meeting.arrivals) < len(cores):
            yield site, meeting
        else:
            del self._meetings[key]
            self.scheduler.release(meeting.waiters)
        core.record((events.MEET, site, meeting, follows))
        return meeting

    def show(self, core: Core, text: str) -> None:
        if not self.quiet:
            several = len(self.devices) > 1 or core.index
            print(f"[{self.record.lanes[core.number].name}] {text}" if several else text)

    def expect_steps(self, site: int, count: int) -> None:
        self._steps_expected += count
        if count > self.limits.max_events:
            raise self._too_long(site, f"a grid of {count:,} steps would make more than")

    def advance(self, site: int, new_events: int) -> None:
        self._events += new_events
        if self._events > self.limits.max_events:
            raise self._too_long(site, "the run was stopped after")
        if self._conditions.progress:
            self._conditions.progress(self.steps_done, self._steps_expected, self._events)

    def _too_long(self, site: int, what: str) -> Fault:
        hint = "Use smaller shapes, or raise max_events=; an event takes about 200 bytes."
        return Fault("limit", site, f"{what} {self.limits.max_events:,} events", hint)
