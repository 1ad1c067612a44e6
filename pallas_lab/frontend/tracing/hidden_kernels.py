"""Kernels that a library calls from the lowering rule of a primitive of its own.

No jaxpr shows them. Left alone, the primitive's CPU rule would run, and the kernel go unchecked.
"""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import jax

from pallas_lab.frontend.jaxprs import (
    KERNEL_CALLS,
    calls_a_kernel,
    map_equations,
    map_inner,
    map_jaxprs,
)
from pallas_lab.frontend.private_jax import is_jaxs_own, jax_core, mlir

HAVE_RULES: set[str] = set()
"""The primitives that the author has told the simulator how to run."""

_TRACING_RULE = mlir.lower_fun(len).__code__


def tpu_rule(primitive: Any) -> Callable[..., Any] | None:
    """How a TPU lowers a library's primitive."""
    if primitive.name in HAVE_RULES or is_jaxs_own(primitive):
        return None
    entry = mlir._platform_specific_lowerings["tpu"].get(primitive) or mlir._lowerings.get(
        primitive
    )
    return entry.rule if entry else None


def _traced(function: Callable[..., Any], equation: Any) -> Any:
    """The function's jaxpr, with the equation's operands and parameters."""

    def hidden(*args: Any) -> Any:
        return function(*args, **equation.params)

    with equation.ctx.manager:
        return jax.make_jaxpr(lambda *args: jax.jit(hidden)(*args))(
            *(var.aval for var in equation.invars)
        )


def _revealed(equation: Any) -> Any:
    if equation.primitive.name in KERNEL_CALLS:
        return equation
    if equation.primitive.name == "shard_map":
        sizes, manual = equation.params["mesh"].shape, equation.params["newly_manual_axes"]
        with jax_core.extend_axis_env_nd([(axis, sizes[axis]) for axis in manual]):
            return map_inner(equation, with_kernels_revealed)
    rule = tpu_rule(equation.primitive)
    if rule is None or getattr(rule, "__code__", None) is not _TRACING_RULE:
        return map_inner(equation, with_kernels_revealed)
    with contextlib.suppress(Exception):  # Lowering will raise it again, on the author's line.
        closed = _traced(inspect.getclosurevars(rule).nonlocals["fun"], equation)
        (call,) = with_kernels_revealed(closed).eqns
        if calls_a_kernel(closed.jaxpr.replace(eqns=[call])):
            return equation.replace(primitive=call.primitive, params=call.params)
    return equation


def with_kernels_revealed(jaxpr: Any) -> Any:
    """Puts the function in the place of each primitive that is `mlir.lower_fun` of a kernel."""
    return map_jaxprs(jaxpr, lambda opened: map_equations(opened, _revealed))
