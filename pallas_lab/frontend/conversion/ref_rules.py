"""Operations on refs: loads, stores and allocations."""

from collections.abc import Sequence
from typing import Any

import jax

from pallas_lab.frontend.conversion.converter import (
    Converter,
    UnsupportedError,
    named_inputs,
    rule,
    variable,
)
from pallas_lab.frontend.conversion.ref_views import view_of
from pallas_lab.frontend.conversion.value_rules import expand
from pallas_lab.program.ir import CoreKind, Var, View, Window, constant


def _load(at: Converter, equation: Any, view: View) -> Sequence[Var]:
    """A stride of 0 repeats one row, so that row is loaded and then broadcast."""
    (result,) = at.results(equation)
    kind, dims = view.steps[-1] if view.steps else ("", ())
    windows = [dim for dim in dims if isinstance(dim, Window)] if kind == "index" else []
    repeated = {axis for axis, window in enumerate(windows) if window.stride == 0}
    if not repeated:
        return at.add("load", [], [result], views={"ref": view})
    once = (
        Window(dim.start, constant(1)) if isinstance(dim, Window) and dim.stride == 0 else dim
        for dim in dims
    )
    view = View(view.base, (*view.steps[:-1], ("index", tuple(once))))
    shape = tuple(1 if axis in repeated else size for axis, size in enumerate(result.shape))
    row = at.add("load", [], [Var(shape, result.dtype)], views={"ref": view})
    return expand(at, lambda value: jax.numpy.broadcast_to(value, result.shape), row)


@rule("get")
def _get(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    view = view_of(at, args[0], equation.params["tree"].unflatten(args[1:]))
    return _load(at, equation, view)


@rule("masked_load")
def _masked_load(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    ref, transforms, mask, other = equation.params["args_tree"].unflatten(args)
    if mask is None:
        return _load(at, equation, view_of(at, ref, transforms))
    inputs = [mask] if other is None else [mask, other]
    return at.add("load", inputs, at.results(equation), views={"ref": view_of(at, ref, transforms)})


def _exchange(at: Converter, equation: Any, view: View, inputs: list[Var]) -> Sequence[Var]:
    """A store that returns the old value. Nearly always that is unused, and its load is dropped."""
    old = at.add("load", [], at.results(equation), views={"ref": view})
    at.add("store", inputs, [], views={"ref": view})
    return old


@rule("swap")
def _swap(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    view = view_of(at, args[0], equation.params["tree"].unflatten(args[2:]))
    return _exchange(at, equation, view, [args[1]])


@rule("masked_swap")
def _masked_swap(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    ref, transforms, value, mask = equation.params["args_tree"].unflatten(args)
    inputs = [value] if mask is None else [value, mask]
    return _exchange(at, equation, view_of(at, ref, transforms), inputs)


@rule("addupdate")
def _add_update(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    views = {"ref": view_of(at, args[0], equation.params["tree"].unflatten(args[2:]))}
    if at.kernel and at.kernel.kind is CoreKind.VECTOR:  # There it is atomic.
        return at.add(
            "vector_store", args[1:2], [], views=views, params={"how": "plain", "add": True}
        )
    type_ = jax.ShapeDtypeStruct(args[1].shape, args[1].dtype)
    old = at.add("load", [], [Var(type_.shape, type_.dtype)], views=views)
    total = at.inline(jax.make_jaxpr(jax.lax.add)(type_, type_), [*old, args[1]])
    return at.add("store", total, [], views=views)


@rule("get_global")
def _global(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    return at.add("allocate_once", [], [variable(equation.outvars[0].aval, "global")])


@rule("run_scoped")
def _run_scoped(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    jaxpr = equation.params["jaxpr"]
    refs = named_inputs(jaxpr)
    for ref in refs:
        at.add("allocate", [], [ref], params={"scoped": True})
    outputs = at.inline(jaxpr, [*args, *refs])
    at.add("release", [], [], params={"refs": refs, "scoped": True})
    return outputs


@rule("new_ref", "ref", "mutable_array", "empty_ref")
def _new_ref(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    ref = variable(equation.outvars[0].aval, "ref")
    if at.kernel is None and not ref.semaphore:
        ref.space = "hbm"
    blank = any(op.name == "garbage" and op.outputs == args for op in at.block.ops[-4:])
    return at.add("allocate", [] if blank else args, [ref])


@rule("freeze")
def _freeze(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    return at.add("load", [], at.results(equation), views={"ref": View(args[0])})


@rule("free_ref")
def _free(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    return at.add("release", [], [], params={"refs": args})


@rule("run_state")
def _run_state(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    jaxpr = equation.params["jaxpr"]
    refs, given, results = named_inputs(jaxpr), iter(args), at.results(equation)
    for n, initialised in enumerate(equation.params["is_initialized"]):
        value = next(given) if initialised else None
        if value is not None and value.space:
            refs[n] = value
        else:
            refs[n].space = "hbm" if at.kernel is None else "vmem"
            at.add("allocate", [value] if value else [], [refs[n]])
    at.inline(jaxpr, refs)
    return [
        ref if result.space else at.add("load", [], [result], views={"ref": View(ref)})[0]
        for ref, result in zip(refs, results, strict=True)
    ]


@rule("has_memory_space")
def _has_memory_space(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    return [constant(equation.params["memory_space"].name.lower() == args[0].space, bool)]


@rule("matmul_push_rhs", "matmul_acc_lhs", "matmul_pop", "matmul_lhs_fifo", "matmul_pop_fifo")
def _mxu(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    params = dict(equation.params)
    if "acc_transforms_tree" in params:
        if params["acc_transforms_tree"].num_leaves:
            raise UnsupportedError("a slice of an MXU accumulator")
        accumulator, *args = args
        params |= {"accumulator": accumulator.number, "mxu_index": int(accumulator.space[3:])}  # type: ignore[index]
    elif "acc_addr" in params:  # JAX 0.10
        params["accumulator"] = params["mxu_index"], params["acc_addr"]
    assert at.kernel is not None
    name = equation.primitive.name
    return at.add(name, args, at.results(equation), params=params, state=at.kernel.mxu)


@rule("delay", "trace_value")
def _marker(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    return at.add(equation.primitive.name, args, [], params=dict(equation.params))
