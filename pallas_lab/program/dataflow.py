"""Which values a program needs."""

import collections
from collections.abc import Iterable

from pallas_lab.program.ir import Block, Op, Var

_READ_ONLY = ("load", "axis_index", "garbage", "multiple_of", "vector_load")
_STEERED_BY_INPUTS = ("dma_start", "semaphore_signal", "semaphore_wait", "delay")


def uses(op: Op) -> list[Var]:
    """The variables that an operation reads, not counting those that its blocks do."""
    used = list(op.inputs)
    for view in op.views.values():
        used += view.base, *view.indices()
    return used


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


class Graph:
    """What each variable depends on. A ref stands for everything that is ever stored in it.

    Attributes:
      roots: What decides control flow, an index or a semaphore count directly.
    """

    def __init__(self, main: Block) -> None:
        self.needs: dict[Var, list[Var]] = collections.defaultdict(list)
        self.roots: list[Var] = []
        for op in main.walk():
            self.add(op)

    def needed_by(self, variables: Iterable[Var]) -> set[Var]:
        """They, and all that they depend on."""
        frontier = list(variables)
        found = set(frontier)
        while frontier:
            for var in self.needs.get(frontier.pop(), ()):
                if var not in found:
                    found.add(var)
                    frontier.append(var)
        return found

    def all_need(self, variables: Iterable[Var], needed: Iterable[Var]) -> None:
        needed = list(needed)
        for var in variables:
            self.needs[var] += needed

    def each_needs(self, variables: Iterable[Var], needed: Iterable[Var]) -> None:
        for var, other in zip(variables, needed, strict=False):
            self.needs[var].append(other)

    def add(self, op: Op) -> None:
        if op.compute is not None:
            self.all_need(op.outputs, op.inputs)
            return
        self.roots += [var for view in op.views.values() for var in view.indices()]
        self.roots += op.params.get("steered_by", ())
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
        elif op.name == "indirect_copy":
            self.all_need([op.views["target"].base], [op.views["source"].base])
        elif op.name in ("store", "vector_store", "fetch_and_add"):
            self.all_need(op.outputs, [op.views["ref"].base])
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


def is_used_after(main: Block, call: Op, var: Var) -> bool:
    """Whether the program needs an operand of a kernel call again after that call."""

    def needs(block: Block, ops: Iterable[Op], name: Var) -> bool:
        inside = Block(ops=list(ops)).walk()
        return name in block.outputs or any(
            name in uses(op) or any(name in inner.outputs for inner in op.blocks) for op in inside
        )

    def search(block: Block) -> tuple[bool, Var] | None:
        """If the call is in this block: the answer so far, and the operand's name here."""
        for n, op in enumerate(block.ops):
            found: tuple[bool, Var] | None = (False, var) if op is call else None
            for inner in op.blocks if op.name != "kernel" else ():
                if within := search(inner):
                    used, name = within
                    is_outer = name not in inner.inputs and not any(
                        name in o.outputs for o in inner.walk()
                    )
                    used |= is_outer and op.name in ("while", "scan")  # The next turn needs it.
                    found = used, dict(zip(inner.inputs, op.inputs, strict=False)).get(name, name)
            if found:
                return found[0] or needs(block, block.ops[n + 1 :], found[1]), found[1]
        return None

    return (search(main) or (False, var))[0]
