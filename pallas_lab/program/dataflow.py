"""Which values a program needs."""

import collections
from collections.abc import Iterable

from pallas_lab.program.ir import Block, Op, Var

_READ_ONLY = ("load", "axis_index", "garbage")
_STEERED_BY_INPUTS = ("dma_start", "semaphore_signal", "semaphore_wait", "delay")


def uses(op: Op) -> list[Var]:
    """The variables that an operation reads, not counting those that its blocks do."""
    viewed = (var for view in op.views.values() for var in (view.base, *view.indices()))
    return [*op.inputs, *viewed]


def prune(block: Block, live: set[Var] | None = None) -> None:
    """Drops operations that have no effect and whose results nothing uses."""
    live = set() if live is None else live
    live.update(block.outputs)
    kept = []
    for op in reversed(block.ops):
        if (op.compute or op.name in _READ_ONLY) and live.isdisjoint(op.outputs):
            continue
        for inner in op.blocks:
            prune(inner, live)
        if op.name == "cond" and not op.outputs and not any(inner.ops for inner in op.blocks):
            continue
        live.update(uses(op))
        kept.append(op)
    block.ops = kept[::-1]


class _Graph:
    """What each variable depends on. A ref stands for everything that is ever stored in it."""

    def __init__(self) -> None:
        self.needs: dict[Var, list[Var]] = collections.defaultdict(list)
        self.roots: list[Var] = []

    def all_need(self, variables: Iterable[Var], needed: Iterable[Var]) -> None:
        needed = list(needed)
        for var in variables:
            self.needs[var] += needed

    def each_needs(self, variables: Iterable[Var], needed: Iterable[Var]) -> None:
        for var, other in zip(variables, needed, strict=False):
            self.needs[var].append(other)

    def add(self, op: Op) -> None:
        self.roots += [var for view in op.views.values() for var in view.indices()]
        if op.name == "kernel":
            self._kernel(op)
        elif op.name == "cond":
            self.roots += op.inputs
            for block in op.blocks:
                self.each_needs(op.outputs, block.outputs)
        elif op.blocks:
            body = op.blocks[-1]
            carried = len(op.inputs) if op.name == "while" else op.params.get("carried", 0)
            self.each_needs(body.inputs, op.inputs)
            self.each_needs(op.outputs, body.outputs)
            self.each_needs(op.outputs[:carried], body.inputs)
            self.each_needs(body.inputs[:carried], body.outputs)
            self.roots += op.blocks[0].outputs if op.name == "while" else []
        elif op.name in _STEERED_BY_INPUTS:
            self.roots += op.inputs
            if op.name == "dma_start":
                self.all_need([op.views["target"].base], [op.views["source"].base])
        elif op.name == "store":
            self.all_need([op.views["ref"].base], op.inputs)
        elif op.state is not None:
            self.all_need(op.outputs, [op.state])
            self.all_need([op.state], op.inputs)
        else:
            self.all_need(op.outputs, uses(op))

    def _kernel(self, op: Op) -> None:
        kernel = op.params["kernel"]
        self.roots += kernel.grid
        for operand in kernel.operands:
            self.roots += operand.tiling.index_map.outputs if operand.tiling else []
            shared = [operand.ref, operand.array]
            if operand.alias is not None:
                shared.append(kernel.operands[operand.alias].ref)
            if operand.is_output or operand.array.space or kernel.passes_semaphores:
                self.all_need(shared, shared)
            else:
                self.all_need([operand.ref], [operand.array])


def steering(main: Block) -> set[Var]:
    """The variables on which control flow, an index or a semaphore count depends."""
    graph = _Graph()
    for op in main.walk():
        graph.add(op)
    found, frontier = set(graph.roots), graph.roots
    while frontier:
        for var in graph.needs.get(frontier.pop(), ()):
            if var not in found:
                found.add(var)
                frontier.append(var)
    return found
