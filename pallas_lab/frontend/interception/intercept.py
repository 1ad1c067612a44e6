"""Sends the kernel calls of programs that JAX compiles for the CPU to a Python callback."""

import contextlib
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, PartitionSpec

from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.conversion.converter import is_key, variable
from pallas_lab.frontend.export.kernel_probe import lowers_to_a_kernel
from pallas_lab.frontend.interception.grouping import grouped, together_p
from pallas_lab.frontend.interception.host_call import host_call
from pallas_lab.frontend.interception.joint_call import joint_call
from pallas_lab.frontend.interception.shared_rounding import in_passes
from pallas_lab.frontend.jaxprs import map_equations
from pallas_lab.frontend.patches import Patches
from pallas_lab.frontend.private_jax import (
    Point,
    jax_config,
    jax_core,
    key_implementation,
    mlir,
    source_info_util,
)
from pallas_lab.frontend.tracing.chip_identity import as_chip
from pallas_lab.frontend.tracing.editions import fresh_caches
from pallas_lab.frontend.tracing.hidden_kernels import tpu_rule
from pallas_lab.frontend.tracing.ref_names import noting_names
from pallas_lab.frontend.tracing.tracer import (
    Traced,
    no_mesh,
    trace,
)
from pallas_lab.topology import Topology

# Else JAX would give the wrappers below as the line of every operation that they pass on.
source_info_util.register_exclusion(__file__)

# Runs one kernel call on all devices. Each array has a leading axis of devices. Must not raise.
Handler = Callable[[Traced], Sequence[np.ndarray] | None]
# Takes the results of a program, and a way to run it again if that would have no other effect.
Watcher = Callable[[Any, Callable[[], Any] | None], object]

_OUTSIDE_EFFECTS = "IOEffect", "OrderedIOEffect", "DebugEffect", "OrderedDebugEffect"

_FOR_THE_CPU = "xla_cpu_", "xla_dump_", "xla_allow_excess_precision"


@dataclasses.dataclass(frozen=True)
class _Block:
    topology: Topology
    handle: Handler
    after_program: Watcher
    on_lowering: Callable[[Traced], object]


_patches = Patches[_Block | None]()
# For each program with a callback: its block, and whether it donates (None: it cannot be rerun).
_programs: weakref.WeakKeyDictionary[Any, tuple[_Block, bool | None]] = weakref.WeakKeyDictionary()


def _stacked(aval: Any, count: int) -> jax.ShapeDtypeStruct:
    var = variable(aval)
    if var.semaphore:
        raise PallasLabError(
            "This kernel passes a semaphore to another, so the two must be simulated together. "
            "Call both in one jax.jit, and in one shard_map if they use one."
        )
    return jax.ShapeDtypeStruct((count, *var.shape), var.dtype)


def _no_result(like: jax.ShapeDtypeStruct) -> np.ndarray:
    """For a call that did not finish: NaNs, or large integers that will not pass for an answer."""
    if jnp.issubdtype(like.dtype, jnp.inexact):
        return np.full(like.shape, np.nan).astype(like.dtype)
    high = 1 if like.dtype == bool else int(jnp.iinfo(like.dtype).max)
    return (high - np.indices(like.shape).sum(0).astype(np.uint64) % 2).astype(like.dtype)


def _plain(aval: Any) -> Any:
    """Without the mesh and its varying axes, which the callback has no use for."""
    return jax_core.ShapedArray(aval.shape, aval.dtype)


def _typed(data: Any, aval: Any) -> Any:
    return (
        jax.random.wrap_key_data(data, impl=key_implementation(aval.dtype))
        if is_key(aval.dtype)
        else data
    )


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
        else:
            mesh = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
        everywhere = PartitionSpec(mesh.axis_names)
        function = jax.shard_map(
            call, mesh=mesh, in_specs=everywhere, out_specs=everywhere, check_vma=False
        )
    shapes = [_stacked(aval, mesh.size if mesh else 1) for aval in ctx.avals_in]
    function.__name__ = "<lambda>"  # The run takes the kernel's name.
    with _outside_tracing():
        return trace(function, shapes, topology)


@contextlib.contextmanager
def _outside_tracing() -> Iterator[None]:
    before = jax_core.trace_ctx.axis_env
    jax_core.trace_ctx.set_axis_env(jax_core.top_axis_env)
    try:
        with no_mesh(), jax_core.set_current_trace(jax_core.eval_trace):
            yield
    finally:
        jax_core.trace_ctx.set_axis_env(before)


def _manual_mesh(context: Any) -> Any:
    return context.mesh if getattr(context, "manual_axes", None) else None


_by_rule_p = jax_core.Primitive("by_tpu_rule")
_by_rule_p.multiple_results = True
mlir.register_lowering(_by_rule_p, lambda ctx, *args, rule: rule(ctx, *args), cacheable=False)


def _by_tpu_rule(topology: Topology, equation: Any) -> Any:
    """A library's primitive may call a kernel on a TPU, and do without it on the CPU."""
    if (rule := tpu_rule(equation.primitive)) is None:
        return equation
    with _outside_tracing(), not_intercepted():
        if not lowers_to_a_kernel(equation, topology):
            return equation
    params = {"rule": functools.partial(rule, **equation.params)}
    return equation.replace(primitive=_by_rule_p, params=params)


@_patches.wraps("jaxpr lowering")
def _lower_jaxpr(
    block: _Block, lower: Callable[..., Any], ctx: Any, jaxpr: Any, *args: Any, **more: Any
) -> Any:
    mesh = _manual_mesh(ctx.axis_context)
    manual = mesh is not None and set(ctx.axis_context.manual_axes) == set(mesh.axis_names)
    if "cpu" in ctx.platforms:
        jaxpr = map_equations(jaxpr, functools.partial(_by_tpu_rule, block.topology))
        jaxpr = grouped(jaxpr, manual and mesh.size > 1)
        jaxpr = in_passes(jaxpr)
    return lower(ctx, jaxpr, *args, **more)


def _lower(primitive: Any, ctx: Any, *args: Any, **params: Any) -> Any:
    if (block := _patches.state) is None:
        return mlir._lowerings[primitive].rule(ctx, *args, **params)
    topology, handle = block.topology, block.handle
    context = ctx.module_context.axis_context
    mesh = _manual_mesh(context)
    if mesh is not None and set(context.manual_axes) != set(mesh.axis_names):
        raise PallasLabError(
            "A TPU kernel needs every axis of the mesh to be manual: name them all in shard_map."
        )
    count = mesh.size if mesh else 1
    results = [_stacked(aval, count) for aval in ctx.avals_out]
    traced = _trace_call(primitive, params, ctx, mesh, topology)
    with _outside_tracing(), not_intercepted():
        block.on_lowering(traced)

    def callback(*stacks: Any) -> list[np.ndarray]:
        outputs = handle(dataclasses.replace(traced, args=tuple(map(np.asarray, stacks))))
        return list(map(_no_result, results)) if outputs is None else list(outputs)

    def call(*operands: Any) -> list[Any]:
        arrays = list(map(_untyped, operands))
        if count == 1:
            own = [stack[0] for stack in host_call(callback, results, *(x[None] for x in arrays))]
        else:
            assert mesh is not None
            own = joint_call(callback, results, arrays, mesh.axis_names)
        return [_typed(array, aval) for array, aval in zip(own, ctx.avals_out, strict=True)]

    with jax_config._check_vma(False):
        plain = list(map(_plain, ctx.avals_in))
        return mlir.lower_fun(call, multiple_results=True)(ctx.replace(avals_in=plain), *args)


mlir.register_lowering(together_p, functools.partial(_lower, together_p), cacheable=False)


@_patches.replaces("kernel lowering")
def _kernel_lowering(point: Point, _: object) -> Any:
    return dataclasses.replace(
        mlir._lowerings[point.key], rule=functools.partial(_lower, point.key)
    )


@_patches.replaces("kernel lowering cache")
def _never_cached(*_: object) -> bool:
    """Each call needs a callback of its own, to be found on its own line."""
    return True


@_patches.wraps("kernel call")
def _bind_for_tpu(_: _Block, bind: Callable[..., Any], *args: Any, **params: Any) -> Any:
    return bind(*args, **(params | {"interpret": False}))


@_patches.wraps("platform branch")
def _choose_for_tpu(_: _Block, choose: Callable[..., Any], *args: Any, **branches: Any) -> Any:
    if "tpu" in branches and "mosaic" not in branches:
        return branches["tpu"](*args)
    return choose(*args, **branches)


@_patches.wraps("compile options")
def _options_for_cpu(
    _: _Block, get: Callable[..., Any], *args: Any, env_options_overrides: Any = None, **others: Any
) -> Any:
    """The CPU's compiler is not given XLA's flags for the TPU, which it would refuse."""
    given = (env_options_overrides or {}).items()
    kept = {k: v for k, v in given if not k.startswith("xla_") or k.startswith(_FOR_THE_CPU)}
    return get(*args, **(others | {"env_options_overrides": kept}))


@_patches.wraps("new executable")
def _note_program(
    block: _Block, create: Callable[..., None], program: Any, *args: Any, **options: Any
) -> None:
    create(program, *args, **options)
    if program.has_host_callbacks:
        given = inspect.signature(create).bind(program, *args, **options).arguments
        effects = [*given["unordered_effects"], *given["ordered_effects"]]
        donates = None
        if not program.mut and not any(type(e).__name__ in _OUTSIDE_EFFECTS for e in effects):
            donates = program.xla_executable.get_compiled_memory_stats().alias_size_in_bytes > 0
        _programs[program] = block, donates
        # JAX keeps a program with effects off its C++ path, which would pass `_watch` by.
        program.has_unordered_effects = True


def _copies(args: Sequence[Any]) -> list[Any]:
    return [jax.device_put(a, may_alias=False) if isinstance(a, jax.Array) else a for a in args]


@_patches.wraps("executable call")
def _watch(_: _Block, execute: Callable[..., Any], program: Any, *args: Any) -> Any:
    if program not in _programs:
        return execute(program, *args)
    block, donates = _programs[program]
    keep = _copies if donates else list
    kept = keep(args)

    def run(*values: Any) -> Any:
        results = execute(program, *values)
        jax.effects_barrier()
        return jax.block_until_ready(results)

    results = run(*args)
    block.after_program(results, None if donates is None else lambda: run(*keep(kept)))
    return results


def not_intercepted() -> contextlib.AbstractContextManager[None]:
    """For lowering a kernel for the TPU from inside an intercepting block."""
    return _patches.applied(None)


@contextlib.contextmanager
def intercepted(
    topology: Topology,
    handle: Handler,
    after_program: Watcher = lambda *_: None,
    on_lowering: Callable[[Traced], object] = lambda _: None,
) -> Iterator[None]:
    """Inside, this thread's kernel calls go to `handle`. Nothing compiled is reused outside."""
    with (
        _patches.applied(_Block(topology, handle, after_program, on_lowering)),
        as_chip(topology),
        noting_names(),
        fresh_caches(),
    ):
        yield
