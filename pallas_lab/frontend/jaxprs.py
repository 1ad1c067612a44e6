"""Walks and rewrites jaxprs, in the forms that each supported JAX gives them."""

from collections.abc import Callable, Iterator
from typing import Any

from pallas_lab.frontend.private_jax import jax_core

KERNEL_CALLS = ("pallas_call", "mpmd_map", "core_map")
_CLOSED_JAXPR: Any = getattr(jax_core, "ClosedJaxpr", ())  # JAX 0.12 merged it into Jaxpr.


def equations(jaxpr: Any, *, in_kernels: bool = True) -> Iterator[Any]:
    """Every equation at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        if in_kernels or equation.primitive.name not in KERNEL_CALLS:
            for inner in jax_core.jaxprs_in_params(equation.params):
                yield from equations(inner, in_kernels=in_kernels)


def calls_a_kernel(jaxpr: Any) -> bool:
    return any(equation.primitive.name in KERNEL_CALLS for equation in equations(jaxpr))


def are_same(new: Any, old: Any) -> bool:
    return len(new) == len(old) and all(a is b for a, b in zip(new, old, strict=True))


def map_jaxprs(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to the jaxprs in it; the same object if none changed."""
    if isinstance(value, jax_core.Jaxpr):
        return change(value)
    if isinstance(value, _CLOSED_JAXPR):
        inner = change(value.jaxpr)
        return value if inner is value.jaxpr else value.replace(jaxpr=inner)
    if type(value) in (tuple, list):
        items = [map_jaxprs(item, change) for item in value]
        return value if are_same(items, value) else type(value)(items)
    return value


def map_inner(equation: Any, change: Callable[[Any], Any]) -> Any:
    """The equation with `change` applied to its jaxprs; the same object if none changed."""
    params = {key: map_jaxprs(value, change) for key, value in equation.params.items()}
    unchanged = are_same(params.values(), equation.params.values())
    return equation if unchanged else equation.replace(params=params)


def map_equations(jaxpr: Any, change: Callable[[Any], Any]) -> Any:
    """The jaxpr with `change` applied to its own equations; the same object if none changed."""
    changed = list(map(change, jaxpr.eqns))
    return jaxpr if are_same(changed, jaxpr.eqns) else jaxpr.replace(eqns=changed)
