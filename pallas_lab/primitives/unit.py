"""What the generated functions of one program share."""

import collections
import functools
import itertools
import re
from collections.abc import Hashable
from typing import Any

from pallas_lab.program import dataflow
from pallas_lab.program.ir import Op, Program, Var
from pallas_lab.record.sites import Branch, Site
from pallas_lab.simulator.conditions import Mode


class Unit:
    """Attributes:
    steering: The variables on which control flow, an index or a count depends.
    in_flight: The arrays that a DMA may be using between two kernels.
    folded: The results of operations on constants, with their operands.
    sources: The text of each function.
    """

    def __init__(self, program: Program, mode: Mode) -> None:
        self.program, self.mode = program, mode
        self.sites = [Site("program", ())]
        self.branches: list[Branch] = []
        self.sources: list[str] = []
        self.folded: dict[Hashable, tuple[Any, list[Any]]] = {}
        self.segments = itertools.count()
        self.ops = list(program.main.walk())
        used = list(program.main.outputs)
        for op in self.ops:
            used += dataflow.uses(op)
            for block in op.blocks:
                used += block.outputs
        self.use_counts = collections.Counter(used)
        open_calls = [kernel for kernel in program.kernels() if kernel.passes_semaphores]
        self.has_open_calls = bool(open_calls)
        self.in_flight = {o.array for call in open_calls for o in call.operands if o.is_output}
        self._addresses: dict[Hashable, int] = {}
        self._identifiers: dict[Var, str] = {}

    @functools.cached_property
    def flow(self) -> dataflow.Graph:
        return dataflow.Graph(self.program.main)

    @functools.cached_property
    def steering(self) -> set[Var]:
        return self.flow.needed_by(self.flow.roots)

    @functools.cached_property
    def reaches_outputs(self) -> set[Var]:
        return self.flow.needed_by(self.program.main.outputs)

    @functools.cached_property
    def makers(self) -> dict[Var, Op]:
        return {var: op for op in self.ops for var in op.outputs}

    @functools.cached_property
    def users(self) -> dict[Var, list[Op]]:
        found = collections.defaultdict(list)
        for op in self.ops:
            for var in dataflow.uses(op):
                found[var].append(op)
        return found

    @functools.cached_property
    def reloaded(self) -> set[Var]:
        """The buffers of `emit_pipeline` that are fetched into."""
        starts = (op for op in self.ops if op.name in ("dma_start", "indirect_copy"))
        return {op.views["target"].base for op in starts if op.params["role"] == "fetch"}

    def address(self, allocation: Hashable) -> int:
        """A number for each distinct scoped allocation, apart from those of variables."""
        return self._addresses.setdefault(allocation, ~len(self._addresses))

    def wants(self, var: Var) -> bool:
        """Whether its values are computed."""
        return self.mode.arithmetic or var in self.steering

    def identifier(self, var: Var) -> str:
        """Its name in the code: the author's, if it has one, and a number."""
        if var not in self._identifiers:
            stem = (var.name and "_".join(re.findall("[A-Za-z]+", var.name))) or "v"
            self._identifiers[var] = f"{stem}_{len(self._identifiers)}"
        return self._identifiers[var]

    def add_site(self, site: Site) -> int:
        self.sites.append(site)
        return len(self.sites) - 1
