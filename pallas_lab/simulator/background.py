"""Arithmetic on other threads, while the cores go on to their next steps.

XLA shares one block of a kernel between threads poorly. But the steps towards different output
blocks do not depend on each other, so each thread can take those of one.
"""

import dataclasses
import operator
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from pallas_lab.frontend.tracing.tracer import on_host

_MOST_THREADS = 8  # They take turns at Python between XLA's calls.
_MOST_DUE_BYTES = 1 << 28
_MOST_DUE_TASKS = 1 << 10


@dataclasses.dataclass(eq=False, slots=True)
class _Result:
    """`task` is None once `value` is there."""

    background: "Background"
    task: "_Task | None"
    value: Any = None


@dataclasses.dataclass(eq=False, slots=True)
class _Task:
    function: Callable[..., Sequence[np.ndarray]]
    operands: Sequence[Any]
    size_bytes: int
    results: list[_Result] = dataclasses.field(default_factory=list)
    followers: list["_Task"] = dataclasses.field(default_factory=list)
    awaited: int = 0


@dataclasses.dataclass(eq=False, slots=True)
class Later:
    """An array that may not be computed yet. It can be indexed and reshaped all the same."""

    result: _Result
    views: tuple[Callable[[Any], Any], ...] = ()

    def __getitem__(self, index: Any) -> "Later":
        return Later(self.result, (*self.views, operator.itemgetter(index)))

    def reshape(self, shape: tuple[int, ...]) -> "Later":
        return Later(self.result, (*self.views, operator.methodcaller("reshape", shape)))


def is_ready(value: Any) -> bool:
    return type(value) is not Later or value.result.task is None


def ready(value: Any) -> Any:
    """Waits for an array, if it is a `Later`."""
    if type(value) is not Later:
        return value
    if (result := value.result).task is not None:
        result.background.wait_until(lambda: result.task is None)
    array = result.value
    for view in value.views:
        array = view(array)
    return array


class Background:
    """The threads of one run. Only the thread that runs the cores starts tasks, and waits."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "pallas-lab")
        self._x64 = jax.enable_x64.value
        self._changed = threading.Condition()
        self._wanted: Callable[[], bool] | None = None
        self._failure: BaseException | None = None
        self._is_closed = False
        self._due_bytes = 0

    def start(
        self,
        function: Callable[..., Sequence[np.ndarray]],
        operands: Sequence[Any],
        count: int,
        size_bytes: int,
    ) -> list[Later]:
        """The `count` results of a call that is made once its operands are there.

        `size_bytes` is the memory that it may keep until then, and its results after.
        """
        if self._due_bytes > _MOST_DUE_BYTES:
            self.wait_until(lambda: self._due_bytes <= _MOST_DUE_BYTES * 3 // 4)
        task = _Task(function, operands, max(size_bytes, _MOST_DUE_BYTES // _MOST_DUE_TASKS))
        results = task.results = [_Result(self, task) for _ in range(count)]
        with self._changed:
            self._due_bytes += task.size_bytes
            for operand in operands:
                if type(operand) is Later and operand.result.task is not None:
                    operand.result.task.followers.append(task)
                    task.awaited += 1
            if not task.awaited:
                self._pool.submit(self._work, task)
        return [Later(result) for result in results]

    def wait_until(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            self._wanted = condition
            self._changed.wait_for(lambda: self._failure or condition())
            self._wanted = None
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """Drops the tasks that have not begun."""
        with self._changed:
            self._is_closed = True
        self._pool.shutdown(cancel_futures=True)

    def _work(self, task: _Task | None) -> None:
        try:
            with on_host(), jax.enable_x64(self._x64):
                while task is not None:
                    task = self._finish(task, task.function(*map(ready, task.operands)))
        except BaseException as failure:
            with self._changed:
                self._failure = failure
                self._changed.notify()

    def _finish(self, task: _Task, values: Sequence[np.ndarray]) -> _Task | None:
        """Gives a follower to go on with, while its operands are in this core's cache."""
        with self._changed:
            for result, value in zip(task.results, values, strict=True):
                result.value, result.task = value, None
            self._due_bytes -= task.size_bytes
            freed = []
            for follower in task.followers:
                follower.awaited -= 1
                if not follower.awaited and not self._is_closed:
                    freed.append(follower)
            task.operands, task.results, task.followers = (), [], []
            for follower in freed[1:]:
                self._pool.submit(self._work, follower)
            if self._wanted and self._wanted():
                self._changed.notify()
        return freed[0] if freed else None
