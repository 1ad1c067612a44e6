"""A core of any kind, as the generated code sees it: its log, its memory and its semaphores."""

import collections
import itertools
from collections.abc import Callable, Hashable
from typing import Any, Literal, TypeVar

from pallas_lab.program.ir import CoreKind, MeshLayout, Op, Scope, Var
from pallas_lab.record.events import Event, Load, Meet, Signal, Store, Wait
from pallas_lab.record.faults import Fault, unsupported
from pallas_lab.record.regions import Region
from pallas_lab.record.run_record import Moment, Place, Touch
from pallas_lab.record.storage import CallId
from pallas_lab.simulator.buffers import Buffer, Semaphore
from pallas_lab.simulator.code import Coroutine
from pallas_lab.simulator.conditions import Value
from pallas_lab.simulator.scheduler import ForCount, ForMeeting
from pallas_lab.simulator.world import World

T = TypeVar("T")
_FUEL = 32  # Loop iterations between looks at the limits and the progress bar.
_NO_MESH = MeshLayout((), ())


class Device:
    """Attributes:
    first: The number of its first TensorCore, which runs the program around the kernels.
    layout, coordinates: The current mesh, and its index along each axis.
    call: The kernel call that it is in.
    entered: The calls that it has entered.
    """

    def __init__(
        self, world: World, devices: dict[int, "Device"], places: dict[Place, int]
    ) -> None:
        self.world, self.devices, self.places = world, devices, places
        self.first = len(world.record.cores)
        self.layout, self.coordinates = _NO_MESH, dict[str, int]()
        self.call: CallId | None = None
        self.entered: set[CallId] = set()
        self._cores: dict[Place, Core] = {}

    def core(self, place: Place = Place(CoreKind.TENSOR)) -> "Core":  # noqa: B008
        """A core is made when it is first needed."""
        if place not in self._cores:
            self._cores[place] = Core(self, place)
        return self._cores[place]

    def join(self, layout: MeshLayout = _NO_MESH, position: int = 0) -> None:
        self.layout, self.coordinates = layout, layout.coordinates(position)
        for core in self._cores.values():
            core.peers.clear()

    def leaders(self, axes: tuple[str, ...] | None = None) -> tuple[int, ...]:
        """The first core of each device along these axes of the mesh, or along all of them."""
        axes = tuple(self.coordinates) if axes is None else axes
        fixed = tuple(n for axis, n in self.coordinates.items() if axis not in axes)
        groups, key = self.world.groups, (id(self.layout), axes, fixed)
        if key not in groups:
            sizes = dict(self.layout.axes)
            places = itertools.product(*(range(sizes[axis]) for axis in axes))
            along = (self.coordinates | dict(zip(axes, place, strict=True)) for place in places)
            groups[key] = tuple(self.at(coordinates).first for coordinates in along)
        return groups[key]

    def at(self, coordinates: dict[str, int]) -> "Device":
        if not self.layout.axes:
            return self
        position = self.layout.index(tuple(self.coordinates), coordinates)
        return self.devices[self.layout.devices[position]]


class Core:
    """Attributes:
    record: Appends an event to its log.
    ran: For each branch of the program, whether it has been entered.
    peers: The cores that its device ids have named.
    """

    def __init__(self, device: Device, place: Place) -> None:
        self.device, self.place, self.world = device, place, device.world
        self.number = device.first + device.places[place]
        log = self.world.record.cores[self.number]
        self.events, self.ran = log.events, log.ran
        self.record: Callable[[Event], None] = log.events.append
        if self.world.conditions.listener:
            self.record = self._record_aloud
        self.peers: dict[Hashable, Core] = {}
        self._fuel, self._counted = _FUEL, 0
        self._occurrences: collections.Counter[int] = collections.Counter()
        self._units: dict[Callable[[], Any], Any] = {}

    def _record_aloud(self, event: Event) -> None:
        assert self.world.conditions.listener is not None
        self.world.conditions.listener(self.now, event, self.world.memory.data_of)
        self.events.append(event)

    @property
    def now(self) -> Moment:
        return Moment(self.number, len(self.events))

    def occurrence(self, what: int) -> tuple[int, int]:
        self._occurrences[what] += 1
        return what, self._occurrences[what]

    def unit(self, kind: Callable[[], T]) -> T:
        """State that a primitive keeps on each core, such as the random generator."""
        if kind not in self._units:
            self._units[kind] = kind()
        return self._units[kind]

    def tick(self, site: int) -> None:
        """A loop has gone round once."""
        self._fuel -= 1
        if self._fuel < 0:
            self._fuel, added = _FUEL, len(self.events) - self._counted
            self._counted += added
            self.world.count_events(site, max(added, _FUEL // 4))

    def report(self, fault: Fault, at: Moment | None = None) -> None:
        """Notes a fault that the core survives, once for each site."""
        if self.world.is_new((self.number, fault.kind, fault.site)):
            self.world.record.faults.append((at or self.now, fault))

    def observe(self, op: Op, operands: tuple[Value, ...], results: tuple[Value, ...]) -> Value:
        observer = self.world.conditions.observer
        return (observer and observer(self.now, op, operands, results)) or results

    def is_held(self) -> bool:
        return self.now == self.world.conditions.hold

    # Memory

    def _home(self, scope: Scope) -> int:
        """The number of the core that holds memory of this scope for it."""
        if scope is Scope.CORE:
            return self.number
        if scope is Scope.DEVICE:
            return self.device.first
        places, group = self.device.places, self.place.group
        first = Place(CoreKind.VECTOR, 0, group)
        return self.device.first + places[first if first in places else self.place]

    def buffer(self, key: Hashable, var: Var, scope: Scope = Scope.CORE) -> Buffer:
        """The buffer of this name, which holds garbage if it is new."""
        buffer = self.world.memory.find(self._home(scope), key, var, scope)
        if buffer.data is None:
            self.world.memory.fill(buffer, var)
        return buffer

    def holding(self, key: Hashable, var: Var, data: Value, scope: Scope = Scope.CORE) -> Buffer:
        buffer = self.world.memory.find(self._home(scope), key, var, scope)
        buffer.replace(data)
        buffer.given = True
        return buffer

    def counterpart(self, other: Buffer) -> Buffer:
        """This core's buffer for another core's."""
        buffer = self.buffer(other.key, other.var, other.scope)
        buffer.is_visited = True
        return buffer

    def touch(
        self, site: int, buffer: Buffer, region: Region, how: Literal["read", "copy", "output"]
    ) -> None:
        """Notes it if a region that is about to be used has unwritten elements."""
        if buffer.written is None or region in buffer.written:
            return
        world, key = self.world, (self.number, site, buffer.var)
        world.memory.repaint(buffer, site)
        if key not in world.noted and (gap := buffer.unwritten_in(region)) is not None:
            world.noted.add(key)
            world.record.touches.append(Touch(self.now, site, buffer.var, gap, how))

    def load(self, site: int, buffer: Buffer, region: Region, used: Region | None = None) -> None:
        """Accounts for a load that is about to happen, of which only a part may be `used`."""
        if buffer.written is not None:
            self.touch(site, buffer, used or region, "read")
        self.record(Load(site, buffer.id, region))

    def store(self, site: int, buffer: Buffer, region: Region, is_whole: bool = True) -> None:
        """Accounts for a store. One that is not whole fills only a part of some elements."""
        if buffer.written is not None and is_whole:
            buffer.cover(region)
        self.record(Store(site, buffer.id, region))

    # Semaphores and meetings

    def credit(self, semaphore: Semaphore, amount: int) -> None:
        semaphore.value += amount
        if semaphore.waiter is not None:
            self.world.scheduler.wake(semaphore)

    def signal(self, site: int, semaphore: Semaphore, amount: int) -> None:
        if amount >= 0:
            self.record(Signal(site, semaphore.id, amount))
        elif semaphore.core == self.number and semaphore.value >= -amount:
            self.record(Wait(site, semaphore.id, 0, -amount))
        else:
            raise unsupported(
                site, "a negative signal that is remote or takes the count below zero"
            )
        self.credit(semaphore, amount)

    def wait(self, site: int, semaphore: Semaphore, amount: int, taken: int) -> Coroutine:
        while semaphore.value < amount:
            yield ForCount(site, semaphore, amount)
        semaphore.value -= taken
        self.record(Wait(site, semaphore.id, amount, taken))

    def meet(
        self,
        site: int,
        key: Hashable,
        cores: tuple[int, ...],
        brings: Value = None,
        follows: tuple[int, ...] | None = None,
        size_bytes: int = 0,
    ) -> Coroutine:
        """Blocks until all of `cores` have come. The chip would wait only for `follows`."""
        gathering = self.world.gathering(key, cores, size_bytes)
        gathering.arrivals[self.number] = brings
        if len(gathering.arrivals) < len(cores):
            yield ForMeeting(site, gathering)
        else:
            del self.world.gatherings[key]
            self.world.scheduler.release(gathering.waiters)
        self.record(Meet(site, gathering.id, follows))
        return gathering
