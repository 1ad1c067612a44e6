"""Names for the refs that a kernel takes as `*args`, from the variables that it unpacks them to."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import cachetools

from pallas_lab.frontend.patches import Patches
from pallas_lab.frontend.private_jax import (
    partial_eval,
    source_info_util,
    state_types,
)
from pallas_lab.frontend.tracing.sources import is_authors

# Else JAX would give the wrappers below as the line of every operation that they pass on.
source_info_util.register_exclusion(__file__)

_patches = Patches[bool]()
# JAX's variables cannot be weakly referenced, so the oldest are dropped.
_names = cachetools.FIFOCache[Any, str](1 << 14)
_changing_names = threading.Lock()


def _local_name(tracer: Any) -> str:
    """The outermost of the author's variables that holds it: helpers have vaguer names."""
    found = ""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code.co_flags & inspect.CO_OPTIMIZED and is_authors(code.co_filename):
            found = next((name for name, value in frame.f_locals.items() if value is tracer), found)
        frame = frame.f_back
    return found


@_patches.wraps("use of a ref")
def _bind(_: bool, bind: Callable[..., Any], *args: Any, **params: Any) -> Any:
    for arg in args:
        traced = isinstance(arg, partial_eval.DynamicJaxprTracer)
        if traced and isinstance(arg.aval, state_types.AbstractRef) and arg.val not in _names:
            name = _local_name(arg)
            with _changing_names:
                _names[arg.val] = name
    return bind(*args, **params)


def noting_names() -> contextlib.AbstractContextManager[None]:
    """Inside, the first use of each ref notes what the author calls it."""
    return _patches.applied(True)


def name_of(var: Any, declared: str | None) -> str:
    """`declared` is the name in the function's signature, such as `x_ref` or `args[2]`."""
    if declared and not declared.endswith("]"):
        return declared
    return _names.get(var) or declared or ""
