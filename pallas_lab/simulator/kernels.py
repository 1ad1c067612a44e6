"""One kernel call on one device: its operands, barriers, cores and grid."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from pallas_lab.primitives import events
from pallas_lab.primitives.calls import KernelCode
from pallas_lab.simulator import regions
from pallas_lab.simulator.core import Core
from pallas_lab.simulator.memory import Buffer
from pallas_lab.simulator.pipeline import Stream
from pallas_lab.simulator.scheduler import Gate

Coroutine = Generator[Any, Any, Any]


def _split(code: KernelCode, extents: Sequence[int], core_count: int) -> list[list[range]]:
    """Each core's part of the grid. The first parallel axis that divides evenly is split."""
    whole = [range(extent) for extent in extents]
    axes = [axis for axis in code.kernel.parallel if extents[axis] > 1]
    count = next(iter(code.kernel.bodies[0].cores), core_count)
    if count == 1 or not axes:
        return [whole]
    axis = next((n for n in axes if extents[n] % count == 0), max(axes, key=extents.__getitem__))
    share = -(-extents[axis] // count)
    return [
        [*whole[:axis], whole[axis][n * share : (n + 1) * share], *whole[axis + 1 :]]
        for n in range(count)
    ]


def _arrays(core: Core, code: KernelCode, values: Sequence[Any], core_count: int) -> list[Buffer]:
    """The device's buffer behind each operand."""
    kernel, machine = code.kernel, core.machine
    aliased = {operand.alias for operand in kernel.operands}
    buffers: list[Buffer] = []
    given = iter(values)
    for n, operand in enumerate(kernel.operands):
        ref, key = operand.ref, (core.call, "array", n)
        var = machine.array_of(operand)
        value = None if operand.is_output else next(given)
        if operand.alias is not None:
            buffer = buffers[operand.alias]
            buffer.shared = True
        elif operand.is_output:
            buffer = core.buffer(key, var, on_device=True)
        elif isinstance(value, Buffer):
            buffer = value
        elif kernel.passes_semaphores and (core.number, id(value)) in machine.in_flight:
            buffer = machine.in_flight[core.number, id(value)]
        else:
            private = n in aliased or (ref in code.stored and not operand.tiling)
            data = (
                None
                if value is None
                else np.array(value, var.dtype, copy=True if private else None)
            )
            buffer = core.buffer_holding(key, var, data, on_device=True)
            buffer.shared = n in aliased
        buffer.shared |= core_count > 1 and (operand.is_output or not operand.tiling)
        buffers.append(buffer)
    return buffers


@dataclasses.dataclass
class _Share:
    """One core's part in a call."""

    core: Core
    code: KernelCode
    extents: Sequence[int]
    grid: list[range]
    refs: list[Buffer] = dataclasses.field(default_factory=list)
    streams: list[tuple[int, Stream]] = dataclasses.field(default_factory=list)
    owned: list[Buffer] = dataclasses.field(default_factory=list)

    def open(self, arrays: list[Buffer]) -> None:
        """Allocates the core's own memory, and loads the operands that are not pipelined."""
        core, kernel = self.core, self.code.kernel
        for n, (operand, array) in enumerate(zip(kernel.operands, arrays, strict=True)):
            ref = operand.ref
            if operand.tiling:
                stream = Stream(
                    core, operand, array, self.code.operand_sites[n], ref in self.code.stored
                )
                self.streams.append((n, stream))
                self.owned += stream.slots()
                array = stream.slot
            elif ref.space == "smem" and not (operand.is_output or operand.array.space):
                data = None if array.data is None else array.data.copy()
                array = core.buffer_holding((core.call, ref.number), ref, data)
            self.refs.append(array)
        scratch = [core.buffer((core.call, ref.number), ref) for ref in kernel.scratch]
        self.refs += scratch
        self.owned += (buffer for buffer in scratch if not buffer.var.semaphore)
        for n, stream, origin in self._whole():
            if not stream.is_output:
                stream.fetch(origin, ())
            elif kernel.operands[n].alias is not None:
                stream.preload(origin)
        for _, stream, origin in self._whole():
            stream.advance(origin)

    def _whole(self) -> list[tuple[int, Stream, tuple[int, ...]]]:
        tilings = ((n, stream, self.code.kernel.operands[n].tiling) for n, stream in self.streams)
        return [(n, s, (0,) * len(t.index_map.outputs)) for n, s, t in tilings if t and t.whole]

    def close(self) -> None:
        for _, stream, origin in self._whole():
            if stream.is_output:
                stream.write_back(origin)
        for _, stream in self.streams:
            stream.drain()
        for buffer in self.owned:
            buffer.release()

    def run_grid(self) -> Coroutine:
        core, code, refs, extents = self.core, self.code, self.refs, self.extents
        body, record, site = code.body, core.record, code.sites["step"]
        whole = {n for n, _, _ in self._whole()}
        piped = [(k, n, stream) for k, (n, stream) in enumerate(self.streams) if n not in whole]
        inputs = [(k, stream, stream.ahead) for k, _, stream in piped if not stream.is_output]
        outputs = [(k, stream) for k, _, stream in piped if stream.is_output]
        untiled = [ref for ref, o in zip(refs, code.kernel.operands, strict=False) if not o.tiling]
        upcoming = (
            (step, code.index_maps(core, *untiled, *step)) for step in itertools.product(*self.grid)
        )
        window = collections.deque(itertools.islice(upcoming, max([1, *(a for _, _, a in inputs)])))
        nothing = previous = (None,) * len(self.streams)
        fetched = list(nothing)
        for k, stream, ahead in inputs:
            for step, indices in itertools.islice(window, ahead):
                if indices[k] != fetched[k]:
                    stream.fetch(indices[k], step)
                    fetched[k] = indices[k]
        shows_steps = bool(self.grid) and not code.kernel.bodies[0].cores
        while window:
            step, indices = window[0]
            if shows_steps:
                record((events.STEP, site, step))
            if (later := next(upcoming, None)) is not None:
                window.append(later)
            for k, stream, ahead in inputs:
                if ahead < len(window) and (index := window[ahead][1][k]) != fetched[k]:
                    stream.fetch(index, window[ahead][0])
                    fetched[k] = index
            for k, n, stream in piped:
                if indices[k] != previous[k]:
                    stream.advance(indices[k])
                    refs[n] = stream.slot
            yield from body(core, *extents, *step, *refs)
            window.popleft()
            previous, following = indices, window[0][1] if window else nothing
            for k, stream in outputs:
                if indices[k] != following[k]:
                    stream.write_back(indices[k])
            core.machine.steps_done += 1
            core.fuel -= 1
            if core.fuel < 0:
                core.refuel(site)
        for _, stream in outputs:
            stream.drain()


def _run_share(share: _Share, cores: tuple[int, ...]) -> Coroutine:
    core, sites = share.core, share.code.sites
    machine = core.machine
    if share.code.kernel.entry_barrier and core.index == 0 and core.layout.axes:
        everyone = tuple(machine.devices[device][0].number for device in core.layout.devices)
        yield from machine.meet(core, sites["device_barrier"], (core.call, "devices"), everyone)
    if len(cores) > 1:
        yield from machine.meet(core, sites["core_barrier"], (core.call, cores, "in"), cores)
    if core.index:
        core.record((events.ENTER, sites["enter"], core.call))
    yield from share.run_grid()
    if len(cores) > 1:
        share.close()
        if core.index:
            core.record((events.EXIT, sites["exit"], core.call))
        yield from machine.meet(core, sites["core_barrier"], (core.call, cores, "out"), cores)


def _run_second(share: _Share, arrays: list[Buffer], cores: tuple[int, ...]) -> Coroutine:
    core = share.core
    yield from core.machine.meet(
        core, share.code.sites["core_barrier"], (core.call, cores, "start"), cores
    )
    share.open(arrays)
    yield from _run_share(share, cores)


def run_kernel(
    core: Core, code: KernelCode, extents: Sequence[int], values: Sequence[Any]
) -> Coroutine:
    """Runs on the device's first core, and gives the outputs."""
    kernel, machine = code.kernel, core.machine
    extents = [max(extent, 0) for extent in extents]
    machine.expect_steps(code.sites["step"], math.prod(extents))
    grids = _split(code, extents, len(core.siblings))
    shares = [_Share(c, code, extents, grid) for c, grid in zip(core.siblings, grids, strict=False)]
    cores = tuple(share.core.number for share in shares)
    call = core.occurrence(code.sites["enter"])
    for sibling in core.siblings:
        sibling.call = call
    arrays = _arrays(core, code, values, len(shares))
    gate = Gate(len(shares) - 1)
    for share in shares[1:]:
        machine.scheduler.spawn(share.core, _run_second(share, arrays, cores), gate)
    if len(shares) > 1:
        yield from machine.meet(core, code.sites["core_barrier"], (call, cores, "start"), cores)
    shares[0].open(arrays)
    core.record((events.ENTER, code.sites["enter"], call))
    for sibling in core.siblings:
        sibling.entered.add(call)
    machine.scheduler.stir()
    yield from _run_share(shares[0], cores)
    if gate.remaining:
        yield gate
    core.record((events.EXIT, code.sites["exit"], call))
    if len(shares) == 1:
        shares[0].close()
    results = _results(core, code, arrays)
    if kernel.passes_semaphores:
        machine.record.open_calls.add(call)
    else:
        for buffer in arrays:
            if not any(buffer is other for other in values):
                buffer.release()
    for sibling in core.siblings:
        sibling.call = None
        sibling.written_back.clear()
    return results


def _results(core: Core, code: KernelCode, arrays: list[Buffer]) -> list[Any]:
    results = []
    for operand, array, (site, _) in zip(
        code.kernel.operands, arrays, code.operand_sites, strict=True
    ):
        if code.kernel.passes_semaphores:
            if array.data is not None:
                core.machine.in_flight[core.number, id(array.data)] = array
        elif operand.is_output and array.written is not None:
            core.touch(site, array, regions.whole(array.var.shape), "output")
        if operand.is_output:
            results.append(array if operand.ref.semaphore else array.data)
    return results
