"""`shard_map`: each device runs the body on its shards, and the results are put together."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pallas_lab.program.ir import Op, Var
from pallas_lab.record.faults import unsupported
from pallas_lab.simulator.buffers import Buffer
from pallas_lab.simulator.code import Coroutine
from pallas_lab.simulator.conditions import Value
from pallas_lab.simulator.core import Core
from pallas_lab.simulator.peers import axis_index
from pallas_lab.simulator.scheduler import Gate
from pallas_lab.simulator.world import World

Spec = tuple[tuple[str, ...], ...]


def _starts(core: Core, spec: Spec, local: Var) -> tuple[int, ...]:
    return tuple(axis_index(core, axes) * n for axes, n in zip(spec, local.shape, strict=False))


def _shard(starts: tuple[int, ...], local: Var) -> tuple[Any, ...]:
    return (*(slice(a, a + size) for a, size in zip(starts, local.shape, strict=False)), ...)


def _local_inputs(core: Core, op: Op, values: Sequence[Value]) -> list[Value]:
    shards = []
    for value, spec, var in zip(values, op.params["in_specs"], op.blocks[0].inputs, strict=True):
        is_array = value is not None and var.shape and not isinstance(value, Buffer)
        shards.append(value[_shard(_starts(core, spec, var), var)] if is_array else value)
    return shards


def _note_replica(world: World, shard: np.ndarray, replica: np.ndarray) -> None:
    """JAX reads the first replica, but any device may use its own: garbage in one counts."""
    replicas, earlier = world.record.replicas, world.conditions.replicas
    if len(replicas) < len(earlier) and earlier[len(replicas)].shape == replica.shape:
        raw = f"V{replica.itemsize}"
        np.copyto(shard, replica, where=replica.view(raw) != earlier[len(replicas)].view(raw))
    replicas.append(replica)


def _assemble(op: Op, parts: Sequence[tuple[Core, Value]]) -> list[Value]:
    results: list[Value] = []
    for n, (spec, var) in enumerate(zip(op.params["out_specs"], op.outputs, strict=True)):
        local, first = op.blocks[0].outputs[n], parts[0][1][n]
        if first is None or isinstance(first, Buffer):
            results.append(None)
            continue
        whole, filled = np.empty(var.shape, var.dtype), set()
        for core, values in parts:
            starts = _starts(core, spec, local)
            if starts in filled:
                replica = np.asarray(values[n], var.dtype)
                _note_replica(core.world, whole[_shard(starts, local)], replica)
            else:
                whole[_shard(starts, local)] = values[n]
            filled.add(starts)
        results.append(whole)
    return results


def run_sharded(
    core: Core, site: int, op: Op, body: Callable[..., Coroutine], values: Sequence[Value]
) -> Coroutine:
    if any(var.semaphore for var in (*op.inputs, *op.outputs)):
        raise unsupported(site, "a semaphore that crosses the edge of a shard_map")
    if op.params["nested"]:
        mine = yield from body(core, *_local_inputs(core, op, values))
        axes = dict.fromkeys(a for spec in op.params["out_specs"] for dim in spec for a in dim)
        cores = core.device.leaders(tuple(axes))
        met = yield from core.meet(site, (core.occurrence(site), cores[0]), cores, (core, mine))
        return _assemble(op, [met.arrivals[number] for number in cores])
    layout, scheduler = op.params["layout"], core.world.scheduler
    gate, tasks = Gate(len(layout.devices)), []
    for position, number in enumerate(layout.devices):
        device = core.device.devices[number]
        device.join(layout, position)
        first = device.core()
        coroutine = body(first, *_local_inputs(first, op, values))
        tasks.append((first, scheduler.spawn(first.number, coroutine, gate)))
    yield gate
    results = _assemble(op, [(first, task.result) for first, task in tasks])
    core.device.join()
    return results
