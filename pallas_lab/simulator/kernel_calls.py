"""One kernel call on one device: its operands, its cores and the barriers between them."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from pallas_lab.program.ir import CoreKind, Scope, Var
from pallas_lab.record.events import Enter, Exit
from pallas_lab.record.run_record import Place
from pallas_lab.record.storage import CallId
from pallas_lab.simulator.buffers import Buffer, Semaphore
from pallas_lab.simulator.code import Coroutine, KernelCode
from pallas_lab.simulator.conditions import Value
from pallas_lab.simulator.core import Core
from pallas_lab.simulator.grid import Share
from pallas_lab.simulator.scheduler import Gate

_FINISHED = Var((), None, "semaphore", "regular", "subcores that have finished")


def _split(code: KernelCode, extents: Sequence[int], count: int) -> list[list[range]]:
    """Each core's part of the grid. The first parallel axis that divides evenly is split."""
    whole = [range(extent) for extent in extents]
    axes = [axis for axis in code.kernel.parallel if extents[axis] > 1]
    if count == 1 or not axes:
        return [whole]
    axis = next((n for n in axes if extents[n] % count == 0), max(axes, key=extents.__getitem__))
    share = -(-extents[axis] // count)
    return [
        [*whole[:axis], whole[axis][n * share : (n + 1) * share], *whole[axis + 1 :]]
        for n in range(count)
    ]


def _shares(core: Core, code: KernelCode, extents: Sequence[int]) -> list[Share]:
    shares, device = [], core.device
    for body, run in zip(code.kernel.bodies, code.bodies, strict=True):
        if not body.cores:
            grids = _split(code, extents, core.world.record.topology.generation.cores_per_device)
            cores = (device.core(Place(body.kind, n)) for n in itertools.count())
            shares += [Share(c, code, run, extents, g) for g, c in zip(grids, cores, strict=False)]
            continue
        for position in np.ndindex(*body.cores):
            group = 0 if body.kind is CoreKind.TENSOR else position[0]
            number = 0 if body.kind is CoreKind.SCALAR else position[-1]
            member = device.core(Place(body.kind, number, group))
            shares.append(Share(member, code, run, (), [], position))
    return shares


def in_flight(core: Core, value: Value) -> Buffer | None:
    """The buffer behind an array, if a DMA that outlived its kernel may be using it."""
    if isinstance(value, Buffer):
        return value
    return core.world.memory.in_flight.get((core.number, id(value)))


def take_over(core: Core, buffer: Buffer) -> Buffer:
    """A buffer in flight is about to be written. The values made of it must not change."""
    if buffer.data is not None:
        known = core.world.memory.in_flight
        known.pop((core.number, id(buffer.data)), None)
        buffer.data = buffer.data.copy()
        known[core.number, id(buffer.data)] = buffer
    return buffer


def _arrays(core: Core, code: KernelCode, values: Sequence[Value], several: bool) -> list[Buffer]:
    """The device's buffer behind each operand."""
    kernel, call = code.kernel, core.device.call
    aliased = {operand.alias for operand in kernel.operands}
    buffers: list[Buffer] = []
    given = iter(values)
    for n, (operand, var) in enumerate(zip(kernel.operands, code.arrays, strict=True)):
        key, scope = (call, "array", n), Scope.CORE if var.semaphore else Scope.DEVICE
        value = None if operand.is_output else next(given)
        private = n in aliased or (operand.ref in kernel.stored_refs and not operand.tiling)
        known = in_flight(core, value)
        if operand.alias is not None:
            buffer = buffers[operand.alias]
            buffer.shared = True
        elif operand.is_output:
            buffer = core.buffer(key, var, scope)
        elif known and (operand.array.space or kernel.passes_semaphores or not private):
            buffer = take_over(core, known) if private and not operand.array.space else known
        else:
            if known:  # XLA copies it.
                core.load(code.operand_sites[n][0], known, known.whole)
                value = known.data
            data = None if value is None else np.array(value, var.dtype, copy=private or None)
            buffer = core.holding(key, var, data, scope)
            buffer.shared |= n in aliased
        if operand.tiling:
            buffer.shared |= operand.is_output and (several or operand.tiling.may_overlap)
        else:
            buffer.shared |= several
        buffers.append(buffer)
    return buffers


class _Call:
    """The first TensorCore leads a call, whether or not it has a share in it.

    Without one, it only starts the subcores, and goes on until it needs their results.
    """

    def __init__(self, leader: Core, code: KernelCode, call: CallId, shares: list[Share]) -> None:
        self.leader, self.code, self.id = leader, code, call
        self.own = next((share for share in shares if share.core is leader), None)
        self.others = [share for share in shares if share is not self.own]
        self.cores = (leader.number, *(share.core.number for share in self.others))

    def _meet(self, core: Core, stage: str) -> Coroutine:
        """A subcore's launch comes before it is in, so that holds up the TensorCore too."""
        if self.others:
            key, sites = (self.id, self.leader.number, stage), self.code.sites
            is_launch = stage == "in" and core.place.kind is not CoreKind.TENSOR
            site = sites.subcore_launch if is_launch else sites.core_barrier
            yield from core.meet(site, key, self.cores)

    def _finished(self) -> Semaphore:
        return self.leader.buffer((self.id, "finished"), _FINISHED).semaphores[0]

    def _follow(self, share: Share, arrays: list[Buffer]) -> Coroutine:
        core, sites = share.core, self.code.sites
        yield from self._meet(core, "start")
        yield from share.open(arrays)
        yield from self._meet(core, "in")
        core.record(Enter(sites.enter, self.id))
        yield from share.run_grid()
        yield from share.close()
        core.record(Exit(sites.exit, self.id))
        if self.own:
            yield from self._meet(core, "out")
        else:
            core.signal(sites.join, self._finished(), 1)

    def lead(self, arrays: list[Buffer]) -> Coroutine:
        core, sites, own, device = self.leader, self.code.sites, self.own, self.leader.device
        gate = Gate(len(self.others))
        for share in self.others:
            core.world.scheduler.spawn(share.core.number, self._follow(share, arrays), gate)
        yield from self._meet(core, "start")
        if own:
            yield from own.open(arrays)
        core.record(Enter(sites.enter, self.id))
        device.entered.add(self.id)
        core.world.scheduler.announce_entry(core.number)
        if self.code.kernel.entry_barrier and device.layout.axes:
            yield from core.meet(sites.device_barrier, (self.id, "devices"), device.leaders())
        yield from self._meet(core, "in")
        if own:
            yield from own.run_grid()
        if own and self.others:
            yield from own.close()
            yield from self._meet(core, "out")
        if gate.remaining:
            yield gate
        if own is None:  # The values are there already, but the record shows the overlap.
            core.unit(_Unjoined).append(self)
            return
        core.record(Exit(sites.exit, self.id))
        if not self.others:
            yield from own.close()

    def join(self) -> Coroutine:
        sites, count = self.code.sites, len(self.others)
        yield from self.leader.wait(sites.join, self._finished(), count, count)
        self.leader.record(Exit(sites.exit, self.id))


class _Unjoined(list[_Call]):
    pass


def join_sparsecores(core: Core) -> Coroutine:
    while core.unit(_Unjoined):
        yield from core.unit(_Unjoined).pop().join()


def run_kernel(
    core: Core, code: KernelCode, extents: Sequence[int], values: Sequence[Value]
) -> Coroutine:
    """Runs on the device's first core, and gives the outputs."""
    extents = [max(int(np.reshape(extent, ())), 0) for extent in extents]
    shares = _shares(core, code, extents)
    core.world.expect_steps(code.sites.step, math.prod(extents) if extents else len(shares))
    call = core.device.call = core.occurrence(code.sites.enter)
    arrays = _arrays(core, code, values, len(shares) > 1)
    yield from _Call(core, code, call, shares).lead(arrays)
    core.device.call = None
    if code.kernel.passes_semaphores:
        core.world.record.open_calls.add(call)
        return _leave_open(core, code, call, arrays)
    results = []
    for operand, array, (site, _) in zip(
        code.kernel.operands, arrays, code.operand_sites, strict=True
    ):
        if operand.is_output:
            core.touch(site, array, array.whole, "output")
            results.append(array.data)
    outside = [in_flight(core, value) for value in values]
    for array in arrays:
        if array not in outside:
            array.release()
    return results


def _leave_open(core: Core, code: KernelCode, call: CallId, arrays: list[Buffer]) -> list[Value]:
    """The results of a kernel whose DMAs may go on. A buffer stands for values not computed."""
    for array in arrays:
        if array.data is not None:
            core.world.memory.in_flight[core.number, id(array.data)] = array
    outputs = [a for o, a in zip(code.kernel.operands, arrays, strict=True) if o.is_output]
    for array in outputs:
        array.origin = array.origin or call
        for semaphore in array.semaphores:
            semaphore.origin = array.origin
    return [array if array.data is None else array.data for array in outputs]
