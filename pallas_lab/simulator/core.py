"""A TensorCore, as the generated code sees it."""

import collections
import functools
import math
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from pallas_lab.primitives import events
from pallas_lab.primitives.faults import Fault, unsupported
from pallas_lab.primitives.generator import Generator
from pallas_lab.primitives.mxu import MatrixUnits
from pallas_lab.program.ir import MeshLayout, Var, bits
from pallas_lab.simulator import regions
from pallas_lab.simulator.memory import Buffer, Semaphore, garbage_value
from pallas_lab.simulator.record import Moment, Touch
from pallas_lab.simulator.regions import Region
from pallas_lab.simulator.scheduler import WHEN_IDLE
from pallas_lab.simulator.windows import Steps

if TYPE_CHECKING:
    from pallas_lab.simulator.machine import Machine

_FUEL = 32  # Loop iterations between looks at the limits and the progress bar.


class Core:
    """Attributes:
    siblings: The cores of its device, itself included.
    call: Names the kernel call that it is in, the same way on every device.
    entered: The calls that it has entered.
    coordinates: Its index along each axis of the current mesh.
    """

    def __init__(self, machine: "Machine", number: int, index: int, log: list[Any]) -> None:
        self.machine, self.number, self.index = machine, number, index
        self.events, self.record = log, log.append
        self.siblings: list[Core] = []
        self.call: Hashable = None
        self.entered: set[Hashable] = set()
        self.layout = MeshLayout((), ())
        self.coordinates: dict[str, int] = {}
        self.fuel = _FUEL
        self.occurrences: collections.Counter[Hashable] = collections.Counter()
        self.written_back: set[tuple[Any, ...]] = set()
        self._buffers: dict[Hashable, Buffer] = {}
        self._peers: dict[Hashable, Core] = {}
        self._counted = 0
        self._reported: set[Hashable] = set()

    @functools.cached_property
    def generator(self) -> Generator:
        return Generator()

    @functools.cached_property
    def mxu(self) -> MatrixUnits:
        return MatrixUnits()

    @property
    def now(self) -> Moment:
        return Moment(self.number, len(self.events))

    def occurrence(self, what: Hashable) -> tuple[Hashable, int]:
        self.occurrences[what] += 1
        return what, self.occurrences[what]

    def power_off(self) -> None:
        """Frees all values: the record keeps the buffers, but only for their names."""
        for buffer in self._buffers.values():
            if not buffer.var.semaphore:
                buffer.release()
        self._buffers.clear()

    # The mesh

    def join(self, layout: MeshLayout, position: int) -> None:
        sizes = [size for _, size in layout.axes]
        indices = np.unravel_index(position, sizes) if sizes else ()
        self.layout, self._peers = layout, {}
        self.coordinates = {name: int(n) for (name, _), n in zip(layout.axes, indices, strict=True)}

    def axis_index(self, axes: tuple[str, ...], coordinates: dict[str, int] | None = None) -> int:
        sizes, index = dict(self.layout.axes), 0
        for axis in axes:
            index = index * sizes[axis] + (coordinates or self.coordinates)[axis]
        return index

    def at_coordinates(self, coordinates: dict[str, int]) -> "Core":
        """The first core of the device at these mesh coordinates."""
        if not self.layout.axes:
            return self.siblings[0]
        position = self.axis_index(tuple(self.coordinates), coordinates)
        return self.machine.devices[self.layout.devices[position]][0]

    def peer(self, site: int, along: tuple[Any, ...], indices: tuple[int, ...]) -> "Core":
        key = site, indices
        if key not in self._peers:
            self._peers[key] = self._find_peer(site, along, indices)
        return self._peers[key]

    def _find_peer(self, site: int, along: tuple[Any, ...], indices: tuple[int, ...]) -> "Core":
        sizes, coordinates, core = dict(self.layout.axes), dict(self.coordinates), self.index
        for axes, index in zip(along, indices, strict=True):
            extent = len(self.siblings) if axes is None else math.prod(sizes[axis] for axis in axes)
            if not 0 <= index < extent:
                name = "core" if axes is None else ", ".join(axes) or "device"
                self.refuse_device_id(site, f"names {name}={index}, outside 0 to {extent - 1}")
            if axes is None:
                core = index
            for axis in reversed(axes or ()):
                index, coordinates[axis] = divmod(index, sizes[axis])
        return self.at_coordinates(coordinates).siblings[core]

    def await_entry(self, peer: "Core") -> Iterator[Any]:
        """Lets a peer enter the kernel first if it can, so that its operands are in place."""
        while self.call not in peer.entered and (yield WHEN_IDLE):
            pass

    # Memory

    def buffer(self, key: Hashable, var: Var, on_device: bool = False) -> Buffer:
        """The buffer of this name, which holds garbage if it is new."""
        home = self.siblings[0] if on_device else self
        buffer = home._buffers.get(key)
        if buffer is None:
            buffer = home._buffers[key] = Buffer(key, var, home.number, on_device)
            if var.semaphore:
                self.machine.record.semaphores += buffer.data
        if buffer.data is None:
            self.machine.fill(buffer)
        return buffer

    def buffer_holding(self, key: Hashable, var: Var, data: Any, on_device: bool = False) -> Buffer:
        home = self.siblings[0] if on_device else self
        buffer = home._buffers.setdefault(key, Buffer(key, var, home.number, on_device))
        buffer.data, buffer.written, buffer.given = data, None, True
        return buffer

    def counterpart(self, other: Buffer) -> Buffer:
        """This core's buffer for another core's."""
        return self.buffer(other.key, other.var, other.on_device)

    def allocate(self, var: Var, start: Any) -> Buffer:
        if isinstance(start, Buffer):
            return start
        key, on_device = self.occurrence((self.call, var.number)), self.call is None
        if start is None:
            return self.buffer(key, var, on_device)
        return self.buffer_holding(key, var, np.array(start), on_device)

    def garbage(self, site: int, var: Var) -> np.ndarray:
        touch = Touch(self.now, site, var, None, regions.whole(var.shape), "read")
        self.machine.record.touches.setdefault((self.number, site, var), touch)
        return np.full(var.shape, self.machine.garbage_for(var))

    def stray(self, site: int, buffer: Buffer, steps: Steps) -> Any:
        """A load of a scalar from outside its ref."""
        if self.machine.stray is None:
            return buffer.window(site, steps).read()
        try:
            buffer.window(site, steps)
        except Fault as fault:
            found = self.now, fault.with_traceback(None)
            self.machine.record.strays.setdefault((self.number, site), found)
        return garbage_value(buffer.var.dtype, self.machine.stray)[()]

    def touch(self, site: int, buffer: Buffer, region: Region, how: str = "read") -> None:
        """Notes it if a region that is being used has unwritten elements."""
        touches, key = self.machine.record.touches, (self.number, site, buffer.var)
        if key not in touches and (gap := buffer.unwritten_in(region)) is not None:
            touches[key] = Touch(self.now, site, buffer.var, buffer, gap, how)

    def _clear_slot(self, site: int, buffer: Buffer, slot: int) -> None:
        if buffer.data is not None:
            buffer.data[slot] = self.machine.garbage_for(buffer.var)
        if self.machine.mode.arithmetic:
            buffer.forget_slot(slot)
            self.record(
                (events.CLEAR, site, buffer, (slot, slot + 1, *regions.whole(buffer.var.shape[1:])))
            )

    # DMAs and semaphores

    def copy(self, event: tuple[Any, ...]) -> None:
        """Accounts for a DMA whose data has just been moved."""
        _, site, source, taken, target, filled, size_bytes, sent, received = event
        source.shared = target.shared = True
        if source.written is not None and taken not in source.written:
            self.touch(site, source, taken, "copy")
        if target.written is not None:
            target.cover(filled)
        self.record(event)
        for semaphore in (sent, received):
            if semaphore is not None:
                semaphore.value += semaphore.credit(size_bytes)
                if semaphore.waiter is not None:
                    self.machine.scheduler.wake(semaphore)

    def write_back(self, event: tuple[Any, ...]) -> None:
        """A DMA by which `emit_pipeline` leaves an output block."""
        _, site, slots, taken, target, filled = event[:6]
        self.copy(event)
        if slots.var not in self.machine.reloaded:
            self.leave_block(site, slots, target, filled)
            if len(taken) > len(filled) or taken[1] - taken[0] == 1 < slots.var.shape[0]:
                self._clear_slot(site, slots, taken[0])

    def leave_block(self, site: int, pipeline: Hashable, target: Buffer, region: Region) -> None:
        """Reports a block that was left before, unless it is empty."""
        key = pipeline, target, region
        if key in self.written_back and regions.intersection(region, region) is not None:
            message = f"the block {target.describe(region)} is written back, then entered again"
            hint = (
                "An output block is never loaded again, so it loses what it held. Order the grid "
                "so that the steps of one block are consecutive: a reduction's axis goes last."
            )
            self.report(
                Fault("output-revisit", site, message, hint),
                Moment(self.number, len(self.events) - 1),
            )
        self.written_back.add(key)

    def end_pipeline(self, target: Buffer) -> None:
        """The next `emit_pipeline` may write the same blocks, even from the same buffers."""
        self.written_back -= {key for key in self.written_back if key[1] is target}

    def copy_windows(
        self,
        site: int,
        source: Buffer,
        source_steps: Steps,
        target: Buffer,
        target_steps: Steps,
        sent: Semaphore | None,
        received: Semaphore | None,
        role: str,
        add: bool,
    ) -> None:
        """A DMA between any two views."""
        padded = 1.0
        if role == "fetch":
            source_steps, target_steps, padded = _trim(source, site, source_steps, target_steps)
        elif role:
            target_steps, source_steps, padded = _trim(target, site, target_steps, source_steps)
        taken, filled = source.window(site, source_steps), target.window(site, target_steps)
        if math.prod(taken.shape) != math.prod(filled.shape) or taken.dtype != filled.dtype:
            ends = [f"{end.dtype.name}{list(end.shape)}" for end in (taken, filled)]
            message = (
                f"a DMA copies {ends[0]} of {source.var.name} into {ends[1]} of {target.var.name}"
            )
            raise Fault("out-of-bounds", site, message, "Give both ends the same shape and dtype.")
        if role == "fetch" and target_steps and isinstance(slot := target_steps[0][1][0], int):
            self._clear_slot(site, target, slot)
        if target.data is not None:
            if add:
                self.touch(site, target, filled.region)
            moved = taken.read().reshape(filled.shape)
            filled.write(filled.read() + moved if add else moved)
        size_bytes = round(math.prod(filled.shape) * padded) * bits(filled.dtype) // 8
        event = (
            events.COPY,
            site,
            source,
            taken.region,
            target,
            filled.region,
            size_bytes,
            sent,
            received,
        )
        (self.write_back if role == "write-back" else self.copy)(event)

    def signal(self, site: int, semaphore: Semaphore, amount: int) -> None:
        if amount < 0:
            if semaphore.core != self.number or semaphore.value < -amount:
                self.refuse(site, "a negative signal that is remote or takes the count below zero")
            self.record((events.WAIT, site, semaphore, 0, -amount))
        else:
            self.record((events.SIGNAL, site, semaphore, amount))
        semaphore.value += amount
        if semaphore.waiter is not None:
            self.machine.scheduler.wake(semaphore)

    def poll(self, site: int, semaphore: Semaphore, steers: bool) -> int:
        """Having seen a count orders what follows, just as a wait for it would."""
        if steers:
            self.machine.record.polls.setdefault((self.number, site), (self.now, site))
            event = events.WAIT, site, semaphore, semaphore.value, 0
            if not self.events or self.events[-1] != event:
                self.record(event)
        return semaphore.value

    # Reports and limits

    def note(self, site: int, text: str, shown: bool) -> None:
        self.record((events.NOTE, site, text))
        if shown:
            self.machine.show(self, text)

    def report(self, fault: Fault, at: Moment) -> None:
        """Notes a fault that the core survives, once for each site."""
        if (fault.kind, fault.site) not in self._reported:
            self._reported.add((fault.kind, fault.site))
            self.machine.record.faults.append((at, fault))

    def check_finite(self, site: int, given: tuple[Any, ...], made: tuple[Any, ...]) -> None:
        def holds(test: Any, values: tuple[Any, ...]) -> bool:
            return any(test(value).any() for value in values)

        if "nan" in self._reported or not holds(lambda value: ~np.isfinite(value), made):
            return
        is_nan = holds(np.isnan, made)
        if not holds(np.isnan, given) and (is_nan or not holds(np.isinf, given)):
            self._reported.add("nan")
            operation = self.machine.record.sites[site].name
            message = f"{operation} makes {'a NaN' if is_nan else 'an infinity'}"
            self.report(
                Fault("nan", site, message, "Check the range of this line's operands."), self.now
            )

    def fail_check(self, site: int, message: str) -> NoReturn:
        raise Fault("failed-check", site, message)

    def refuse(self, site: int, what: str) -> NoReturn:
        raise unsupported(site, what)

    def refuse_device_id(self, site: int, problem: str) -> NoReturn:
        hint = "Wrap a neighbour's index with %, which is never negative; lax.rem can be."
        raise Fault(
            "bad-device-id", site, f"device_id {problem}", hint if "outside" in problem else ""
        )

    def refuse_loop(self, site: int) -> NoReturn:
        message = f"a loop has not ended after {self.machine.limits.max_steps:,} iterations"
        raise Fault("limit", site, message, "If it is meant to run longer, raise max_steps=.")

    def refuel(self, site: int) -> None:
        self.fuel, added = _FUEL, len(self.events) - self._counted
        self._counted += added
        self.machine.advance(site, max(added, _FUEL // 4))


def _trim(array: Buffer, site: int, own: Steps, slot: Steps) -> tuple[Steps, Steps, float]:
    """Cuts an edge block of `emit_pipeline` down to the array, which it overhangs.

    Also gives the ratio of the bytes that the DMA counts to those left.
    """
    if not own or not slot or own[-1][0] != "index" or slot[-1][0] != "index":
        return own, slot, 1.0
    shape = array.window(site, own[:-1]).shape
    dims, other, ratio = list(own[-1][1]), list(slot[-1][1]), 1.0
    axes = [[n for n, dim in enumerate(side) if isinstance(dim, tuple)] for side in (dims, other)]
    for axis, twin in zip(reversed(axes[0]), reversed(axes[1]), strict=False):
        start, size, stride = dims[axis]
        if 0 < (left := shape[axis] - start) < size:
            dims[axis], other[twin] = (start, left, stride), (other[twin][0], left, 1)
            ratio *= size / left
    return (*own[:-1], ("index", tuple(dims))), (*slot[:-1], ("index", tuple(other))), ratio
