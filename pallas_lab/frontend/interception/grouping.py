"""Parts of an intercepted program whose kernel calls cannot be simulated one at a time."""

from typing import Any

from pallas_lab.frontend.conversion.converter import variable
from pallas_lab.frontend.private_jax import jax_core
from pallas_lab.frontend.tracing.tracer import KERNEL_CALLS, equations

# Stands for a whole jaxpr, which the simulator runs. It takes the jaxpr's constants first.
together_p = jax_core.Primitive("simulated_together")
together_p.multiple_results = True
together_p.def_abstract_eval(lambda *_, out_avals, **__: list(out_avals))


def _has_semaphore(variables: Any) -> bool:
    return any(variable(var.aval).semaphore for var in variables)


def _steers_a_kernel(equation: Any) -> bool:
    return equation.primitive.name in ("cond", "while") and any(
        inner.primitive.name in KERNEL_CALLS
        for jaxpr in jax_core.jaxprs_in_params(equation.params)
        for inner in equations(jaxpr)
    )


def grouped(jaxpr: Any, on_each_device: bool) -> Any:
    """The jaxpr, or one that hands all of it to the simulator.

    That is needed if its kernels pass semaphores to each other, or if each device decides for
    itself whether to call one.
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
    if first is None or _has_semaphore([*binders, *jaxpr.outvars]):
        return jaxpr
    results = [jax_core.Var(var.aval) for var in jaxpr.outvars]
    call = jax_core.new_jaxpr_eqn(
        binders, results, together_p, {"jaxpr": jaxpr}, frozenset(), first.source_info, first.ctx
    )
    return jaxpr.replace(eqns=[call], outvars=results)
