"""Writes one Python function for a block of the program."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

from pallas_lab.errors import Crash, PallasLabError
from pallas_lab.primitives import fusion, scalars
from pallas_lab.primitives.held_values import Variables
from pallas_lab.primitives.unit import Unit
from pallas_lab.program.ir import Block, CoreKind, Op, Var
from pallas_lab.record.events import Event, Work
from pallas_lab.record.faults import internal_error, unsupported
from pallas_lab.record.sites import Branch, Site
from pallas_lab.simulator.core import Core
from pallas_lab.simulator.kernel_calls import in_flight, join_sparsecores
from pallas_lab.simulator.scheduler import ForIdleness

Rule = Callable[["Emitter", Op], None]
RULES: dict[str, Rule] = {}
CHECKS: dict[str, Rule] = {}
"""For pure operations, by name: writes a check of its operands, which it may leave out."""


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def record_everywhere(core: Core, event: Event) -> None:
    for device in core.device.devices.values():
        device.core().record(event)


def use_array(core: Core, site: int, value: object) -> None:
    """The program around the kernels reads an array, which a DMA may still be writing."""
    if (buffer := in_flight(core, value)) and not buffer.var.semaphore:
        core.load(site, buffer, buffer.whole)


def _may_run_beside(op: Op, unjoined: set[Var]) -> bool:
    """Whether the TensorCore can do this while a SparseCore kernel is still at work."""
    if op.name == "kernel":
        is_apart = all(body.kind is CoreKind.TENSOR for body in op.params["kernel"].bodies)
    else:
        is_apart = op.compute is not None
    return is_apart and unjoined.isdisjoint(op.inputs)


class Emitter(Variables):
    """Rules append lines that use `core`, the running core, and call the simulator's functions.

    Operations on arrays are put off until something needs a result, so that they can be fused.

    Attributes:
      silent: It writes index maps, which run ahead of the kernel and take no time.
      shared_by: Outside shard_map, this many devices split the work between them.
      unchanging: Refs whose arrays are never written in place.
      keeping_compact: Those of them from which a compact value is loaded as it was stored.
      contested: In index maps, the refs that the kernel writes to.
      unjoined: The results and refs of a SparseCore kernel that may still be running.
      repeats: How often this code runs, as far as grids and loops of known size tell.
      in_background: Other threads compute its blocks.
      puts_off_stores: A store to an unchanging ref does not end a block.
      scopes_open: How many scoped buffers are allocated here.
    """

    def __init__(
        self, unit: Unit, kernel: Op | None = None, core_kind: CoreKind = CoreKind.TENSOR
    ) -> None:
        is_quick = not (unit.mode.plain or unit.mode.observed)
        super().__init__(unit, abridges=is_quick and kernel is not None)
        self.mode, self.kernel, self.core_kind = unit.mode, kernel, core_kind
        self.silent, self.shared_by, self.unroll, self.scopes_open = False, 1, 1, 0
        self.repeats, self.in_background, self.puts_off_stores = 1, False, False
        self.unchanging: set[Var] = set()
        self.keeping_compact: set[Var] = set()
        self.contested: set[Var] = set()
        self.unjoined: set[Var] | None = None
        self.origin = (kernel, kernel.frames) if kernel else None
        self._put_off: list[Op] = []
        self._unstored: dict[Var, Var] = {}  # By ref, the value that it is yet to be given.
        self._untimed: list[Op] = []
        self._segment = next(unit.segments)

    def function(self, name: str, inputs: Sequence[Var], result: str) -> Callable[..., Any]:
        """Ends the code, as a function of the core and `inputs`."""
        self.line(f"return {result}")
        head = [f"def {name}(core, {self.targets(inputs) if inputs else ''}):", "  ran = core.ran"]
        if not self.silent:
            head.append("  if False: yield")
        function, source = self.compile(name, head)
        self.unit.sources.append(source)
        return function

    # Sites, events and time

    def site(self, op: Op, *, timed: bool = True, role: str = "") -> int:
        """A new site. A timed one takes over the time of the operations before it."""
        refs = tuple(view.base.name for view in op.views.values())
        site = Site(
            op.name, op.frames, op.scopes, role, self.kernel, refs, core_kind=self.core_kind
        )
        if timed and not self.silent:
            site.ops, self._untimed = tuple(self._untimed), []
            site.segment, site.unroll, site.share = self._segment, self.unroll, 1 / self.shared_by
        return self.unit.add_site(site)

    def record(self, event: type[Event], *fields: object) -> None:
        self.line(f"core.record({self.call(event, *fields)})")

    def may_pause(self) -> None:
        """Comes just before an event that uses memory."""
        if self.mode.pauses and not self.silent:
            self.line(f"if {self.call(Core.is_held, 'core')}: yield {self.call(ForIdleness)}")

    def count(self, op: Op) -> None:
        """Notes that an operation takes time on the chip."""
        if self._untimed and self._untimed[-1].scopes != op.scopes:
            self._record_work()
        self._untimed.append(op)

    def _record_work(self) -> None:
        heavy = [
            op
            for op in self._untimed
            if op.views or any(v.shape for v in (*op.inputs, *op.outputs))
        ]
        if heavy and not self.silent:
            if self.shared_by > 1:
                work = self.call(Work, self.site(heavy[-1]))
                self.line(self.call(record_everywhere, "core", work))
            else:
                self.record(Work, self.site(heavy[-1]))

    def boundary(self) -> None:
        """Ends a run of straight-line code. Scalar work passes on to the next event."""
        self.flush()
        self._record_work()
        self._segment = next(self.unit.segments)

    # Operations

    def branch(self, op: Op, index: int) -> None:
        """Writes one of an operation's blocks, and notes when it runs."""
        if self.kernel and not self.silent:
            self.line(f"ran[{len(self.unit.branches)}] = 1")
            self.unit.branches.append(Branch(op, index))
        self.block(op.blocks[index])

    def block(self, block: Block) -> None:
        before, self._untimed = self._untimed, []
        for op in block.ops:
            if self.unjoined is not None and not _may_run_beside(op, self.unjoined):
                self._join()
            self._guarded(self.operation, op)
        self.boundary()
        if self.unjoined is not None:
            self._join()
        self._untimed = before

    def _join(self) -> None:
        self.boundary()
        self.line(f"yield from {self.call(join_sparsecores, 'core')}")
        self.unjoined = None

    def refuse(self, op: Op, what: str) -> None:
        self.line(f"raise {self.call(unsupported, self.site(op, timed=False), self.hold(what))}")

    def crash(self, op: Op, crash: Crash) -> None:
        self.line(
            f"raise {self.call(internal_error, self.site(op, timed=False), self.hold(crash))}"
        )

    def _guarded(self, write: Callable[[Op], None], op: Op) -> None:
        """If a rule fails, the code says `internal-error` should it ever get there."""
        take_back, outer = self.bookmark(), self.origin
        self.origin = op, op.frames or (outer[1] if outer else ())
        try:
            write(op)
        except PallasLabError:
            raise
        except Exception as error:
            take_back()
            self.crash(op, Crash.of(op.name, error))
        self.origin = outer

    def operation(self, op: Op) -> None:
        if self.unit.has_open_calls and self.kernel is None and op.compute and self.mode.accesses:
            for var in op.inputs:
                if var.shape and var.value is None and self.is_at_hand(var):
                    site = self.site(op, timed=False)
                    self.line(self.call(use_array, "core", site, self.name(var)))
        if op.compute is None:
            RULES[op.name](self, op)
        else:
            self._pure(op)
        if self.mode.observed and not self.silent and not op.blocks:
            self.observe(op)

    def observe(self, op: Op) -> None:
        """Shows an operation to the run's observer, which may replace its arrays."""
        self.flush(everything=True)
        operands, results = self.names(op.inputs), self.names(op.outputs)
        seen = self.call(Core.observe, "core", self.hold(op, "op"), operands, results)
        if all(self.unit.wants(var) and not var.is_index for var in op.outputs):
            self.line(f"{self.targets(op.outputs)} = {seen}")
            for var in op.outputs:
                self._names.pop(var, None)
        else:
            self.line(seen)

    def _pure(self, op: Op) -> None:
        self.count(op)
        if not any(map(self.unit.wants, op.outputs)):
            return
        if op.name in CHECKS and self.kernel and not self.silent:
            CHECKS[op.name](self, op)
        if self._promised.isdisjoint(op.inputs) and self._scalar(op):
            return
        self._put_off.append(op)
        self._promised.update(op.outputs)

    def _scalar(self, op: Op) -> bool:
        if self.mode.plain or op.outputs[0].shape:
            return False
        if not all(var.is_index for var in (*op.inputs, *op.outputs)):
            return False
        expression = scalars.expression(op, [self.name(var) for var in op.inputs])
        if expression is None:
            return False
        if not (scalars.is_literal(expression) or expression.isidentifier()):
            expression = self.once(expression)
        self._names[op.outputs[0]] = expression
        return True

    def put_off_store(self, ref: Var, value: Var) -> bool:
        """Whether a store to all of an unchanging ref can wait until its value is computed."""
        if (overwritten := self._unstored.pop(ref, None)) is not None:
            self.unit.use_counts[overwritten] -= 1
        if self.puts_off_stores and value in self._promised:
            self._unstored[ref] = value
        return ref in self._unstored

    def put_off_load(self, ref: Var, result: Var) -> bool:
        """Whether a load can take its value from a store that was put off. If not, that is made."""
        if (value := self._unstored.get(ref)) is None:
            return False
        if math.prod(result.shape) != math.prod(ref.shape):
            self.flush()
            return False
        self.unit.use_counts[value] += 1
        self._put_off.append(fusion.reshaping(value, result))
        self._promised.add(result)
        return True

    def flush(self, *, everything: bool = False) -> None:
        """Writes the operations that were put off. With `everything`, no result is dropped."""
        if not self._put_off:
            return
        ops, self._put_off, self._promised = self._put_off, [], set()
        left = {var: self.unit.use_counts[var] for op in ops for var in op.outputs}
        follows = not self.later.isdisjoint(var for op in ops for var in op.inputs)
        for group in [ops] if follows else fusion.plan(ops, self.mode, self.repeats):
            if isinstance(group, Op):
                self._guarded(self._alone, group)
            else:
                for inner in self._with_xla(group, everything):
                    del left[inner]
            for op in [group] if isinstance(group, Op) else group:
                for var in filter(left.__contains__, op.inputs):
                    left[var] -= 1
                    if not (left[var] or everything or self.mode.observed):
                        self.free(var)
        while self._unstored:
            ref, value = self._unstored.popitem()
            self.replace_data(ref, self.name(value, later=True))

    def replace_data(self, ref: Var, value: str) -> None:
        self.line(f"{self.name(ref)}.data = {value}.reshape({ref.shape})")

    def _alone(self, op: Op) -> None:
        if not self._scalar(op):
            self.with_numpy(op)

    def _with_xla(self, ops: list[Op], everything: bool) -> set[Var]:
        """Gives the variables that stay inside the block."""
        inside = collections.Counter(var for op in ops for var in op.inputs)
        made = [var for op in ops for var in op.outputs]
        outputs = [v for v in made if everything or self.unit.use_counts[v] > inside[v]]
        block = fusion.Fused(ops, outputs, self.mode.matmul_precision, self.in_background)
        held, site = self.hold(block, "block"), self.site(ops[0], timed=False)
        starts = self.in_background and all(var.shape for var in outputs)
        operands = self.arrays(block.inputs, later=starts)
        if starts:
            self.unpack(outputs, self.call(fusion.Fused.start, held, "core", site, *operands))
            self.later.update(outputs)
        else:
            self.unpack(outputs, self.call(fusion.Fused.run, held, site, *operands))
        return set(made).difference(outputs)
