"""The `compiler_options` of `jax.jit`, which are meant for a TPU and for the outermost call."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from pallas_lab.frontend.patches import Patches
from pallas_lab.frontend.private_jax import source_info_util

# Else JAX would give the wrappers below as the line of every operation that they pass on.
source_info_util.register_exclusion(__file__)

_patches = Patches[dict[str, Any]]()


@_patches.wraps("nested jit")
def _stage_without(
    options: dict[str, Any], stage: Callable[..., Any], *args: Any, **params: Any
) -> Any:
    options.update(params["compiler_options_kvs"])
    return stage(*args, **(params | {"compiler_options_kvs": ()}))


@contextlib.contextmanager
def collected_options() -> Iterator[dict[str, Any]]:
    """Lets a function with options be traced inside another, and gathers the options."""
    options: dict[str, Any] = {}
    with _patches.applied(options):
        yield options
