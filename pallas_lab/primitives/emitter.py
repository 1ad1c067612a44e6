"""Writes one Python function for a block of the program."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pallas_lab.errors import Crash, PallasLabError
from pallas_lab.primitives import arrays, elementwise, fusion, scalars
from pallas_lab.primitives.unit import Unit
from pallas_lab.primitives.writer import Writer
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

_FOLDED_ELEMENTS = 1 << 20
_FREED_ELEMENTS = 1 << 12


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


class Emitter(Writer):
    """Rules append lines that use `core`, the running core, and call the simulator's functions.

    Operations on arrays are put off until something needs a result, so that they can be fused.

    Attributes:
      silent: It writes index maps, which run ahead of the kernel and take no time.
      shared_by: Outside shard_map, this many devices split the work between them.
      unchanging: Refs whose arrays are never written in place.
      contested: In index maps, the refs that the kernel writes to.
      unjoined: The results and refs of a SparseCore kernel that may still be running.
      repeats: How often this code runs, as far as grids and loops of known size tell.
      scopes_open: How many scoped buffers are allocated here.
    """

    def __init__(
        self, unit: Unit, kernel: Op | None = None, core_kind: CoreKind = CoreKind.TENSOR
    ) -> None:
        super().__init__()
        self.unit, self.mode, self.kernel, self.core_kind = unit, unit.mode, kernel, core_kind
        self.silent, self.shared_by, self.unroll, self.scopes_open = False, 1, 1, 0
        self.repeats = 1
        self.unchanging: set[Var] = set()
        self.contested: set[Var] = set()
        self.unjoined: set[Var] | None = None
        self.globals |= scalars.HELPERS | elementwise.HELPERS
        self.origin = (kernel, kernel.frames) if kernel else None
        self._names: dict[Var, str] = {}
        self._put_off: list[Op] = []
        self._promised: set[Var] = set()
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

    # Variables

    def target(self, var: Var) -> str:
        return self.unit.identifier(var)

    def targets(self, variables: Sequence[Var]) -> str:
        return "".join(f"{self.target(var)}, " for var in variables) or "_"

    def name(self, var: Var) -> str:
        """An expression for a variable: a Python integer for an index, else NumPy."""
        if var in self._promised:
            self.flush()
        if var.value is not None and var not in self._names:
            self._names[var] = repr(var.value.item()) if var.is_index else self.hold(var.value[()])
        return self._names.get(var) or self.target(var)

    def is_at_hand(self, var: Var) -> bool:
        return bool(
            self.unit.wants(var) or var.space or var.semaphore or var in self.unit.in_flight
        )

    def names(self, variables: Sequence[Var]) -> str:
        """A tuple, with None for what is not computed."""
        names = (self.name(var) if self.is_at_hand(var) else "None" for var in variables)
        return f"({''.join(f'{name}, ' for name in names)})"

    def array(self, var: Var) -> str:
        """An expression for a variable as NumPy."""
        name = self.name(var)
        if not var.is_index:
            return name
        if scalars.is_literal(name):
            return self.hold(var.dtype.type(eval(name)))
        return self.call(var.dtype.type, name)

    def arrays(self, variables: Sequence[Var]) -> list[str]:
        return list(map(self.array, variables))

    def alias(self, var: Var, other: Var) -> None:
        self._names[var] = self.name(other)
        if not other.is_index:  # It must outlive its other uses.
            self.line(f"{self.target(var)} = {self._names.pop(var)}")

    def assign(self, var: Var, expression: str) -> None:
        """Sets a variable from a NumPy expression."""
        value = f"({expression}).item()" if var.is_index else expression
        self.line(f"{self.target(var)} = {value}")

    def unpack(self, variables: Sequence[Var], expression: str) -> None:
        """Sets variables from a sequence of NumPy values."""
        self.line(f"{self.targets(variables)} = {expression}")
        for var in variables:
            if var.is_index and self.unit.wants(var):
                self.assign(var, f"np.asarray({self.target(var)})")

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
        if self.mode.plain or not all(var.is_index for var in (*op.inputs, *op.outputs)):
            return False
        expression = scalars.expression(op, [self.name(var) for var in op.inputs])
        if expression is None:
            return False
        if not (scalars.is_literal(expression) or expression.isidentifier()):
            if expression not in self.known:
                self.known[expression] = self.temporary(expression)
            expression = self.known[expression]
        self._names[op.outputs[0]] = expression
        return True

    def flush(self, *, everything: bool = False) -> None:
        """Writes the operations that were put off. With `everything`, no result is dropped."""
        if not self._put_off:
            return
        ops, self._put_off, self._promised = self._put_off, [], set()
        left = {var: self.unit.use_counts[var] for op in ops for var in op.outputs}
        for group in fusion.plan(ops, self.mode, self.repeats):
            if isinstance(group, Op):
                self._guarded(self._with_numpy, group)
            else:
                self._with_xla(group, everything)
            for op in [group] if isinstance(group, Op) else group:
                for var in filter(left.__contains__, op.inputs):
                    left[var] -= 1
                    # Freed at once, an array's memory is still in the cache for the next result.
                    is_spent = not left[var] and not everything and not self.mode.observed
                    if is_spent and math.prod(var.shape) >= _FREED_ELEMENTS:
                        self.line(f"{self.target(var)} = None")

    def _with_xla(self, ops: list[Op], everything: bool) -> None:
        inside = collections.Counter(var for op in ops for var in op.inputs)
        made = [var for op in ops for var in op.outputs]
        outputs = [v for v in made if everything or self.unit.use_counts[v] > inside[v]]
        block = fusion.Fused(ops, outputs, self.mode.matmul_precision)
        arguments = self.hold(block, "block"), self.site(ops[0], timed=False)
        self.unpack(outputs, self.call(fusion.Fused.run, *arguments, *self.arrays(block.inputs)))

    def _with_numpy(self, op: Op) -> None:
        (result,) = op.outputs
        operands = self.arrays(op.inputs)
        is_constant = all(name in self.globals for name in operands)
        if is_constant and math.prod(result.shape) <= _FOLDED_ELEMENTS:
            value = self._folded(op, operands)
            self._names[result] = repr(value.item()) if result.is_index else self.hold(value)
        else:
            self.assign(result, arrays.expression(op, operands, self.hold))

    def _folded(self, op: Op, operands: list[str]) -> Any:
        """The result of an operation on constants, which an unrolled loop asks for many times."""
        values = [self.globals[name] for name in operands]
        key = op.identity, *(id(v) if v.ndim else (v.dtype, v.tobytes()) for v in values)
        if key not in self.unit.folded:
            with np.errstate(all="ignore"):
                value = eval(arrays.expression(op, operands, self.hold), self.globals)
            if isinstance(value, np.ndarray):
                value.flags.writeable = False  # It serves every run, so no caller may get it.
            self.unit.folded[key] = value, values  # While the operands live, their ids are theirs.
        return self.unit.folded[key][0]
