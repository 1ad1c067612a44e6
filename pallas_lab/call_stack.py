"""Room on Python's call stack for deeply nested work, such as tracing.

CPython keeps its frames in chunks of 16 KiB. A call that does not fit maps a new chunk and unmaps
it on return, thousands of times if a hot loop happens to sit at the edge.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def with_room(function: Callable[P, T]) -> Callable[P, T]:
    """Calls it from a frame just over 256 KiB, whose chunk has as much again to spare."""

    def roomy(*args: P.args, **options: P.kwargs) -> T:
        return function(*args, **options)

    roomy.__code__ = roomy.__code__.replace(co_stacksize=1 << 15)
    return functools.wraps(function)(roomy)
