"""Asks XLA's SPMD partitioner for the program that each device would run.

The function is compiled for CPU devices of our own, with stubs for kernels and `shard_map` bodies.
What is read is the dump that follows the partitioner: the CPU's later passes widen bfloat16 and
merge collectives of different lines.
"""

import dataclasses
import re
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh

from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.jaxprs import KERNEL_CALLS, map_inner
from pallas_lab.frontend.partitioning import propagation
from pallas_lab.frontend.private_jax import jax_core, xla_client
from pallas_lab.frontend.tracing import sources
from pallas_lab.frontend.tracing.tracer import Traced
from pallas_lab.program.ir import Frame

MOST_DEVICES = 2048
MARK = re.compile(r"lab_mark_(\d+)")


@dataclasses.dataclass(frozen=True)
class Mark:
    """Where an equation is.

    Attributes:
      count: How often it runs; None in a `while` loop or a branch.
    """

    frames: tuple[Frame, ...]
    count: int | None


@dataclasses.dataclass(frozen=True)
class Partitioned:
    """Attributes:
    hlo: Each instruction's `op_name` holds the number of its mark, as `MARK` finds it.
    """

    hlo: str
    marks: list[Mark]


def partition(traced: Traced, mesh: AbstractMesh) -> Partitioned:
    if mesh.size > MOST_DEVICES:
        raise PallasLabError(f"XLA's partitioner is asked for at most {MOST_DEVICES:,} devices.")
    marks: list[Mark] = []
    closed = traced.closed_jaxpr
    given = list(map(propagation.own_sharding, traced.args))
    wanted: list[Any] = [None] * len(closed.out_avals)
    if call := _only_jit(closed.jaxpr):
        # As a nested call's, its shardings would be constraints, which XLA treats differently.
        stated = map(propagation.named_sharding, call.params["in_shardings"])
        given = [named or own for named, own in zip(stated, given, strict=True)]
        wanted = list(map(propagation.named_sharding, call.params["out_shardings"]))
        closed = call.params["jaxpr"]
    jaxpr = _marked(closed.jaxpr, Mark((), 1), marks)
    args = list(map(propagation.argument_type, closed.in_avals, given))

    def program(*values: Any) -> Any:
        return jax_core.eval_jaxpr(jaxpr, closed.consts, *values)

    module = propagation.lowered_module(traced, mesh, program, args, wanted)
    is_open = [sharding is None for sharding in wanted]
    return Partitioned(_dump_after_partitioner(module, mesh.size, is_open), marks)


def may_add_collectives(traced: Traced) -> bool:
    """False where it is plain that the partitioner has nothing to do."""
    if traced.mesh is None or traced.mesh.size == 1:
        return False
    jaxpr, stated = traced.closed_jaxpr.jaxpr, list(map(propagation.own_sharding, traced.args))
    if call := _only_jit(jaxpr):
        jaxpr = call.params["jaxpr"].jaxpr
        stated += [*call.params["in_shardings"], *call.params["out_shardings"]]
    is_one_shard_map = [equation.primitive.name for equation in jaxpr.eqns] == ["shard_map"]
    return not is_one_shard_map or any(map(propagation.named_sharding, stated))


def donated_arguments(traced: Traced) -> set[str]:
    call = _only_jit(traced.closed_jaxpr.jaxpr)
    donated = call.params["donated_invars"] if call else ()
    return {name for name, is_donated in zip(traced.arg_names, donated, strict=False) if is_donated}


def _only_jit(jaxpr: Any) -> Any:
    """The one equation of a function that is itself jitted."""
    call = jaxpr.eqns[0] if len(jaxpr.eqns) == 1 else None
    if call is None or call.primitive.name != "jit":
        return None
    is_whole = (list(call.invars), list(call.outvars)) == (list(jaxpr.invars), list(jaxpr.outvars))
    return call if is_whole else None


def _marked(jaxpr: Any, around: Mark, marks: list[Mark]) -> Any:
    rewritten = [part for equation in jaxpr.eqns for part in _with_mark(equation, around, marks)]
    return jaxpr.replace(eqns=rewritten)


def _with_mark(equation: Any, around: Mark, marks: list[Mark]) -> list[Any]:
    name, params, info = equation.primitive.name, equation.params, equation.source_info
    stack = info.name_stack.extend(f"lab_mark_{len(marks)}")
    marks.append(Mark(sources.frames(equation, around.frames), around.count))
    changed = equation.replace(source_info=info.replace(name_stack=stack))
    if name == "shard_map":
        changed = map_inner(changed, lambda body: propagation.stubbed(body, equation))
    elif name not in (*propagation.REDUCERS, *KERNEL_CALLS):
        count = None if name in ("while", "cond") else around.count
        inside = Mark(
            marks[-1].frames, count and count * (params["length"] if name == "scan" else 1)
        )
        changed = map_inner(changed, lambda inner: _marked(inner, inside, marks))
    stated = params["devices"] if name == "device_put" else ()
    return propagation.marked(changed, [None] * len(equation.outvars), stated)


def _dump_after_partitioner(module: Any, count: int, open_outputs: list[bool]) -> str:
    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=count)
    options: Any = xla_client.CompileOptions()
    options.num_replicas, options.num_partitions = 1, count
    options.device_assignment = xla_client.DeviceAssignment.create(np.arange(count)[None])
    build = options.executable_build_options
    build.use_spmd_partitioning = build.use_shardy_partitioner = True
    build.allow_spmd_sharding_propagation_to_output = open_outputs or [True]
    build.allow_spmd_sharding_propagation_to_parameters = [True]
    with tempfile.TemporaryDirectory(prefix="pallas-lab-") as folder:
        build.debug_options.xla_dump_to = folder
        build.debug_options.xla_dump_hlo_pass_re = "spmd-partitioning"
        build.debug_options.xla_backend_optimization_level = 0
        failure = "no dump was written"
        try:
            client.compile_and_load(module, xla_client.DeviceList(tuple(client.devices())), options)
        except jax.errors.JaxRuntimeError as error:  # A stub ends it, after the dump is made.
            failure = str(error)
        for path in Path(folder).glob("*after_spmd-partitioning*.txt"):
            return path.read_text(encoding="utf-8", errors="replace")
    raise PallasLabError(f"XLA's partitioner gave no answer: {failure}")
