"""Operations on refs: loads, stores, DMAs, semaphores and allocations."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pallas_lab.frontend.conversion.converter import (
    Converter,
    UnsupportedError,
    named_inputs,
    rule,
    variable,
)
from pallas_lab.frontend.conversion.value_rules import expand
from pallas_lab.frontend.private_jax import state_types
from pallas_lab.frontend.tracing import sources
from pallas_lab.program.ir import Block, CoreAxis, Var, View, Window, constant

_STATIC_STEPS = {
    "ReshapeTransform": ("reshape", "shape"),
    "TransposeTransform": ("transpose", "permutation"),
    "PadTransform": ("pad", "shape"),
}


def _operand(value: Any) -> Var:
    return value if isinstance(value, Var) else constant(value)


def _dimension(index: Any) -> Var | Window:
    if hasattr(index, "stride"):
        return Window(_operand(index.start), _operand(index.size), index.stride)
    if isinstance(index, state_types.TransformedRef) or getattr(index, "space", None):
        raise UnsupportedError("a DMA indexed by a ref, which needs the SparseCore")
    return _operand(index)


def _view(ref: Any, transforms: Sequence[Any] = ()) -> View:
    while isinstance(ref, state_types.TransformedRef):
        ref, transforms = ref.ref, (*ref.transforms, *transforms)
    if not isinstance(ref, Var):
        raise UnsupportedError("pl.select_ref anywhere but in a DMA")
    steps: list[tuple[str, Any]] = []
    for transform in transforms:
        kind = type(transform).__name__
        if kind == "NDIndexer":
            steps.append(("index", tuple(map(_dimension, transform.indices))))
        elif kind == "BitcastTransform":
            steps.append(("bitcast", np.dtype(transform.dtype)))
        elif kind in _STATIC_STEPS:
            name, field = _STATIC_STEPS[kind]
            steps.append((name, tuple(getattr(transform, field))))
        elif kind not in ("AccessAssumptionTransform", "MemorySpaceCastTransform"):
            raise UnsupportedError(f"the ref transform {kind}")
    return View(ref, tuple(steps))


def _with_views(
    at: Converter, refs: list[Any], add: Callable[[Converter, list[Any]], None]
) -> None:
    """Calls `add` with a view of each ref, once in each branch that `pl.select_ref` implies."""
    for position, ref in enumerate(refs):
        chain: tuple[Any, ...] = ()
        while isinstance(ref, state_types.TransformedRef):
            ref, chain = ref.ref, (*ref.transforms, *chain)
        if isinstance(ref, tuple | list):
            blocks = [Block() for _ in ref]
            for choice, block in zip(ref, blocks, strict=True):
                chosen = state_types.TransformedRef(choice, chain[1:]) if chain[1:] else choice
                others = [*refs[:position], chosen, *refs[position + 1 :]]
                _with_views(dataclasses.replace(at, block=block), others, add)
            at.add("cond", [_operand(chain[0].idx)], [], blocks=blocks)
            return
    add(at, [None if ref is None else _view(ref) for ref in refs])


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
    view = _view(args[0], equation.params["tree"].unflatten(args[1:]))
    return _load(at, equation, view)


@rule("masked_load")
def _masked_load(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    ref, transforms, mask, other = equation.params["args_tree"].unflatten(args)
    if mask is None:
        return _load(at, equation, _view(ref, transforms))
    inputs = [mask] if other is None else [mask, other]
    return at.add("load", inputs, at.results(equation), views={"ref": _view(ref, transforms)})


def _exchange(at: Converter, equation: Any, view: View, inputs: list[Var]) -> Sequence[Var]:
    """A store that returns the old value. Nearly always that is unused, and its load is dropped."""
    old = at.add("load", [], at.results(equation), views={"ref": view})
    at.add("store", inputs, [], views={"ref": view})
    return old


@rule("swap")
def _swap(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    view = _view(args[0], equation.params["tree"].unflatten(args[2:]))
    return _exchange(at, equation, view, [args[1]])


@rule("masked_swap")
def _masked_swap(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    ref, transforms, value, mask = equation.params["args_tree"].unflatten(args)
    inputs = [value] if mask is None else [value, mask]
    return _exchange(at, equation, _view(ref, transforms), inputs)


@rule("addupdate")
def _add_update(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    views = {"ref": _view(args[0], equation.params["tree"].unflatten(args[2:]))}
    type_ = jax.ShapeDtypeStruct(args[1].shape, args[1].dtype)
    old = at.add("load", [], [Var(type_.shape, type_.dtype)], views=views)
    total = at.inline(jax.make_jaxpr(jax.lax.add)(type_, type_), [*old, args[1]])
    return at.add("store", total, [], views=views)


def _peer(at: Converter, device_id: Any, id_type: Any, core: Any = None) -> tuple[list[Var], Any]:
    """The indices in a device id, and the mesh axes that each one counts along."""
    names = tuple(name for name, _ in at.axes)
    core_axes = at.kernel.core_axes if at.kernel else {}
    parts: list[tuple[Any, Any]] = []
    if isinstance(device_id, dict):
        for key, index in device_id.items():
            axes = key if isinstance(key, tuple) else (key,)
            if not set(axes) <= {*names, *core_axes}:
                raise UnsupportedError(f"a device id along {key!r}, which is no axis of the mesh")
            parts.append((tuple(core_axes.get(axis, axis) for axis in axes), index))
    elif device_id is not None and id_type.name == "LOGICAL":
        parts.append((names, device_id))
    elif device_id is not None:
        indices = jax.tree.leaves(device_id)
        if len(indices) != len(names):
            return [], {
                "wrong": f"has {len(indices)} coordinates, but the mesh has {len(names)} axes"
            }
        parts += [((name,), index) for name, index in zip(names, indices, strict=True)]
    if core is not None:
        parts.append(((CoreAxis.NUMBER,), core))
    return [_operand(index) for _, index in parts], {"peer": tuple(axes for axes, _ in parts)}


def _start(equation: Any, device_id: Any, at: Converter, views: list[Any]) -> None:
    inputs, params = _peer(at, device_id, equation.params["device_id_type"])
    role = sources.pipeline_stage(equation)
    roles = dict(zip(("source", "target", "received", "sent"), views, strict=True))
    if role:  # `emit_pipeline` does not keep the body's argument names, so use the array's.
        array, slots = (views[0], views[1]) if role == "fetch" else (views[1], views[0])
        slots.base.name = f"{array.base.name} block"
        (views[2] or views[3]).base.name = f"{array.base.name} {role}"
    params |= {"role": role, "add": equation.params.get("add", False)}
    at.add("dma_start", inputs, [], views={k: v for k, v in roles.items() if v}, params=params)


@rule("dma_start")
def _dma_start(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    *refs, device_id = equation.params["tree"].unflatten(args)
    _with_views(at, refs, functools.partial(_start, equation, device_id))
    return []


@rule("dma_wait")
def _dma_wait(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    _, target, semaphore, _, _ = equation.params["tree"].unflatten(args)
    if semaphore is None:
        raise UnsupportedError("a wait for a DMA that has no semaphore")
    ends_pipeline = sources.pipeline_stage(equation) == "end"

    def add(at: Converter, views: list[Any]) -> None:
        roles = {"target": views[0], "semaphore": views[1]}
        at.add("dma_wait", [], [], views=roles, params={"ends_pipeline": ends_pipeline})

    _with_views(at, [target, semaphore], add)
    return []


@rule("semaphore_signal")
def _signal(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    ref, transforms, amount, device_id, core = equation.params["args_tree"].unflatten(args)
    inputs, params = _peer(at, device_id, equation.params["device_id_type"], core)
    views = {"semaphore": _view(ref, transforms)}
    return at.add("semaphore_signal", [amount, *inputs], [], views=views, params=params)


@rule("semaphore_wait")
def _wait(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    ref, transforms, amount, *rest = equation.params["args_tree"].unflatten(args)
    # JAX 0.12.2 made `decrement` a parameter.
    (decrement,) = rest or [constant(equation.params["decrement"], bool)]
    views = {"semaphore": _view(ref, transforms)}
    return at.add("semaphore_wait", [amount, decrement], [], views=views)


@rule("semaphore_read")
def _read(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    views = {"semaphore": _view(*equation.params["args_tree"].unflatten(args))}
    return at.add("semaphore_read", [], at.results(equation), views=views)


@rule("get_barrier_semaphore")
def _barrier(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    ref = Var((), None, "semaphore", "barrier", "barrier semaphore")
    key = (at.kernel and at.kernel.collective_id, equation.params.get("tag"))
    return at.add("barrier_semaphore", [], [ref], params={"key": key})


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
