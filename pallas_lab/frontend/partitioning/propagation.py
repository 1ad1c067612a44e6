"""Asks Shardy, XLA's own propagation pass, which shardings it gives a program's arrays.

The program is lowered but not compiled. Each array of interest also feeds a probe, a call whose
result is unused and takes on its operand's sharding, so the probes do not change the answer.
"""

import re
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding

from pallas_lab.frontend.export.cpu_backend import chips_left_alone
from pallas_lab.frontend.jaxprs import KERNEL_CALLS, equations, map_jaxprs
from pallas_lab.frontend.private_jax import (
    hlo,
    ir,
    jax_config,
    jax_core,
    mlir,
    passmanager,
    sharding_impls,
)
from pallas_lab.frontend.tracing.tracer import Traced, tracing_context

# These hold a jaxpr that combines scalars, not one that runs in the program.
REDUCERS = ("reduce", "reduce_window", "scatter", "scatter-add", "scatter-mul", "scatter-sub")
_PROBE = re.compile(r'@pallas_lab_probe\(.*?backend_config = "(\d+)"(.*)')
_SHARDING = re.compile(r"#sdy\.sharding(?:_per_value<\[)?<@([\w.]+), \[([^\]]*)\]")
_MESH = re.compile(r"sdy\.mesh @([\w.]+) = <\[([^\]]*)\]")

_probe_p = jax_core.Primitive("probe")
_probe_p.def_abstract_eval(lambda x, *, aval, **_: aval)
_opaque_p = jax_core.Primitive("opaque")
_opaque_p.multiple_results = True
_opaque_p.def_abstract_eval(lambda *_, avals: avals)


def _lower_probe(ctx: Any, x: Any, *, aval: Any, number: int | None, sharding: Any) -> Any:
    if sharding is not None:
        x = mlir.wrap_with_sharding_op(ctx, x, aval, sharding._to_sdy_sharding(aval.ndim))
    shape = ir.RankedTensorType(x.type).shape
    if number is not None and 0 < len(shape) <= 18:
        factors = string.ascii_lowercase[8 : 8 + len(shape)]
        sizes = ", ".join(f"{name}={size}" for name, size in zip(factors, shape, strict=True))
        mapping = f"([{', '.join(factors)}])"
        call = hlo.CustomCallOp(
            [x.type], [x], "pallas_lab_probe", backend_config=ir.StringAttr.get(str(number))
        )
        call.attributes["has_side_effect"] = ir.BoolAttr.get(True)
        call.attributes["sdy.sharding_rule"] = ir.Attribute.parse(
            f"#sdy.op_sharding_rule<{mapping}->{mapping} {{{sizes}}}, custom>"
        )
    return [x]


def _lower_opaque(ctx: Any, *args: Any, avals: Any) -> Any:
    types = [
        ir.RankedTensorType.get(physical.shape, mlir.dtype_to_ir_type(physical.dtype))
        for physical in map(jax_core.physical_aval, avals)
    ]
    return hlo.CustomCallOp(types, list(args), "pallas_lab_kernel").results


mlir.register_lowering(_probe_p, _lower_probe)
mlir.register_lowering(_opaque_p, _lower_opaque)


def _abstract(value: Any) -> Any:
    """Without devices, so that one program may hold meshes in different orders."""
    if isinstance(value, NamedSharding):
        return NamedSharding(value.mesh.abstract_mesh, value.spec)
    if isinstance(value, jax.sharding.Mesh):
        return value.abstract_mesh
    if isinstance(value, Sharding):
        return sharding_impls.UNSPECIFIED
    return tuple(map(_abstract, value)) if type(value) is tuple else value


def named_sharding(stated: Any) -> NamedSharding | None:
    sharding = getattr(stated, "sharding", stated)
    return _abstract(sharding) if isinstance(sharding, NamedSharding) else None


def _like(equation: Any, primitive: Any, invars: Any, outvars: Any, **params: Any) -> Any:
    return equation.replace(
        primitive=primitive, invars=invars, outvars=outvars, params=params, effects=frozenset()
    )


def stubbed(body: Any, equation: Any) -> Any:
    """A body that takes and gives the same, and does nothing that XLA can see."""
    outvars = [jax_core.Var(variable.aval) for variable in body.outvars]
    arrays = [v for v in body.invars if isinstance(v.aval, jax_core.ShapedArray)]
    call = _like(equation, _opaque_p, arrays, outvars, avals=tuple(v.aval for v in outvars))
    return body.replace(eqns=[call], outvars=outvars, effects=frozenset())


def _without_kernels(body: Any) -> Any:
    """Lowering a kernel is slow and may fail, and no sharding passes through one."""
    kernel = next((e for e in equations(body) if e.primitive.name in KERNEL_CALLS), None)
    return body if kernel is None else stubbed(body, kernel)


def own_sharding(argument: Any) -> Any:
    if isinstance(argument, jax.Array) and not argument.committed:
        return None
    return getattr(argument, "sharding", None)


def argument_type(aval: Any, stated: Any) -> jax.ShapeDtypeStruct:
    named = named_sharding(stated)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=named, weak_type=aval.weak_type)


def lowered_module(
    traced: Traced,
    mesh: Any,
    program: Callable[..., Any],
    args: Sequence[Any],
    wanted: Any = None,
) -> Any:
    """The StableHLO of `program(*args)`, with Shardy's annotations. `wanted` is for its results."""
    # Without one sharded argument, JAX would lower for one device.
    anchor = jax.ShapeDtypeStruct((), "int32", sharding=NamedSharding(mesh, jax.P()))
    with (
        chips_left_alone(),
        tracing_context(traced.topology, mesh),
        jax_config.use_shardy_partitioner(True),
    ):
        function = jax.jit(
            lambda _, *values: program(*values), keep_unused=True, out_shardings=wanted
        )
        return function.trace(anchor, *args).lower(lowering_platforms=("tpu",)).compiler_ir()


def marked(equation: Any, numbers: Sequence[int | None], stated: Sequence[Any]) -> list[Any]:
    """The equation, and a probe for each result that has a number."""
    kind, outvars = equation.primitive.name, equation.outvars

    def probe(source: Any, n: int, sharding: Any = None) -> Any:
        params = {"aval": outvars[n].aval, "number": numbers[n], "sharding": sharding}
        return _like(equation, _probe_p, [source], [outvars[n]], **params)

    if kind == "device_put":
        return [
            probe(source, n, named_sharding(stated[n])) for n, source in enumerate(equation.invars)
        ]
    if kind in KERNEL_CALLS:
        avals = tuple(variable.aval for variable in outvars)
        arrays = [v for v in equation.invars if isinstance(v.aval, jax_core.ShapedArray)]
        equation = _like(equation, _opaque_p, arrays, outvars, avals=avals)
    params = {key: _abstract(value) for key, value in equation.params.items()}
    if kind == "shard_map":
        params["jaxpr"] = map_jaxprs(params["jaxpr"], _without_kernels)
    early = [
        v if n is None else jax_core.Var(v.aval) for v, n in zip(outvars, numbers, strict=True)
    ]
    probes = [probe(variable, n) for n, variable in enumerate(early) if numbers[n] is not None]
    return [equation.replace(outvars=early, params=params), *probes]


def propagate(
    traced: Traced, jaxpr: Any, values: list[Any], inputs: list[Any], outputs: list[Any]
) -> dict[int, tuple[str, str]]:
    """For each probed value's position in `values`, its mesh's axes and its dimensions."""
    meshes = [named.mesh for value in values if (named := named_sharding(value.stated))]
    mesh = max(meshes, key=lambda mesh: mesh.size, default=None)
    if mesh is None:
        return {}
    numbers = {value: n for n, value in enumerate(values)}

    def program(*args: Any) -> Any:
        probed = [
            _probe_p.bind(x, aval=value.aval, number=numbers[value], sharding=None)
            for x, value in zip(args, inputs, strict=True)
        ]
        consts = traced.closed_jaxpr.consts
        return jax_core.eval_jaxpr(jaxpr, consts, *probed)

    module = lowered_module(
        traced, mesh, program, [argument_type(v.aval, v.stated) for v in inputs]
    )
    with module.context:
        pipeline = passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)")
        pipeline.run(module.operation)
        text = module.operation.get_asm(large_elements_limit=16)
        main: Any = ir.SymbolTable(module.operation)["main"]
        results = list(map(str, main.attributes["res_attrs"])) if outputs else []
    axes = dict(_MESH.findall(text))
    # A result's sharding may differ from its value's: JAX has no words for part of an axis.
    returned = zip([numbers[value] for value in outputs[::-1]], results[::-1], strict=False)
    found = {}
    for number, rest in [*_PROBE.findall(text), *returned]:
        sharding = _SHARDING.search(rest)
        found[int(number)] = (axes.get(sharding[1], ""), sharding[2]) if sharding else ("", "")
    return found
