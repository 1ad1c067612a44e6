"""Calls, branches and loops."""

from collections.abc import Sequence
from typing import Any

import jax

from pallas_lab.frontend.conversion.converter import Converter, UnsupportedError, rule, variable
from pallas_lab.frontend.conversion.value_rules import pure
from pallas_lab.frontend.private_jax import jax_core, pallas_core
from pallas_lab.program.ir import Var, constant


@rule("jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "checkpoint", "remat2", "remat")
@rule("custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "xla_metadata_call", "compute_on")
@rule("composite", "custom_partitioning", "fusible", "simulated_together")
def _call(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    params = equation.params
    return at.inline(next(params[k] for k in ("jaxpr", "call_jaxpr", "call") if k in params), args)


@rule("call_hi_primitive")
def _high_level(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    def expand(*values: Any) -> Any:
        return equation.primitive.to_lojax(*values, **equation.params)

    types = [var.aval for var in equation.invars]
    with equation.ctx.manager, jax_core.extend_axis_env_nd(at.axes):
        return at.inline(jax.make_jaxpr(expand)(*types), args)


@rule("custom_fusion")
def _custom_fusion(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    params = equation.params
    own, rest = args[: params["num_consts"]], args[params["num_consts"] :]
    if at.kernel is not None and params["pallas_jaxpr"] is not None:
        return at.inline(params["pallas_jaxpr"], rest)
    return at.inline(params["jaxpr"], [*own, *rest[params["pallas_num_consts"] :]])


@rule("platform_index")
def _platform_index(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    platform = "tpu" if at.kernel is None else "mosaic"
    for index, platforms in enumerate(equation.params["platforms"]):
        if platforms is None or platform in platforms:
            return [constant(index)]
    raise UnsupportedError(f"lax.platform_dependent has no branch for {platform}")


@rule("cond")
def _cond(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    branches = equation.params["branches"]
    if args[0].value is not None:
        return at.inline(branches[min(max(int(args[0].value), 0), len(branches) - 1)], args[1:])
    blocks = [at.nested(branch, args[1:]) for branch in branches]
    return at.add("cond", args[:1], at.results(equation), blocks=blocks)


@rule("while")
def _while(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    params = equation.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carry = at.results(equation)
    test = at.nested(params["cond_jaxpr"], [*args[:first], *carry], carry)
    body = at.nested(params["body_jaxpr"], [*args[first:second], *carry], carry)
    if test.outputs[0].shape:  # Under vmap, each element stops when its own condition fails.
        return pure(at, equation, args)
    return at.add("while", args[second:], at.results(equation), blocks=[test, body])


@rule("scan")
def _scan(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    params = equation.params
    if "ft_in" in params:  # JAX 0.12
        consts, carried, _ = (len(list(part)) for part in params["ft_in"].update(args).unpack())
    else:
        consts, carried = params["num_consts"], params["num_carry"]
    inputs = [variable(aval) for aval in params["jaxpr"].in_avals[consts:]]
    body = at.nested(params["jaxpr"], [*args[:consts], *inputs], inputs)
    loop = {key: params[key] for key in ("length", "reverse", "unroll")} | {"carried": carried}
    return at.add("scan", args[consts:], at.results(equation), blocks=[body], params=loop)


@rule("check")
def _check(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    if equation.params["debug"] and not pallas_core.debug_checks_enabled():
        return []
    error = jax.tree.unflatten(equation.params["err_tree"], args)
    for effect, failed in error._pred.items():
        described = next(iter(error._metadata.values()))
        payload = jax.tree.leaves(error._payload[effect])
        message = getattr(jax.tree.unflatten(described, payload), "fmt_string", "check failed")
        at.add("check", [failed], [], params={"message": message})
    return []


@rule("debug_print")
def _debug_print(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    params = equation.params
    static = dict(params["static_args"])

    def text(*values: Any) -> str:
        given = iter(values)
        leaves = [
            static[n] if n in static else next(given) for n in range(len(static) + len(values))
        ]
        positional, named = jax.tree.unflatten(params["in_tree"], leaves)
        if params["has_placeholders"]:
            return params["fmt"].format(*positional, **named)
        return " ".join([params["fmt"], *map(str, positional)])

    return at.add("debug_print", args, [], params={"text": text})


@rule("debug_callback", "io_callback", "pure_callback")
def _callback(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    params = {"callback": equation.params["callback"]}
    return at.add("callback", args, at.results(equation), params=params)
