"""The `compiler_options` of `jax.jit`, which are meant for a TPU and for the outermost call."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from jax._src import compiler, pjit, source_info_util
from jax._src.interpreters import partial_eval

# Else JAX would give the wrappers below as the line of every operation that they pass on.
source_info_util.register_exclusion(__file__)

_FOR_THE_CPU = "xla_cpu_", "xla_dump_", "xla_allow_excess_precision"


@contextlib.contextmanager
def collected_options() -> Iterator[dict[str, Any]]:
    """Lets a function with options be traced inside another, and gathers the options."""
    options: dict[str, Any] = {}
    rules = partial_eval.custom_staging_rules
    stage = rules[pjit.jit_p]

    def stage_without(*args: Any, **params: Any) -> Any:
        options.update(params["compiler_options_kvs"])
        return stage(*args, **(params | {"compiler_options_kvs": ()}))

    rules[pjit.jit_p] = stage_without
    try:
        yield options
    finally:
        rules[pjit.jit_p] = stage


def without_tpu_options() -> contextlib.AbstractContextManager[Any]:
    """Inside, the CPU's compiler is not given XLA's flags for the TPU, which it would refuse."""
    get: Any = compiler.get_compile_options

    def get_for_cpu(*args: Any, env_options_overrides: Any = None, **others: Any) -> Any:
        given = (env_options_overrides or {}).items()
        kept = {k: v for k, v in given if not k.startswith("xla_") or k.startswith(_FOR_THE_CPU)}
        return get(*args, **(others | {"env_options_overrides": kept}))

    return mock.patch.object(compiler, "get_compile_options", get_for_cpu)
