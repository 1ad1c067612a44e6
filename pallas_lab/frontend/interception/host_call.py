"""Calls Python from a program that XLA runs on the CPU.

`io_callback` first puts its operands on a device, which takes one of XLA's threads. With more
devices than host cores, all of those may be waiting for this very call (JAX 0.10.2 to 0.11.1).
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pallas_lab.frontend.private_jax import jax_callback, jax_core, mlir

_host_call_p = jax_core.Primitive("host_call")
_host_call_p.multiple_results = True
_host_call_p.def_abstract_eval(lambda *_, results, **__: list(results))


def _lower(ctx: Any, *args: Any, function: Callable[..., Any], results: object) -> Any:
    sharding = jax_callback._callback_op_sharding(
        ctx.module_context.axis_context, None, ctx.avals_out
    )
    return jax_callback.emit_python_callback(
        ctx,
        lambda *values: tuple(function(*values)),
        None,
        list(args),
        ctx.avals_in,
        ctx.avals_out,
        has_side_effect=True,
        returns_token=False,
        sharding=sharding,
    )[0]


mlir.register_lowering(_host_call_p, _lower, cacheable=False)


def host_call(
    function: Callable[..., Sequence[np.ndarray]],
    results: Sequence[jax.ShapeDtypeStruct],
    *args: Any,
) -> list[Any]:
    """The function's arguments are valid only until it returns."""
    avals = tuple(jax_core.ShapedArray(result.shape, result.dtype) for result in results)
    return _host_call_p.bind(*args, function=function, results=avals)
