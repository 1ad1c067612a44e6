"""DMAs and semaphores."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from pallas_lab.frontend.conversion.converter import Converter, UnsupportedError, rule
from pallas_lab.frontend.conversion.ref_views import as_indirect, for_each_choice, operand, view_of
from pallas_lab.frontend.jaxprs import KERNEL_CALLS
from pallas_lab.frontend.tracing import sources
from pallas_lab.frontend.tracing.tracer import kernel_name
from pallas_lab.program.ir import CoreAxis, CoreKind, Var, View, constant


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
        is_subcore = at.kernel and at.kernel.kind is not CoreKind.TENSOR
        parts.append(((CoreAxis.GROUP if is_subcore else CoreAxis.NUMBER,), core))
    return [operand(index) for _, index in parts], {"peer": tuple(axes for axes, _ in parts)}


def _streams(at: Converter, source: View, target: View, device_id: Any) -> View | None:
    """The semaphore that takes the place of the author's, if this copy is a push stream."""
    if at.kernel is None or at.kernel.streams is None or device_id is not None:
        return None
    is_push = source.base.space == "vmem" and target.base.space in ("hbm", "vmem_shared", "smem")
    return View(at.kernel.streams) if is_push else None


def _name_block(role: str, views: dict[str, View]) -> None:
    """`emit_pipeline` does not keep the body's argument names, so use the array's.

    The copy of a block that it does not pipeline has no role, but the block has JAX's own name.
    """
    array, block = views["source"].base, views["target"].base
    if role != "fetch" and not block.name.endswith(".window_ref"):
        array, block = block, array
    if role or block.name.endswith(".window_ref"):
        block.name = f"{array.name} block"
    if role:
        (views.get("received") or views["sent"]).base.name = f"{array.name} {role}"


def _start(equation: Any, device_id: Any, at: Converter, refs: list[Any]) -> None:
    inputs, params = _peer(at, device_id, equation.params["device_id_type"])
    role = sources.pipeline_stage(equation)
    params |= {"role": role, "add": equation.params.get("add", False)}
    views, name = {}, "dma_start"
    for key, ref in zip(("source", "target", "received", "sent"), refs, strict=True):
        if indirect := as_indirect(at, ref):
            if at.kernel is None or at.kernel.kind is CoreKind.TENSOR:
                raise UnsupportedError("an indirect DMA on a TensorCore")
            views[key], (ids, ignored) = indirect
            if isinstance(ids, View):
                views["ids"] = ids
            name, inputs = "indirect_copy", [] if isinstance(ids, View) else [ids]
            params |= {
                "table": key,
                "ignored": ignored,
                "steered_by": inputs or [views["ids"].base],
            }
        elif ref is not None:
            views[key] = view_of(at, ref)
    source, target = views["source"], views["target"]
    _name_block(role, views)
    if name == "dma_start" and (streams := _streams(at, source, target, device_id)):
        views["received"], params["is_push"] = streams, True
    at.add(name, inputs, [], views=views, params=params)


@rule("dma_start")
def _dma_start(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    *refs, device_id = equation.params["tree"].unflatten(args)
    for_each_choice(at, refs, functools.partial(_start, equation, device_id))
    return []


def _await(equation: Any, device_id: Any, at: Converter, refs: list[Any]) -> None:
    """A wait for the source comes with its ends and its semaphores swapped."""
    source, target, semaphore, other = refs
    is_for_source = equation.params.get("is_wait_send", False)
    params = {"ends_pipeline": sources.pipeline_stage(equation) == "end"}
    if as_indirect(at, source) or as_indirect(at, target):  # It counts the bytes of the VMEM side.
        target = source if as_indirect(at, target) else target
        semaphore = other if is_for_source else semaphore
    elif at.kernel and at.kernel.streams and not (is_for_source and semaphore is not None):
        ends = [view_of(at, source), view_of(at, target)][:: -1 if is_for_source else 1]
        if streams := _streams(at, ends[0], ends[1], device_id):
            at.add("fence", [], [], views={"target": ends[1], "semaphore": streams}, params=params)
            return
    if semaphore is None:
        raise UnsupportedError("a wait for a DMA that has no semaphore")
    views = {"target": view_of(at, target), "semaphore": view_of(at, semaphore)}
    at.add("dma_wait", [], [], views=views, params=params)


@rule("dma_wait")
def _dma_wait(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    *refs, device_id = equation.params["tree"].unflatten(args)
    for_each_choice(at, refs, functools.partial(_await, equation, device_id))
    return []


@rule("semaphore_signal")
def _signal(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    ref, transforms, amount, device_id, core = equation.params["args_tree"].unflatten(args)
    inputs, params = _peer(at, device_id, equation.params["device_id_type"], core)
    views = {"semaphore": view_of(at, ref, transforms)}
    return at.add("semaphore_signal", [amount, *inputs], [], views=views, params=params)


@rule("semaphore_wait")
def _wait(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    ref, transforms, amount, *rest = equation.params["args_tree"].unflatten(args)
    # JAX 0.12.2 made `decrement` a parameter.
    (decrement,) = rest or [constant(equation.params["decrement"], bool)]
    views = {"semaphore": view_of(at, ref, transforms)}
    return at.add("semaphore_wait", [amount, decrement], [], views=views)


@rule("semaphore_read")
def _read(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    views = {"semaphore": view_of(at, *equation.params["args_tree"].unflatten(args))}
    return at.add("semaphore_read", [], at.results(equation), views=views)


@rule("get_barrier_semaphore")
def _barrier(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    ref = Var((), None, "semaphore", "barrier", "barrier semaphore")
    key: tuple[Any, ...] = (at.kernel and at.kernel.collective_id, equation.params.get("tag"))
    if key == (None, None):  # JAX then gives each kernel an id of its own.
        call = next(e for e in reversed(at.equations) if e.primitive.name in KERNEL_CALLS)
        key = kernel_name(call), at.frames[:1]
    return at.add("barrier_semaphore", [], [ref], params={"key": key})
