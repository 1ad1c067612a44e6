"""Sends the kernel calls of programs that JAX compiles for the CPU to a Python callback."""

import contextlib
import dataclasses
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src import config as jax_config
from jax._src import core as jax_core
from jax._src import source_info_util
from jax._src.interpreters import mlir, pxla
from jax._src.pallas import core as pallas_core
from jax._src.pallas import mpmd, pallas_call
from jax.experimental import io_callback
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.conversion.converter import is_key, variable
from pallas_lab.frontend.interception.grouping import grouped, together_p
from pallas_lab.frontend.tracing.chip_identity import as_chip
from pallas_lab.frontend.tracing.jit_options import without_tpu_options
from pallas_lab.frontend.tracing.ref_names import noting_names
from pallas_lab.frontend.tracing.tracer import (
    Traced,
    fresh_caches,
    no_mesh,
    plain_pipelines,
    trace,
)
from pallas_lab.topology import Topology

# Else JAX would give the wrappers below as the line of every operation that they pass on.
source_info_util.register_exclusion(__file__)

# Runs one kernel call on all devices. Each array has a leading axis of devices. Must not raise.
Handler = Callable[[Traced], Sequence[np.ndarray] | None]
# Takes the results of a program, and a way to run it again if that would have no other effect.
Watcher = Callable[[Any, Callable[[], Any] | None], object]

_START_SECONDS = 10
_OUTSIDE_EFFECTS = "IOEffect", "OrderedIOEffect", "DebugEffect", "OrderedDebugEffect"

_LOWERED = (pallas_call.pallas_call_p, mpmd.mpmd_map_p)
_BOUND = (*_LOWERED, *([pallas_core.core_map_p] if hasattr(pallas_core, "core_map_p") else ()))  # type: ignore[attr-defined]


def _stacked(aval: Any, count: int) -> jax.ShapeDtypeStruct:
    var = variable(aval)
    if var.semaphore:
        raise PallasLabError(
            "This kernel passes a semaphore to another, so the two must be simulated together. "
            "Call both in one jax.jit, and in one shard_map if they use one."
        )
    return jax.ShapeDtypeStruct((count, *var.shape), var.dtype)


def _plain(aval: Any) -> Any:
    """Without the mesh and its varying axes, which the callback has no use for."""
    return jax_core.ShapedArray(aval.shape, aval.dtype)


def _typed(data: Any, aval: Any) -> Any:
    return jax.random.wrap_key_data(data, impl=aval.dtype._impl) if is_key(aval.dtype) else data


def _untyped(value: Any) -> Any:
    return jax.random.key_data(value) if is_key(value.dtype) else value


def _trace_call(primitive: Any, params: Any, ctx: Any, mesh: Any, topology: Topology) -> Traced:
    """One call, as a function of every device's operands."""
    origin = source_info_util.current().traceback
    params = params | {"out_avals": tuple(map(_plain, ctx.avals_out))}

    def call(*stacks: Any) -> list[Any]:
        operands = [
            _typed(stack[0], aval) for stack, aval in zip(stacks, ctx.avals_in, strict=True)
        ]
        with source_info_util.user_context(origin):
            return [_untyped(result)[None] for result in primitive.bind(*operands, **params)]

    function: Callable[..., Any] = call
    if mesh is not None:
        if isinstance(mesh, AbstractMesh):  # Of a nested shard_map, with manual axes already.
            mesh = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))
        everywhere = PartitionSpec(mesh.axis_names)
        function = jax.shard_map(
            call, mesh=mesh, in_specs=everywhere, out_specs=everywhere, check_vma=False
        )
    shapes = [_stacked(aval, mesh.size if mesh else 1) for aval in ctx.avals_in]
    function.__name__ = "<lambda>"  # The run takes the kernel's name.
    with no_mesh(), jax_core.set_current_trace(jax_core.eval_trace), _no_axes():
        return trace(function, shapes, topology, reuse=False)


@contextlib.contextmanager
def _no_axes() -> Iterator[None]:
    before = jax_core.trace_ctx.axis_env
    jax_core.trace_ctx.set_axis_env(jax_core.top_axis_env)
    try:
        yield
    finally:
        jax_core.trace_ctx.set_axis_env(before)


class _WaitingRoom:
    """Holds the other devices while the first simulates a call.

    XLA ends the process if a device waits in a collective for 40 seconds.
    """

    def __init__(self, count: int) -> None:
        self._changed = threading.Condition()
        self._calls = [0] * count  # For the first device, those that it has finished.
        self._busy = False

    @contextlib.contextmanager
    def simulating(self) -> Iterator[None]:
        self._busy = True
        try:
            yield
        finally:
            with self._changed:
                self._busy = False
                self._calls[0] += 1
                self._changed.notify_all()

    def wait(self, position: Any) -> np.ndarray:
        device = int(position)
        with self._changed:
            self._calls[device] += 1
            while self._calls[0] < self._calls[device]:
                if not self._changed.wait(_START_SECONDS) and not self._busy:
                    break  # The first device may need this thread, or this device, to get there.
        return np.zeros((), bool)


def _manual_mesh(context: Any) -> Any:
    return context.mesh if getattr(context, "manual_axes", None) else None


def _lower_jaxpr(lower: Callable[..., Any], ctx: Any, jaxpr: Any, *args: Any, **more: Any) -> Any:
    mesh = _manual_mesh(ctx.axis_context)
    manual = mesh is not None and set(ctx.axis_context.manual_axes) == set(mesh.axis_names)
    if "cpu" in ctx.platforms:
        jaxpr = grouped(jaxpr, manual and mesh.size > 1)
    return lower(ctx, jaxpr, *args, **more)


def _lower(
    primitive: Any, topology: Topology, handle: Handler, ctx: Any, *args: Any, **params: Any
) -> Any:
    context = ctx.module_context.axis_context
    mesh = _manual_mesh(context)
    if mesh is not None and set(context.manual_axes) != set(mesh.axis_names):
        raise PallasLabError(
            "A TPU kernel needs every axis of the mesh to be manual: name them all in shard_map."
        )
    count = mesh.size if mesh else 1
    results = [_stacked(aval, count) for aval in ctx.avals_out]
    traced = _trace_call(primitive, params, ctx, mesh, topology)
    room = _WaitingRoom(count)

    def callback(*stacks: Any) -> list[np.ndarray]:
        with room.simulating():
            outputs = handle(dataclasses.replace(traced, args=tuple(map(np.asarray, stacks))))
        return [np.zeros(r.shape, r.dtype) for r in results] if outputs is None else list(outputs)

    def simulated(stacks: list[Any]) -> list[Any]:
        return io_callback(callback, results, *stacks)

    def idle(position: Any, _: Any) -> list[Any]:
        zero = io_callback(room.wait, jax.ShapeDtypeStruct((), bool), position)
        return [jnp.broadcast_to(zero, r.shape).astype(r.dtype) for r in results]

    def call(*operands: Any) -> list[Any]:
        if count == 1:
            stacks = simulated([_untyped(operand)[None] for operand in operands])
        else:  # The first device runs the kernel for all, and deals out the results.
            assert mesh is not None
            axes = mesh.axis_names
            position = lax.axis_index(axes)
            stacks = lax.cond(
                position == 0,
                simulated,
                functools.partial(idle, position),
                [lax.all_gather(_untyped(operand), axes) for operand in operands],
            )
            stacks = [lax.all_to_all(stack, axes, 0, 0, tiled=True) for stack in stacks]
        return [_typed(stack[0], aval) for stack, aval in zip(stacks, ctx.avals_out, strict=True)]

    with jax_config._check_vma(False):
        plain = list(map(_plain, ctx.avals_in))
        return mlir.lower_fun(call, multiple_results=True)(ctx.replace(avals_in=plain), *args)


def _bind_for_tpu(bind: Callable[..., Any], *args: Any, **params: Any) -> Any:
    return bind(*args, **(params | {"interpret": False}))


def _choose_for_tpu(choose: Callable[..., Any], *args: Any, **branches: Any) -> Any:
    if "tpu" in branches and "mosaic" not in branches:
        return branches["tpu"](*args)
    return choose(*args, **branches)


def _copies(args: Sequence[Any]) -> list[Any]:
    return [jax.device_put(a, may_alias=False) if isinstance(a, jax.Array) else a for a in args]


def _watch_programs(after: Watcher) -> contextlib.AbstractContextManager[Any]:
    """Calls `after` for each program that has a callback in it."""
    create, execute = pxla.ExecuteReplicated.__init__, pxla.ExecuteReplicated.__call__
    repeatable: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()  # If it donates.

    def created(program: Any, *args: Any, **options: Any) -> None:
        create(program, *args, **options)
        if program.has_host_callbacks:
            given = inspect.signature(create).bind(program, *args, **options).arguments
            effects = [*given["unordered_effects"], *given["ordered_effects"]]
            if not program.mut and not any(type(e).__name__ in _OUTSIDE_EFFECTS for e in effects):
                memory = program.xla_executable.get_compiled_memory_stats()
                repeatable[program] = memory.alias_size_in_bytes > 0
            # JAX keeps a program with effects off its C++ path, which would pass `watched` by.
            program.has_unordered_effects = True

    def watched(program: Any, *args: Any) -> Any:
        if not program.has_unordered_effects:
            return execute(program, *args)
        keep = _copies if repeatable.get(program) else list
        kept = keep(args)

        def run(*values: Any) -> Any:
            results = execute(program, *values)
            jax.effects_barrier()
            return jax.block_until_ready(results)

        results = run(*args)
        after(results, (lambda: run(*keep(kept))) if program in repeatable else None)
        return results

    return mock.patch.multiple(pxla.ExecuteReplicated, __init__=created, __call__=watched)


@contextlib.contextmanager
def intercepted(
    topology: Topology, handle: Handler, after_program: Watcher = lambda *_: None
) -> Iterator[None]:
    """Inside, each kernel call goes to `handle`. Nothing compiled inside is reused outside."""
    rules = mlir._platform_specific_lowerings["cpu"]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(rules))
        for primitive in (*_LOWERED, together_p):
            rule = functools.partial(_lower, primitive, topology, handle)
            mlir.register_lowering(primitive, rule, platform="cpu", cacheable=False)
        for primitive in _BOUND:
            bind = functools.partial(_bind_for_tpu, primitive.bind)
            stack.enter_context(mock.patch.object(primitive, "bind", bind))
        lower = functools.partial(_lower_jaxpr, mlir.jaxpr_subcomp)
        choose = functools.partial(_choose_for_tpu, lax.platform_dependent)
        for context in (
            mock.patch.object(mlir, "jaxpr_subcomp", lower),
            mock.patch.object(lax, "platform_dependent", choose),
            _watch_programs(after_program),
            without_tpu_options(),
            as_chip(topology),
            noting_names(),
            plain_pipelines(),
            fresh_caches(),
        ):
            stack.enter_context(context)
        yield
