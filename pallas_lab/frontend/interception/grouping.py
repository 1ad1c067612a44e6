"""Parts of an intercepted program whose kernel calls cannot be simulated one at a time."""

from typing import Any

from pallas_lab.frontend.conversion.converter import variable
from pallas_lab.frontend.jaxprs import KERNEL_CALLS, calls_a_kernel
from pallas_lab.frontend.private_jax import jax_core, state_types

# Stands for a whole jaxpr, which the simulator runs. It takes the jaxpr's constants first.
together_p = jax_core.Primitive("simulated_together")
together_p.multiple_results = True
together_p.def_abstract_eval(lambda *_, out_avals, **__: list(out_avals))


def _has_semaphore(variables: Any) -> bool:
    """A pinned buffer counts too: neither can be passed to a callback."""
    avals = (var.aval for var in variables)
    return any(variable(a).semaphore or isinstance(a, state_types.AbstractLinVal) for a in avals)


def _steers_a_kernel(equation: Any) -> bool:
    return equation.primitive.name in ("cond", "while") and any(
        map(calls_a_kernel, jax_core.jaxprs_in_params(equation.params))
    )


def _own_barriers(jaxpr: Any) -> int:
    """How many kernel calls keep in step by their own means. One in a loop counts twice."""
    return sum(map(_barriers_of, jaxpr.eqns))


def _barriers_of(equation: Any) -> int:
    if equation.primitive.name in KERNEL_CALLS:
        options = equation.params.get("compiler_params")
        has_id = getattr(options, "collective_id", None) is not None
        return int(has_id or getattr(options, "skip_device_barrier", False))
    count = sum(map(_own_barriers, jax_core.jaxprs_in_params(equation.params)))
    return 2 * count if equation.primitive.name in ("scan", "while") else count


def _sharing_barriers(jaxpr: Any) -> list[Any]:
    """The equations with such calls, if this is the innermost jaxpr that holds several."""
    found = [equation for equation in jaxpr.eqns if _barriers_of(equation)]
    is_loop = any(equation.primitive.name in ("scan", "while") for equation in found)
    return found if len(found) > 1 or is_loop else []


def grouped(jaxpr: Any, on_each_device: bool) -> Any:
    """The jaxpr, or one that hands all of it to the simulator.

    That is needed if its kernels pass semaphores to each other, if one's barrier could take
    another's signals, or if each device decides for itself whether to call one.
    """
    binders = [*jaxpr.constvars, *jaxpr.invars]
    first = next(
        (
            equation
            for equation in jaxpr.eqns
            if _has_semaphore(equation.outvars) or (on_each_device and _steers_a_kernel(equation))
        ),
        None,
    )
    if first is None and not any(variable(var.aval).space for var in binders):
        first = next(iter(_sharing_barriers(jaxpr)), None)
    if first is None or _has_semaphore([*binders, *jaxpr.outvars]):
        return jaxpr
    results = [jax_core.Var(var.aval) for var in jaxpr.outvars]
    call = jax_core.new_jaxpr_eqn(
        binders, results, together_p, {"jaxpr": jaxpr}, frozenset(), first.source_info, first.ctx
    )
    return jaxpr.replace(eqns=[call], outvars=results)
