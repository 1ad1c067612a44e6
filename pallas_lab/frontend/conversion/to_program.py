"""From a traced function to its program."""

from collections.abc import Callable

import jax

from pallas_lab.call_stack import with_room
from pallas_lab.frontend.conversion import (
    control_rules,  # noqa: F401  (their rules)
    kernel_rules,  # noqa: F401  (their rules)
    mesh_rules,
    ref_rules,  # noqa: F401  (their rules)
    value_rules,  # noqa: F401  (their rules)
)
from pallas_lab.frontend.conversion.converter import Converter, variable
from pallas_lab.frontend.tracing.tracer import Traced, tracing_context, usual_rules
from pallas_lab.program.dataflow import prune
from pallas_lab.program.ir import Block, Program
from pallas_lab.topology import Topology


@with_room
def convert(
    traced: Traced, converter: Callable[[Topology, Block], Converter] = Converter
) -> Program:
    closed, topology = traced.closed_jaxpr, traced.topology
    main = Block(
        [variable(a, name) for a, name in zip(closed.in_avals, traced.arg_names, strict=True)]
    )
    with tracing_context(topology, None), usual_rules():
        main.outputs = converter(topology, main).inline(closed, main.inputs)
    prune(main)
    layout = mesh_rules.layout_of(traced.mesh, topology)
    for op in main.walk():
        if op.name == "shard_map":
            mesh = op.params.pop("mesh")
            # A shard_map that names no devices runs on those of the current mesh.
            named = isinstance(mesh, jax.sharding.Mesh) or tuple(mesh.shape.items()) != layout.axes
            op.params["layout"] = mesh_rules.layout_of(mesh, topology) if named else layout
    return Program(main, layout)
