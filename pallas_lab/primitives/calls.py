"""Kernel calls, `shard_map` and collectives."""

import math
from collections.abc import Callable
from typing import Any

from pallas_lab.primitives import overlapping, sharing
from pallas_lab.primitives.emitter import Emitter, rule, use_array
from pallas_lab.program.ir import CoreKind, Frame, Kernel, Op, Operand, Var
from pallas_lab.record.sites import Site
from pallas_lab.simulator.code import CallSites, Coroutine, KernelCode
from pallas_lab.simulator.kernel_calls import run_kernel
from pallas_lab.simulator.shard_maps import run_sharded
from pallas_lab.simulator.xla_collectives import run_collective


def _body(outer: Emitter, op: Op, index: int) -> Callable[..., Coroutine]:
    kernel: Kernel = op.params["kernel"]
    body = kernel.bodies[index]
    code = type(outer)(outer.unit, op, body.kind)
    code.unchanging = set() if code.mode.plain else sharing.unchanging_refs(kernel)
    if code.abridges and code.mode.arithmetic:
        awaited = overlapping.awaited_variables(kernel, code.unchanging)
        code.in_background, code.later = awaited is not None, awaited or set()
        code.puts_off_stores = code.in_background and not code.mode.watched
        code.keeping_compact = set() if code.in_background else code.unchanging & {*kernel.scratch}
    extents = (int(var.value) for var in kernel.grid if var.value is not None)
    code.repeats = outer.repeats * math.prod([*extents, *body.cores])
    code.branch(op, index)
    return code.function(
        "kernel", [*kernel.extent, *body.position, *kernel.step, *kernel.refs], "()"
    )


def _index_maps(outer: Emitter, op: Op) -> tuple[Callable[..., Any], bool]:
    """Their function, and whether the kernel writes to a ref that they read."""
    kernel: Kernel = op.params["kernel"]
    maps = [operand.tiling.index_map for operand in kernel.operands if operand.tiling]
    code = type(outer)(outer.unit, op)
    read = {view.base for block in maps for inner in block.walk() for view in inner.views.values()}
    code.silent, code.contested = True, kernel.stored_refs & read
    for block in maps:
        code.block(block)
    result = "".join(f"{code.names(block.outputs)}, " for block in maps) or "()"
    untiled = [operand.ref for operand in kernel.operands if not operand.tiling]
    inputs = [*untiled, *kernel.extent, *kernel.step]
    return code.function("index_maps", inputs, result), bool(code.contested)


def _array_of(code: Emitter, operand: Operand) -> Var:
    if (ref := operand.ref) and operand.tiling is None:
        return ref
    array = Var(operand.array.shape, ref.dtype, "hbm", name=ref.name, number=operand.array.number)
    if not code.mode.arithmetic and code.unit.wants(ref):
        code.unit.steering.add(array)
    return array


@rule("kernel")
def _kernel(code: Emitter, op: Op) -> None:
    code.boundary()
    kernel: Kernel = op.params["kernel"]

    def site(name: str, frames: tuple[Frame, ...] = op.frames, role: str = "", *refs: str) -> int:
        return code.unit.add_site(Site(name, frames, op.scopes, role, op, refs))

    operand_sites = []
    for operand in kernel.operands:
        frames = (operand.tiling and operand.tiling.frames) or op.frames
        about = frames, "write-back" if operand.is_output else "fetch", operand.ref.name
        operand_sites.append((site("block_copy", *about), site("block_wait", *about)))
    compiled = KernelCode(
        kernel,
        [_body(code, op, index) for index in range(len(kernel.bodies))],
        *_index_maps(code, op),
        [_array_of(code, operand) for operand in kernel.operands],
        CallSites(
            *map(
                site,
                (
                    "enter",
                    "exit",
                    "step",
                    "device_barrier",
                    "core_barrier",
                    "subcore_launch",
                    "join",
                ),
            )
        ),
        operand_sites,
    )
    extents = f"({''.join(f'{code.name(var)}, ' for var in kernel.grid)})"
    arrays = code.names(op.inputs[len(kernel.grid) :])
    call = code.call(run_kernel, "core", code.hold(compiled, "kernel"), extents, arrays)
    code.unpack(op.outputs, f"yield from {call}")
    if all(body.kind is not CoreKind.TENSOR for body in kernel.bodies):
        aliased = (kernel.operands[o.alias].array for o in kernel.operands if o.alias is not None)
        code.unjoined = {*op.outputs, *aliased, *(var for var in op.inputs if var.space)}


@rule("shard_map")
def _shard_map(code: Emitter, op: Op) -> None:
    code.boundary()
    (body,), inner = op.blocks, type(code)(code.unit)
    inner.repeats = code.repeats * (1 if op.params["nested"] else len(op.params["layout"].devices))
    inner.block(body)
    run = code.hold(
        inner.function("on_each_device", body.inputs, inner.names(body.outputs)), "body"
    )
    site, values = code.site(op, role="all_gather"), code.names(op.inputs)
    call = code.call(run_sharded, "core", site, code.hold(op, "op"), run, values)
    code.unpack(op.outputs, f"yield from {call}")


@rule("collective")
def _collective(code: Emitter, op: Op) -> None:
    code.boundary()
    if code.unit.has_open_calls and code.mode.accesses:
        for var in filter(code.is_at_hand, op.inputs):
            code.line(code.call(use_array, "core", code.site(op, timed=False), code.name(var)))
    site = code.site(op, role=op.params["kind"])
    is_needed = "steered_by" in op.params or any(map(code.unit.wants, op.outputs))
    values = code.names(op.inputs if is_needed else [])
    call = code.call(run_collective, "core", site, code.hold(op, "op"), values)
    code.unpack(op.outputs, f"yield from {call}")
