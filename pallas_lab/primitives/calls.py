"""Kernel calls, `shard_map` and collectives: the functions and sites that the simulator drives."""

import dataclasses
from collections.abc import Callable
from typing import Any

from pallas_lab.primitives import (  # noqa: F401  (their rules)
    accesses,
    control,
    dmas,
    effects,
    sharing,
)
from pallas_lab.primitives.emitter import Emitter, Mode, Unit, rule
from pallas_lab.primitives.events import Site
from pallas_lab.program.dataflow import steering
from pallas_lab.program.ir import Block, Kernel, Op, Program, Var


@dataclasses.dataclass(frozen=True)
class KernelCode:
    """A kernel, ready to run.

    Attributes:
      body: A coroutine of the core, the grid step, the grid's extents and the refs.
      index_maps: Gives each operand's block index, from the core, the step and the prefetched refs.
      sites: Those of the call itself, by name.
      operand_sites: For each operand, the site of its copies and of its waits.
      stored: The refs that the body may write.
    """

    kernel: Kernel
    body: Callable[..., Any]
    index_maps: Callable[..., Any]
    sites: dict[str, int]
    operand_sites: list[tuple[int, int]]
    stored: set[Var]


@dataclasses.dataclass(frozen=True)
class ProgramCode:
    """A program, ready to run.

    Attributes:
      devices: Those of the topology that it uses.
      reloaded: The buffers of `emit_pipeline` that are fetched into.
    """

    unit: Unit
    main: Callable[..., Any]
    devices: tuple[int, ...]
    reloaded: set[Var]


def _coroutine(code: Emitter, inputs: list[Var], block: Block) -> Callable[..., Any]:
    def write() -> str:
        code.block(block)
        return f"({code.names(block.outputs)})"

    return code.function(inputs, write)


def _index_maps(unit: Unit, op: Op) -> Callable[..., Any]:
    kernel, code = op.params["kernel"], Emitter(unit, op, silent=True)
    tilings = [operand.tiling for operand in kernel.operands if operand.tiling]

    def write() -> str:
        for tiling in tilings:
            code.block(tiling.index_map)
        return "".join(f"({code.names(tiling.index_map.outputs)}), " for tiling in tilings) or "()"

    untiled = [operand.ref for operand in kernel.operands if not operand.tiling]
    return code.function([*untiled, *kernel.step], write)


@rule("kernel")
def _kernel(code: Emitter, op: Op) -> None:
    code.boundary()
    kernel, unit = op.params["kernel"], code.unit

    def site(name: str, frames: Any = op.frames, role: str = "", *refs: str) -> int:
        return unit.add_site(Site(name, frames, op.scopes, role, op, refs))

    operand_sites = []
    for operand in kernel.operands:
        frames = (operand.tiling and operand.tiling.frames) or op.frames
        role = "write-back" if operand.is_output else "fetch"
        about = frames, role, operand.ref.name
        operand_sites.append((site("block_copy", *about), site("block_wait", *about)))
    body = Emitter(unit, op)
    body.unchanging = sharing.unchanging_refs(kernel)
    compiled = KernelCode(
        kernel,
        _coroutine(body, [*kernel.extent, *kernel.step, *kernel.refs], kernel.bodies[0].block),
        _index_maps(unit, op),
        {name: site(name) for name in ("enter", "exit", "step", "device_barrier", "core_barrier")},
        operand_sites,
        sharing.stored_refs(kernel),
    )
    extents = "".join(f"{code.name(var)}, " for var in kernel.grid)
    arrays = code.names(op.inputs[len(kernel.grid) :])
    call = f"core.machine.run_kernel(core, {code.hold(compiled)}, ({extents}), ({arrays}))"
    code.unpack(op.outputs, f"yield from {call}")


@rule("shard_map")
def _shard_map(code: Emitter, op: Op) -> None:
    code.boundary()
    (body,) = op.blocks
    run = code.hold(_coroutine(Emitter(code.unit), body.inputs, body))
    site = code.site(op, role="all_gather")
    call = (
        f"core.machine.run_sharded(core, {site}, {code.hold(op)}, {run}, ({code.names(op.inputs)}))"
    )
    code.unpack(op.outputs, f"yield from {call}")


@rule("collective")
def _collective(code: Emitter, op: Op) -> None:
    code.boundary()
    site = code.site(op, role=op.params["kind"])
    values = code.names(op.inputs) if any(map(code.unit.wants, op.outputs)) else ""
    call = f"core.machine.run_collective(core, {site}, {code.hold(op)}, ({values}))"
    code.unpack(op.outputs, f"yield from {call}")


def generate(program: Program, mode: Mode) -> ProgramCode:
    unit = Unit(program, mode, steering(program.main))
    code = Emitter(unit)
    code.shared_by = len(program.mesh.devices)
    ops = list(program.main.walk())
    layouts = [program.mesh, *(op.params["layout"] for op in ops if op.name == "shard_map")]
    devices = tuple(dict.fromkeys(device for layout in layouts for device in layout.devices))
    starts = (op for op in ops if op.name == "dma_start")
    reloaded = {op.views["target"].base for op in starts if op.params["role"] == "fetch"}
    return ProgramCode(unit, _coroutine(code, program.main.inputs, program.main), devices, reloaded)
