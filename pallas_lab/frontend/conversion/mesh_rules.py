"""`shard_map` and the collectives inside it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.sharding import Mesh

from pallas_lab.frontend.conversion.converter import Converter, UnsupportedError, named_inputs, rule
from pallas_lab.program.ir import Block, MeshLayout, Var, View
from pallas_lab.topology import Topology

_SAME_AS = {
    "psum_invariant": "psum",
    "unreduced_psum": "psum",
    "all_gather_invariant": "all_gather",
    "all_gather_reduced": "all_gather",
    "unreduced_reduce_scatter": "reduce_scatter",
}


def layout_of(mesh: Any, topology: Topology) -> MeshLayout:
    if mesh is None:
        return MeshLayout((), (0,))
    if isinstance(mesh, Mesh):
        devices = topology.positions(list(mesh.devices.flat))
    else:
        devices = topology.positions(list(topology.mesh(dict(mesh.shape)).devices.flat))
    return MeshLayout(tuple(mesh.shape.items()), tuple(devices))


def _names(axes: Any) -> tuple[Any, ...]:
    return () if axes is None else tuple(axes) if isinstance(axes, tuple | list) else (axes,)


def _split(spec: Any, manual: Any) -> tuple[tuple[str, ...], ...]:
    parts = getattr(spec, "partitions", spec)
    return tuple(tuple(n for n in _names(axes) if n in manual) for axes in parts)


def _like(ref: Var) -> Var:
    return Var(ref.shape, ref.dtype, name=ref.name)


def _contents(at: Converter, ref: Var) -> Var:
    return at.add("load", [], [_like(ref)], views={"ref": View(ref)})[0]


@rule("shard_map")
def _shard_map(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    params = equation.params
    mesh, manual = params["mesh"], params["newly_manual_axes"]
    if any(arg.space and arg.semaphore for arg in args):
        raise UnsupportedError("a semaphore passed into shard_map")
    if any(
        getattr(spec, "unreduced", None) for spec in (*params["in_specs"], *params["out_specs"])
    ):
        raise UnsupportedError("an unreduced sharding")
    binders, results = named_inputs(params["jaxpr"]), at.results(equation)
    body, values = Block(list(binders)), list(args)
    inside = dataclasses.replace(at, block=body, axes=at.axes or tuple(mesh.shape.items()))
    # A ref goes in as its value, which each device updates and gives back as a further result.
    refs = [n for n, arg in enumerate(args) if arg.space]
    for n in refs:
        values[n], body.inputs[n] = _contents(at, args[n]), _like(binders[n])
        binders[n].space = args[n].space
        inside.add("allocate", [body.inputs[n]], [binders[n]])
    body.outputs = inside.inline(params["jaxpr"], binders)
    body.outputs += [_contents(inside, binders[n]) for n in refs]
    updated = [_like(args[n]) for n in refs]
    out_specs = [*params["out_specs"], *(params["in_specs"][n] for n in refs)]
    described = {
        "mesh": mesh,
        "nested": bool(at.axes),
        "in_specs": [_split(spec, manual) for spec in params["in_specs"]],
        "out_specs": [_split(spec, manual) for spec in out_specs],
    }
    at.add("shard_map", values, [*results, *updated], blocks=[body], params=described)
    for n, value in zip(refs, updated, strict=True):
        at.add("store", [value], [], views={"ref": View(args[n])})
    return results


@rule("axis_index")
def _axis_index(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    axes = _names(equation.params["axis_name"])
    if at.kernel is not None and axes[0] in at.kernel.named_steps:
        return [at.kernel.named_steps[axes[0]]]
    return at.add("axis_index", [], at.results(equation), params={"axes": axes})


@rule("psum", "pmax", "pmin", "all_gather", "reduce_scatter", "all_to_all", "ppermute", *_SAME_AS)
@rule("pbroadcast", "ragged_all_to_all")
def _collective(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    name, params = equation.primitive.name, dict(equation.params)
    axes = _names(params.get("axes", params.get("axis_name")))
    if at.kernel is not None or not all(axis in dict(at.axes) for axis in axes):
        raise UnsupportedError(f"{name} along {axes} here")
    params |= {"kind": _SAME_AS.get(name, name), "axes": axes}
    params["senders"] = {target: source for source, target in params.get("perm", ())}
    if name == "ragged_all_to_all":
        params["steered_by"] = args[3:4]  # The sizes that it sends decide its time.
    return at.add("collective", args, at.results(equation), params=params)
