"""Kernel calls: `pallas_call`, `pl.kernel` and `core_map`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jax.experimental.pallas import tpu as pltpu

from pallas_lab.frontend.conversion import dma_rules, pipeline_rules, sparsecore_rules  # noqa: F401  (their rules)
from pallas_lab.frontend.conversion.converter import (
    Converter,
    KernelScope,
    UnsupportedError,
    core_kind,
    named_inputs,
    rule,
)
from pallas_lab.frontend.tracing import sources
from pallas_lab.frontend.tracing.tracer import kernel_name
from pallas_lab.program.ir import (
    Block,
    Body,
    CoreAxis,
    CoreKind,
    Kernel,
    Op,
    Operand,
    Tiling,
    Var,
    View,
    constant,
)

_MODES = {
    "Blocked": "blocked",
    "Squeezed": "squeezed",
    "Element": "element",
    "BoundedSlice": "bounded",
}


def _options(equation: Any) -> Any:
    options = equation.params["compiler_params"]
    if isinstance(options, dict) or hasattr(options, "items"):
        options = options.get("mosaic_tpu")
    if options is not None and not hasattr(options, "collective_id"):
        raise UnsupportedError("a kernel with compiler parameters for a GPU")
    return options


def _mesh_shape(at: Converter, mesh: Any) -> tuple[int, ...]:
    shape, name = tuple(mesh.shape.values()), at.topology.name
    most: tuple[int, ...] = (at.topology.generation.cores_per_device,)
    if core_kind(mesh) is not CoreKind.TENSOR:
        if (info := pltpu.get_tpu_info().sparse_core) is None:
            raise UnsupportedError(
                f"a SparseCore kernel on {name}: name a v5p, v6e or tpu7x topology"
            )
        most = info.num_cores, info.num_subcores
    if any(count > limit for count, limit in zip(shape, most, strict=False)):
        raise UnsupportedError(f"a kernel for {math.prod(shape)} cores on {name}, which has fewer")
    return shape


def _leaves_device(op: Op) -> bool:
    return any(not isinstance(a, CoreAxis) for axes in op.params.get("peer", ()) for a in axes)


def _needs_barrier(bodies: Sequence[Block], options: Any) -> bool:
    ops = [op for body in bodies for op in body.walk()]
    if getattr(options, "skip_device_barrier", False):
        return False
    if any(op.name == "barrier_semaphore" for op in ops):
        return False
    has_id = getattr(options, "collective_id", None) is not None
    if has_id and not getattr(options, "allow_collective_id_without_custom_barrier", False):
        return False
    return any(_leaves_device(op) for op in ops if op.compute is None)


def _tiling(at: Converter, mapping: Any, array: Var, args: list[Var]) -> Tiling:
    dims = mapping.block_shape
    if unknown := {type(dim).__name__ for dim in dims} - set(_MODES):
        raise UnsupportedError(f"a BlockSpec with a dimension of kind {unknown.pop()}")
    closed = mapping.index_map_jaxpr
    defined = sources.definition(closed.jaxpr)
    frames = (defined, *at.frames) if defined else at.frames
    index_map = at.nested(closed, args, frames=frames)
    indices = mapping.index_map_out_tree.unflatten(index_map.outputs)
    indices = indices if isinstance(indices, tuple | list) else (indices,)
    indices = indices[0] if len(indices) == 1 and isinstance(indices[0], tuple | list) else indices
    starts = [getattr(index, "start", index) for index in indices]
    lengths = [index.size for index in indices if hasattr(index, "stride")]
    key_shape = array.shape[len(dims) :]  # A PRNG key's data is always taken whole.
    given = [*starts, *[0] * len(key_shape), *lengths]
    index_map.outputs = [v if isinstance(v, Var) else constant(v) for v in given]
    sizes = (*(getattr(dim, "block_size", 1) for dim in dims), *key_shape)
    at_origin = all(v.value is not None and v.value == 0 for v in index_map.outputs)
    mode = mapping.pipeline_mode
    padding = (*(getattr(dim, "padding", (0, 0)) for dim in dims), *[(0, 0)] * len(key_shape))
    return Tiling(
        sizes=sizes,
        modes=(*(_MODES[type(dim).__name__] for dim in dims), *["blocked"] * len(key_shape)),
        padding=padding,
        index_map=index_map,
        frames=frames,
        buffer_count=mode.buffer_count if mode else 2,
        whole=at_origin and sizes == array.shape and not any(map(any, padding)),
        reloads=mode is not None and getattr(mode.revisit, "name", "") == "ANY",
    )


def _in_place(ref: Var, array: Var, passes_semaphores: bool) -> bool:
    if ref.space in ("hbm", "host", "semaphore") or array.space:
        return True
    return passes_semaphores and ref.shape == array.shape  # A DMA may still be filling it.


def _inside(outer: Var) -> Var:
    """The variable by which a kernel knows one of the program around it."""
    return dataclasses.replace(outer, value=None, number=Var((), None).number)


def _add(at: Converter, equation: Any, kernel: Kernel, jaxpr: Any) -> Sequence[Var]:
    if not at.frames and (defined := sources.definition(jaxpr)):
        at = dataclasses.replace(at, frames=(defined,))
    inputs = [*kernel.grid, *(o.array for o in kernel.operands if not o.is_output)]
    outputs = [o.array for o in kernel.operands if o.is_output]
    options = _options(equation)
    fields = dataclasses.fields(options) if options else ()
    settings = {field.name: getattr(options, field.name) for field in fields}
    kernel = dataclasses.replace(
        kernel,
        definition=sources.definition(jaxpr),
        compiler_params=settings,
        debug=bool(equation.params.get("debug")),
    )
    blocks = [
        *(body.block for body in kernel.bodies),
        *(o.tiling.index_map for o in kernel.operands if o.tiling),
    ]
    return at.add(
        "kernel", inputs, outputs, params={"kernel": kernel, "jaxpr": jaxpr}, blocks=blocks
    )


@rule("pallas_call")
def _pallas_call(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    params, options = equation.params, _options(equation)
    jaxpr, mapping = params["jaxpr"], params["grid_mapping"]
    if "SC_" in repr(getattr(options, "kernel_type", "")):
        raise UnsupportedError("a SparseCore kernel in pallas_call; use pl.kernel")
    # Refs that the kernel closes over come first, and stay where they are.
    closed_over = [_inside(arg) for arg in args[: len(jaxpr.constvars)]]
    shared = [Operand(ref, arg, False) for ref, arg in zip(closed_over, args, strict=False)]
    given = iter(args[len(shared) :])
    grid = tuple(constant(n) if isinstance(n, int) else next(given) for n in mapping.grid)
    step, extent = (tuple(Var((), constant(0).dtype) for _ in grid) for _ in range(2))
    visible = [n for n in range(len(grid)) if n not in mapping.vmapped_dims]
    names = mapping.grid_names or ()  # JAX 0.10 leaves out the axes that vmap added.
    named = step if len(names) == len(step) else [step[n] for n in visible]
    scope = KernelScope(
        step=[constant(0) if grid[n].value == 1 else step[n] for n in visible],
        extent=[grid[n] if grid[n].value is not None else extent[n] for n in visible],
        named_steps=dict(zip(names, named, strict=False)),
        collective_id=getattr(options, "collective_id", None),
        axis_sizes={
            n: size for n, size in zip(names, mapping.grid, strict=False) if isinstance(size, int)
        },
    )
    inside = dataclasses.replace(at, kernel=scope, scopes=())
    refs, arrays = named_inputs(jaxpr), [*given, *at.results(equation)]
    prefetched, first_output = mapping.num_index_operands, len(arrays) - mapping.num_outputs
    aliases = {first_output + out: source for source, out in params["input_output_aliases"]}
    passes_semaphores = any(array.semaphore for array in arrays)
    operands = []
    for n, (ref, array) in enumerate(zip(refs, arrays, strict=False)):
        tiling = None
        if n < prefetched:
            ref.space = "smem"
        elif not _in_place(ref, array, passes_semaphores):
            block = mapping.block_mappings[n - prefetched]
            tiling = _tiling(inside, block, array, [*step, *refs[:prefetched]])
        elif len(ref.shape) != len(array.shape) or ref.shape != array.shape:
            raise UnsupportedError(f"blocks of {ref.name}, which stays in {ref.space}")
        operands.append(Operand(ref, array, n >= first_output, tiling, aliases.get(n)))
    # Index maps take the prefetched scalars first, and an alias counts from the first operand.
    inputs = [*refs[: len(arrays)], *closed_over, *refs[len(arrays) :]]
    operands += shared
    body = inside.nested(jaxpr, [*closed_over, *refs], inputs)
    semantics = [
        str(getattr(s, "value", s)) for s in getattr(options, "dimension_semantics", None) or ()
    ]
    if len(semantics) == len(visible):  # Axes that vmap added are parallel.
        listed = dict(zip(visible, semantics, strict=True))
        semantics = [listed.get(n, "parallel") for n in range(len(grid))]
    parallel = tuple(n for n, s in enumerate(semantics) if s in ("parallel", "core_parallel"))
    scratch, barrier = tuple(refs[len(arrays) :]), _needs_barrier([body], options)
    name = kernel_name(equation)
    kernel = Kernel(
        name,
        (Body(CoreKind.TENSOR, body),),
        tuple(operands),
        scratch,
        grid,
        step,
        extent,
        parallel,
        barrier,
    )
    return _add(at, equation, kernel, jaxpr)


def _owners(jaxpr: Any) -> list[Any]:
    """The meshes that own a body's refs. They can be addressed, though they may have no body."""
    spaces = (getattr(var.aval, "memory_space", None) for var in (*jaxpr.constvars, *jaxpr.invars))
    return [mesh for space in spaces if (mesh := getattr(space, "mesh", None)) is not None]


def _scope(mesh: Any, meshes: Sequence[Any], position: Sequence[Var], options: Any) -> KernelScope:
    core_axes: dict[Any, CoreAxis] = {}
    for each in meshes:
        axes = (CoreAxis.NUMBER,) if core_kind(each) is CoreKind.TENSOR else tuple(CoreAxis)[::-1]
        core_axes |= zip(each.shape, axes, strict=False)
    return KernelScope(
        step=position,
        extent=list(map(constant, mesh.shape.values())),
        named_steps=dict(zip(mesh.shape, position, strict=True)),
        core_axes=core_axes,
        collective_id=getattr(options, "collective_id", None),
        axis_sizes=dict(mesh.shape),
        kind=core_kind(mesh),
    )


@rule("mpmd_map", "core_map")
def _on_cores(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    params, options = equation.params, _options(equation)
    meshes, jaxprs = (
        params.get("meshes") or [params["mesh"]],
        params.get("jaxprs") or [params["jaxpr"]],
    )
    binders = [*map(_inside, args[: len(jaxprs[0].constvars)]), *named_inputs(jaxprs[0])]
    # A value that the kernel closes over is passed in memory.
    refs = [
        var if var.space else dataclasses.replace(_inside(var), space="smem") for var in binders
    ]
    arrays = [*args, *at.results(equation)]
    for ref, var, _ in zip(refs, [*jaxprs[0].constvars, *jaxprs[0].invars], arrays, strict=False):
        if ref.space == "vmem" and var.aval.memory_space is None:
            ref.space = "hbm"  # A `jax.new_ref`, or a part of a hijax value, that names none.
    aliases = {len(args) + out: n for n, out in params.get("input_output_aliases", {}).items()}
    operands = tuple(
        Operand(refs[n], array, n >= len(args), None, aliases.get(n))
        for n, array in enumerate(arrays)
    )
    bodies = []
    for mesh, jaxpr in zip(meshes, jaxprs, strict=True):
        position = tuple(Var((), constant(0).dtype) for _ in mesh.shape)
        body = Body(core_kind(mesh), Block(list(refs)), _mesh_shape(at, mesh), position)
        scope = _scope(mesh, [*_owners(jaxpr), *meshes], position, options)
        inside = dataclasses.replace(at, block=body.block, kernel=scope, scopes=())
        if body.kind is CoreKind.VECTOR and sparsecore_rules.HAS_PUSH_STREAMS:
            scope.streams = Var((), None, "semaphore", "dma", "the subcore's streams")
            inside.add("allocate_once", [], [scope.streams])
        given = [
            ref
            if binder is ref
            else inside.add("load", [], [_inside(binder)], views={"ref": View(ref)})[0]
            for binder, ref in zip(binders, refs, strict=True)
        ]
        inside.inline(jaxpr, given)
        bodies.append(body)
    scratch, barrier = (
        tuple(refs[len(arrays) :]),
        _needs_barrier([b.block for b in bodies], options),
    )
    kernel = Kernel(
        kernel_name(equation), tuple(bodies), operands, scratch, (), (), (), (), barrier
    )
    return _add(at, equation, kernel, jaxprs[0])


@rule("program_id", "num_programs")
def _grid_position(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    if at.kernel is None:
        raise UnsupportedError(f"{equation.primitive.name} outside a kernel")
    along = at.kernel.step if equation.primitive.name == "program_id" else at.kernel.extent
    return [along[equation.params["axis"]]]
