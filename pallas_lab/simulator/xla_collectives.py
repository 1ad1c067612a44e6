"""`shard_map`, and XLA's collectives between kernels."""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np

from pallas_lab.program.ir import Op, Var, bits
from pallas_lab.simulator.core import Core
from pallas_lab.simulator.scheduler import Gate

Coroutine = Generator[Any, Any, Any]
Spec = tuple[tuple[str, ...], ...]


def _shard(core: Core, spec: Spec, local: Var) -> tuple[Any, ...]:
    starts = (core.axis_index(axes) * size for axes, size in zip(spec, local.shape, strict=False))
    return (*(slice(a, a + size) for a, size in zip(starts, local.shape, strict=False)), ...)


def _local_inputs(core: Core, op: Op, values: Sequence[Any]) -> list[Any]:
    shards = []
    for value, spec, var in zip(values, op.params["in_specs"], op.blocks[0].inputs, strict=True):
        shards.append(value[_shard(core, spec, var)] if value is not None and var.shape else value)
    return shards


def _assemble(op: Op, parts: Sequence[tuple[Core, Any]]) -> list[Any]:
    results = []
    for n, (spec, var) in enumerate(zip(op.params["out_specs"], op.outputs, strict=True)):
        first = parts[0][1][n]
        if first is None or var.semaphore:
            results.append(first)
            continue
        results.append(np.empty(var.shape, var.dtype))
        for core, values in reversed(parts):  # Of replicas, JAX reads the first.
            results[-1][_shard(core, spec, op.blocks[0].outputs[n])] = values[n]
    return results


def run_sharded(
    core: Core, site: int, op: Op, body: Callable[..., Any], values: Sequence[Any]
) -> Coroutine:
    machine = core.machine
    if any(var.semaphore for var in (*op.inputs, *op.outputs)):
        core.refuse(site, "a semaphore that crosses the edge of a shard_map")
    if op.params["nested"]:
        mine = yield from body(core, *_local_inputs(core, op, values))
        axes = tuple(
            dict.fromkeys(a for spec in op.params["out_specs"] for dim in spec for a in dim)
        )
        group = _group(core, axes)
        meeting = yield from machine.meet(
            core, site, _key(core, site, group), _numbers(group), mine
        )
        return _assemble(op, [(member, meeting.arrivals[member.number]) for member in group])
    layout = op.params["layout"]
    gate, tasks = Gate(len(layout.devices)), []
    for position, device in enumerate(layout.devices):
        for member in machine.devices[device]:
            member.join(layout, position)
        first = machine.devices[device][0]
        tasks.append(
            machine.scheduler.spawn(first, body(first, *_local_inputs(first, op, values)), gate)
        )
    yield gate
    results = _assemble(op, [(task.core, task.result) for task in tasks])
    for member in core.siblings:
        member.join(type(layout)((), ()), 0)
    return results


def _group(core: Core, axes: tuple[str, ...]) -> list[Core]:
    sizes = dict(core.layout.axes)
    places = itertools.product(*(range(sizes[axis]) for axis in axes))
    return [core.at_coordinates(core.coordinates | dict(zip(axes, p, strict=True))) for p in places]


def _numbers(group: Sequence[Core]) -> tuple[int, ...]:
    return tuple(member.number for member in group)


def _key(core: Core, site: int, group: Sequence[Core]) -> Any:
    return core.occurrence(site), group[0].number


def _total(values: Sequence[np.ndarray]) -> np.ndarray:
    wide = np.float32 if values[0].dtype.itemsize < 4 and "float" in values[0].dtype.name else None
    return np.asarray(np.sum(values, 0, wide)).astype(values[0].dtype)


def _ragged(inputs: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    results = [np.array(given[1]) for given in inputs]
    for operand, _, starts, sizes, targets, _ in inputs:
        for n, (start, size, target) in enumerate(zip(starts, sizes, targets, strict=True)):
            receiver = results[n // (len(starts) // len(inputs))]
            receiver[target : target + size] = operand[start : start + size]
    return results


def _exchange(params: dict[str, Any], values: list[np.ndarray]) -> Sequence[np.ndarray]:
    """Each member's result, from each member's operand."""
    kind, count = params["kind"], len(values)
    join = np.concatenate if params.get("tiled", True) else np.stack
    if kind == "psum":
        return [_total(values)] * count
    if kind in ("pmax", "pmin"):
        return [functools.reduce(np.maximum if kind == "pmax" else np.minimum, values)] * count
    if kind == "all_gather":
        return [join(values, params["all_gather_dimension"])] * count
    if kind == "pbroadcast":
        return [values[params["source"]]] * count
    if kind == "reduce_scatter":
        return np.split(_total(values), count, params["scatter_dimension"])
    if kind == "all_to_all":
        pieces = [np.split(value, count, params["split_axis"]) for value in values]
        return [
            np.concatenate(column, params["concat_axis"]) for column in zip(*pieces, strict=True)
        ]
    senders = {target: source for source, target in params["perm"]}
    return [values[senders[n]] if n in senders else np.zeros_like(values[n]) for n in range(count)]


def run_collective(core: Core, site: int, op: Op, values: Sequence[Any]) -> Coroutine:
    params, group = op.params, _group(core, op.params["axes"])
    if params.get("axis_index_groups") is not None:
        own = group.index(core)
        group = [group[n] for n in next(g for g in params["axis_index_groups"] if own in g)]
    numbers, rank = _numbers(group), group.index(core)
    senders = None
    if params["kind"] == "ppermute":
        senders = tuple(numbers[source] for source, target in params["perm"] if target == rank)
    given = [np.asarray(value, var.dtype) for value, var in zip(values, op.inputs, strict=False)]
    meeting = yield from core.machine.meet(
        core, site, _key(core, site, group), numbers, given, senders
    )
    meeting.size_bytes = sum(
        math.prod(v.shape) * bits(v.dtype) // 8 for v in op.inputs[: len(op.outputs)]
    )
    if not values:
        return [None] * len(op.outputs)
    if meeting.results is None:
        inputs = [meeting.arrivals.pop(number) for number in numbers]
        if params["kind"] == "ragged_all_to_all":
            meeting.results = [_ragged(inputs)]
        else:
            meeting.results = [
                list(_exchange(params, list(each))) for each in zip(*inputs, strict=True)
            ]
    results = [
        np.reshape(each[rank], var.shape)
        for each, var in zip(meeting.results, op.outputs, strict=True)
    ]
    for each in meeting.results:
        each[rank] = None  # The record outlives the run, and must not keep its values.
    return results
