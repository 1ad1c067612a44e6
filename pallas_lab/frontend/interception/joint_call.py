"""One call of Python on the operands of all devices, from inside a `shard_map` on the CPU.

Each device leaves its operands on the host for a ticket, and later takes its results with it. Only
the tickets go through XLA's collectives, which would give every device a copy of all the operands.
Devices of several processes share no host, so there the operands do go that way.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from pallas_lab.frontend.interception.host_call import host_call

_START_SECONDS = 10
_TICKET = [jax.ShapeDtypeStruct((), np.uint32)]


class _Desk:
    """Holds each device's arrays under its ticket, while the first device makes the call."""

    def __init__(self, function: Callable[..., Sequence[np.ndarray]]) -> None:
        self._function = function
        self._tickets = itertools.count()
        self._operands: dict[int, list[np.ndarray]] = {}
        self._results: dict[int, list[np.ndarray]] = {}
        self._changed = threading.Condition()
        self._is_busy = False

    def leave(self, *operands: np.ndarray) -> list[np.ndarray]:
        ticket = next(self._tickets) % 2**32
        self._operands[ticket] = [np.array(operand) for operand in operands]
        return [np.array(ticket, np.uint32)]

    def call(self, own: np.ndarray, tickets: np.ndarray) -> list[np.ndarray]:
        self._is_busy = True
        try:
            left = [self._operands.pop(ticket) for ticket in tickets.tolist()]
            stacks = [np.stack([arrays.pop(0) for arrays in left]) for _ in range(len(left[0]))]
            results = self._function(*stacks)
            for n, ticket in enumerate(tickets.tolist()):
                self._results[ticket] = [stack[n, ...] for stack in results]
        finally:
            with self._changed:
                self._is_busy = False
                self._changed.notify_all()
        return [np.array(own)]

    def wait(self, own: np.ndarray, _: np.ndarray) -> list[np.ndarray]:
        """XLA ends the process if a device waits in a collective for 40 seconds."""
        with self._changed:
            while int(own) not in self._results:
                if not self._changed.wait(_START_SECONDS) and not self._is_busy:
                    break  # The first device may need this thread, or this device, to get there.
        return [np.array(own)]

    def take(self, own: np.ndarray, _: np.ndarray) -> list[np.ndarray]:
        return self._results.pop(int(own))


def _across_processes(
    function: Callable[..., Sequence[np.ndarray]],
    results: Sequence[jax.ShapeDtypeStruct],
    operands: Sequence[Any],
    axes: tuple[str, ...],
) -> list[Any]:
    stacks = lax.cond(
        lax.axis_index(axes) == 0,
        lambda stacks: host_call(function, results, *stacks),
        lambda _: [lax.full(result.shape, 0, result.dtype) for result in results],
        [lax.all_gather(operand, axes) for operand in operands],
    )
    return [lax.all_to_all(stack, axes, 0, 0, tiled=True)[0] for stack in stacks]


def joint_call(
    function: Callable[..., Sequence[np.ndarray]],
    results: Sequence[jax.ShapeDtypeStruct],
    operands: Sequence[Any],
    axes: tuple[str, ...],
) -> list[Any]:
    """`function` and `results` have a leading axis of the devices along `axes`."""
    if jax.process_count() > 1:
        return _across_processes(function, results, operands, axes)
    desk = _Desk(function)
    (own,) = host_call(desk.leave, _TICKET, *operands)
    (own,) = lax.cond(
        lax.axis_index(axes) == 0,
        lambda tickets: host_call(desk.call, _TICKET, own, tickets),
        lambda tickets: host_call(desk.wait, _TICKET, own, tickets),
        lax.all_gather(own, axes),
    )
    after_the_call = lax.psum(own, axes)
    shapes = [jax.ShapeDtypeStruct(result.shape[1:], result.dtype) for result in results]
    return host_call(desk.take, shapes, own, after_the_call)
