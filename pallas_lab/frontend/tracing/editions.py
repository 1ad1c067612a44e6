"""Makes JAX trace the author's functions again, while it keeps its traces of `jax.numpy`."""

import contextlib
import functools
import itertools
import os
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax

from pallas_lab.frontend.patches import Patches
from pallas_lab.frontend.private_jax import is_jaxs_own, source_info_util
from pallas_lab.frontend.tracing.content import settings

# Else JAX would give the wrapper below as the line of every operation that it passes on.
source_info_util.register_exclusion(__file__)

_NUMPY = os.path.join(os.path.dirname(jax.__file__), "_src", "numpy", "")
_PLAIN = (jax.core.Tracer, int, float, str, type(None))
# Part of the key of every JAX cache.
_edition = jax.make_user_context(default_value=0)
_editions = itertools.count(1)
_patches = Patches[Hashable]()


def fresh_caches() -> contextlib.AbstractContextManager[Any]:
    """Inside, JAX reuses nothing that it traced or compiled outside, nor the other way round."""
    return _edition(next(_editions))


def _cannot_reach_the_author(function: Any, arguments: tuple[Any, ...]) -> bool:
    return (
        isinstance(function, types.FunctionType)
        and function.__code__.co_filename.startswith(_NUMPY)
        and function.__closure__ is None
        and all(isinstance(argument, _PLAIN) for argument in arguments)
    )


@_patches.wraps("jit trace")
def _trace(
    flags: Hashable, trace: Callable[..., Any], function: Any, info: Any, args: Any, options: Any
) -> Any:
    if not _cannot_reach_the_author(function, (*args, *options.values())):
        return trace(function, info, args, options)
    with _edition(flags):
        return trace(function, info, args, options)


@_patches.wraps("result type")
def _result_type(
    flags: Hashable, evaluate: Callable[..., Any], primitive: Any, /, *avals: Any, **params: Any
) -> Any:
    if not is_jaxs_own(primitive):
        return evaluate(primitive, *avals, **params)
    with _edition(flags):
        return evaluate(primitive, *avals, **params)


@_patches.wraps("bitcast shape")
def _bitcast_shape(flags: Hashable, evaluate: Callable[..., Any], aval: Any, dtype: Any) -> Any:
    """JAX traces a function for it on every use of a bitcast ref."""
    if not all(type(size) is int for size in aval.shape):
        return evaluate(aval, dtype)
    return _remembered(evaluate, aval, dtype, flags)


@functools.lru_cache(maxsize=256)
def _remembered(evaluate: Callable[..., Any], aval: Any, dtype: Any, _: Hashable) -> Any:
    return evaluate(aval, dtype)


@contextlib.contextmanager
def tracing_afresh(chip: str) -> Iterator[None]:
    """Like `fresh_caches`, but what JAX alone decides is reused, such as `a + b` and its type."""
    with fresh_caches(), _patches.applied(f"{chip} {settings()}"):
        yield
