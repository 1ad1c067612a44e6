"""XLA's collectives between kernels."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pallas_lab.program.ir import Op, bits
from pallas_lab.simulator.code import Coroutine
from pallas_lab.simulator.conditions import Value
from pallas_lab.simulator.core import Core
from pallas_lab.simulator.peers import axis_index
from pallas_lab.simulator.scheduler import Gathering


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
    senders = params["senders"]
    return [values[senders[n]] if n in senders else np.zeros_like(values[n]) for n in range(count)]


def _note_ragged_size(core: Core, op: Op, gathering: Gathering) -> None:
    """Records the operand of the plain all-to-all that would load the busiest device as much."""
    meetings, count = core.world.record.meetings, len(gathering.cores)
    sizes = [gathering.arrivals[number][3] for number in gathering.cores]
    sent = np.reshape(sizes, (count, count, -1)).sum(axis=2, dtype=np.int64)
    np.fill_diagonal(sent, 0)
    rows = max(sent.sum(axis=0).max(), sent.sum(axis=1).max()) * count / max(count - 1, 1)
    row_bytes = math.prod(op.inputs[0].shape[1:]) * bits(op.inputs[0].dtype) / 8
    meetings[gathering.id] = meetings[gathering.id]._replace(size_bytes=int(rows * row_bytes))


def run_collective(core: Core, site: int, op: Op, values: Sequence[Value]) -> Coroutine:
    params = op.params
    cores, rank = core.device.leaders(params["axes"]), axis_index(core, params["axes"])
    if params.get("axis_index_groups") is not None:
        group = list(next(group for group in params["axis_index_groups"] if rank in group))
        cores, rank = tuple(cores[n] for n in group), group.index(rank)
    senders = None
    if params["kind"] == "ppermute":
        senders = (cores[params["senders"][rank]],) if rank in params["senders"] else ()
    pairs = zip(values, op.inputs, strict=False)
    given = [None if value is None else np.asarray(value, var.dtype) for value, var in pairs]
    size_bytes = sum(math.prod(v.shape) * bits(v.dtype) // 8 for v in op.inputs[: len(op.outputs)])
    key = core.occurrence(site), cores[0]
    gathering = yield from core.meet(site, key, cores, given, senders, size_bytes)
    if params["kind"] == "ragged_all_to_all" and given and rank == 0:
        _note_ragged_size(core, op, gathering)
    if not given or any(value is None for value in given):
        return [None] * len(op.outputs)
    if gathering.results is None:
        inputs = [gathering.arrivals[number] for number in cores]
        if params["kind"] == "ragged_all_to_all":
            gathering.results = [_ragged(inputs)]
        else:
            operands = zip(*inputs, strict=True)
            gathering.results = [_exchange(params, list(each)) for each in operands]
    results = zip(gathering.results, op.outputs, strict=True)
    return [np.reshape(each[rank], var.shape) for each, var in results]
