"""Names for the refs that a kernel takes as `*args`, from the variables that it unpacks them to."""

import collections
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest import mock

from jax._src import source_info_util
from jax._src.interpreters import partial_eval
from jax._src.pallas import primitives as pallas_primitives
from jax._src.pallas.mosaic import primitives as tpu_primitives
from jax._src.state import primitives as state_primitives
from jax._src.state.types import AbstractRef

from pallas_lab.frontend.tracing.sources import is_authors

# Else JAX would give the wrappers below as the line of every operation that they pass on.
source_info_util.register_exclusion(__file__)

_WATCHED = (
    state_primitives.get_p,
    state_primitives.swap_p,
    tpu_primitives.dma_start_p,
    pallas_primitives.semaphore_signal_p,
    pallas_primitives.semaphore_wait_p,
)
_KEPT_NAMES = 1 << 14
# JAX's variables cannot be weakly referenced, so the oldest are dropped.
_names: collections.OrderedDict[Any, str] = collections.OrderedDict()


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


def _bind(bind: Callable[..., Any], *args: Any, **params: Any) -> Any:
    for arg in args:
        traced = isinstance(arg, partial_eval.DynamicJaxprTracer)
        if traced and isinstance(arg.aval, AbstractRef) and arg.val not in _names:
            _names[arg.val] = _local_name(arg)
            if len(_names) > _KEPT_NAMES:
                _names.popitem(last=False)
    return bind(*args, **params)


@contextlib.contextmanager
def noting_names() -> Iterator[None]:
    """Inside, the first use of each ref notes what the author calls it."""
    with contextlib.ExitStack() as stack:
        for primitive in _WATCHED:
            if "bind" not in vars(primitive):
                noting = functools.partial(_bind, primitive.bind)
                stack.enter_context(mock.patch.object(primitive, "bind", noting))
        yield


def name_of(var: Any, declared: str | None) -> str:
    """`declared` is the name in the function's signature, such as `x_ref` or `args[2]`."""
    if declared and not declared.endswith("]"):
        return declared
    return _names.get(var) or declared or ""
