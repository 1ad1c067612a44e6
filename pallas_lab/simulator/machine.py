"""Sets up the devices, runs a program on them, and closes the record."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from pallas_lab.frontend.tracing.tracer import on_host
from pallas_lab.program.ir import CoreKind, MeshLayout, Program
from pallas_lab.record.run_record import CoreLog, Place, Record
from pallas_lab.simulator.buffers import Buffer
from pallas_lab.simulator.code import ProgramCode
from pallas_lab.simulator.conditions import Conditions, Limits, Value
from pallas_lab.simulator.core import Device
from pallas_lab.simulator.world import World
from pallas_lab.topology import Topology

_FORCED_ROUNDS = 3


def _places(program: Program, topology: Topology) -> dict[Place, int]:
    """The cores of each device: its TensorCores, and only those subcores that a kernel names."""
    subcores = set()
    for kernel in program.kernels():
        for body in kernel.bodies:
            if body.kind is not CoreKind.TENSOR:
                groups, count = (*body.cores, 1)[:2]
                subcores |= {Place(body.kind, n, g) for g in range(groups) for n in range(count)}
    places = [Place(CoreKind.TENSOR, n) for n in range(topology.generation.cores_per_device)]
    places += sorted(subcores, key=lambda place: (place.group, place.kind, place.number))
    return {place: index for index, place in enumerate(places)}


def _device_names(mesh: MeshLayout) -> dict[int, str]:
    return {
        device: ",".join(f"{axis}={n}" for axis, n in mesh.coordinates(position).items())
        for position, device in enumerate(mesh.devices)
    }


def _build_devices(world: World) -> dict[int, Device]:
    record, code = world.record, world.code
    places, names = _places(code.program, record.topology), _device_names(record.mesh)
    devices: dict[int, Device] = {}
    for number in code.devices:
        devices[number] = Device(world, devices, places)
        name = names.get(number) or f"id={number}"
        for place, index in places.items():
            own = f"{name} {place}" if len(places) > 1 else name
            ran = bytearray(len(code.branches))
            record.cores.append(CoreLog(number, index, place, name, own, [], ran))
    return devices


def _take_stock(world: World) -> None:
    world.record.buffers = [buffer.info() for buffer in world.memory.buffers]
    world.record.semaphores = [semaphore.info() for semaphore in world.memory.semaphores]


def _find_signallers(world: World) -> None:
    """Lets the deadlocked cores go on for a while, off the record, to see who would signal."""
    record = world.record
    before = [(len(log.events), bytes(log.ran)) for log in record.cores]
    kept = {name: list(getattr(record, name)) for name in ("faults", "touches", "strays")}
    world.quiet, world.limits = True, Limits(1000, world.event_count + 1000 * len(before))
    for _ in range(_FORCED_ROUNDS):
        world.scheduler.force()
        world.scheduler.run()
    semaphores = [semaphore.info() for semaphore in world.memory.semaphores]
    signallers: dict[int | None, tuple[int, int]] = {}
    for core, (log, (length, ran)) in enumerate(zip(record.cores, before, strict=True)):
        for event in log.events[length:]:
            for semaphore, _ in event.credits(semaphores):
                signallers.setdefault(semaphore, (core, event.site))
        del log.events[length:]
        log.ran[:] = ran
    vars(record).update(kept, halted=False)
    record.blocked = [
        dataclasses.replace(one, signaller=signallers.get(one.semaphore)) for one in record.blocked
    ]


def run_program(
    code: ProgramCode, topology: Topology, conditions: Conditions, arguments: Sequence[Value]
) -> Record:
    world = World(code, topology, conditions)
    record, first = world.record, next(iter(_build_devices(world).values())).core()
    values = [
        value.item() if var.is_index and value is not None else value
        for value, var in zip(arguments, code.program.main.inputs, strict=True)
    ]
    main = world.scheduler.spawn(first.number, code.main(first, *values))
    try:
        with on_host(), np.errstate(all="ignore"):
            world.scheduler.run()
            if main.result is not None:
                record.outputs = [None if isinstance(v, Buffer) else v for v in main.result]
            record.blocked = world.scheduler.blocked()
            _take_stock(world)
            if record.blocked and not record.halted:
                _find_signallers(world)
    finally:
        if world.background:
            world.background.close()
        for buffer in world.memory.buffers:  # Cores refer to each other, so are freed late.
            buffer.release()
    return record
