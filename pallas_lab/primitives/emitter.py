"""Writes one Python function for a block of the program."""

import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pallas_lab.errors import Crash, PallasLabError
from pallas_lab.primitives import arrays, events, fusion, scalars
from pallas_lab.primitives.events import Site
from pallas_lab.primitives.faults import GENERATED, internal_error
from pallas_lab.program.dataflow import uses
from pallas_lab.program.ir import Block, Op, Program, Var

Rule = Callable[["Emitter", Op], None]
RULES: dict[str, Rule] = {}

# Past this many elements in all, a fused XLA block repays the time that it takes to compile.
_NUMPY_ELEMENTS = 1 << 22
_FOLDED_ELEMENTS = 1 << 20
_FREED_ELEMENTS = 1 << 12
# Compiling a block of its own costs about as much as compiling this many more operations.
_OPS_PER_COMPILATION = 16
_UNROLLED_OPS = 128
_SMALL_ELEMENTS = 1 << 16


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _is_unrolled(ops: list[Op], others: list[Op], elements: int) -> bool:
    """Whether this is a long run of small operations, which XLA would take seconds to compile.

    NumPy then computes what it can, and the `others` share a few executables of one operation.
    """
    if len(ops) < _UNROLLED_OPS or elements > len(ops) * _SMALL_ELEMENTS:
        return False
    distinct = {(op.identity, *((v.shape, v.dtype) for v in op.inputs)) for op in others}
    return len(distinct) * _OPS_PER_COMPILATION <= len(ops)


@dataclasses.dataclass(frozen=True)
class Mode:
    """How much of the program is run.

    Attributes:
      arithmetic: Compute every value, not only those that steer the program.
      accesses: Record loads and stores.
    """

    arithmetic: bool = True
    accesses: bool = True
    check_nans: bool = False
    matmul_precision: str = "exact"


class Unit:
    """What the functions of one program share."""

    def __init__(self, program: Program, mode: Mode, steering: set[Var]) -> None:
        self.program, self.mode, self.steering = program, mode, steering
        self.sites: list[Site] = []
        self.segments = itertools.count()
        self.use_counts: collections.Counter[Var] = collections.Counter(program.main.outputs)
        for op in program.main.walk():
            self.use_counts.update(uses(op))
            for block in op.blocks:
                self.use_counts.update(block.outputs)

    def wants(self, var: Var) -> bool:
        return self.mode.arithmetic or var in self.steering

    def add_site(self, site: Site) -> int:
        self.sites.append(site)
        return len(self.sites) - 1


class Emitter:
    """Rules append lines that use `core`, the running core, and `record`, which logs an event.

    Operations on arrays are put off until something needs a result, so that they can be fused.
    """

    def __init__(self, unit: Unit, kernel: Op | None = None, *, silent: bool = False) -> None:
        self.unit, self.kernel = unit, kernel
        self.silent = silent  # An index map: it runs ahead of the kernel, and records nothing.
        self.shared_by = 1  # Outside shard_map, the devices split the work between them.
        self.unroll = 1
        self.unchanging: set[Var] = set()  # Refs whose arrays are never written in place.
        self._lines: list[str] = []
        self._origins: list[tuple[Op | None, Op | None]] = []  # Each line's operation and kernel.
        self._current = kernel
        self._depth = 1
        self._globals: dict[str, Any] = {"np": np, **scalars.HELPERS}
        self._names: dict[Var, str] = {}
        self._known: collections.ChainMap[str, str] = collections.ChainMap()
        self._put_off: list[Op] = []
        self._promised: set[Var] = set()
        self._untimed: list[Op] = []
        self._segment = next(unit.segments)
        self._temporaries = itertools.count()

    def function(self, inputs: Sequence[Var], write: Callable[[], str]) -> Callable[..., Any]:
        """The function of the core and `inputs`, whose body and result `write` gives."""
        result = write()
        head = [f"def run(core, {', '.join(f'v{var.number}' for var in inputs)}):"]
        if not self.silent:
            head += [" record = core.record", " if False: yield"]
        source = "\n".join([*head, *self._lines, f" return {result}"])
        self._globals[GENERATED] = dict(enumerate(self._origins, len(head) + 1))
        exec(compile(source, GENERATED, "exec"), self._globals)
        return self._globals["run"]

    def line(self, text: str) -> None:
        self._lines.append(" " * self._depth + text)
        self._origins.append((self._current, self.kernel))

    @contextlib.contextmanager
    def indented(self, header: str) -> Iterator[None]:
        self.line(header)
        self._depth += 1
        self._known = self._known.new_child()
        length = len(self._lines)
        yield
        if len(self._lines) == length:
            self.line("pass")
        self._known = self._known.parents
        self._depth -= 1

    def hold(self, value: Any) -> str:
        """A name by which the code can use a Python object."""
        name = f"c{len(self._globals)}"
        self._globals[name] = value
        return name

    def temporary(self, expression: str) -> str:
        name = f"t{next(self._temporaries)}"
        self.line(f"{name} = {expression}")
        return name

    def name(self, var: Var) -> str:
        """An expression for a variable: a Python integer for an index, else NumPy."""
        if var in self._promised:
            self.flush()
        if var.value is not None and var not in self._names:
            self._names[var] = repr(var.value.item()) if var.is_index else self.hold(var.value[()])
        return self._names.get(var) or f"v{var.number}"

    def names(self, variables: Sequence[Var]) -> str:
        """A comma-ended list, with None for what is not computed."""
        wanted = (
            self.name(v) if self.unit.wants(v) or v.space or v.semaphore else "None"
            for v in variables
        )
        return "".join(f"{name}, " for name in wanted)

    def targets(self, variables: Sequence[Var]) -> str:
        return "".join(f"v{var.number}, " for var in variables) or "_"

    def array(self, var: Var) -> str:
        """An expression for a variable as NumPy."""
        name = self.name(var)
        if not var.is_index:
            return name
        if scalars.is_literal(name):
            return self.hold(var.dtype.type(eval(name)))
        return f"{self.hold(var.dtype.type)}({name})"

    def assign(self, var: Var, expression: str) -> None:
        """Sets a variable from a NumPy expression."""
        self.line(f"v{var.number} = ({expression}){'.item()' if var.is_index else ''}")

    def unpack(self, variables: Sequence[Var], expression: str) -> None:
        """Sets variables from a sequence of NumPy values."""
        self.line(f"{self.targets(variables)} = {expression}")
        for var in variables:
            if var.is_index and self.unit.wants(var):
                self.assign(var, f"v{var.number}")

    def site(self, op: Op, *, timed: bool = True, role: str = "") -> int:
        """A new site. A timed one takes over the time of the operations before it."""
        refs = tuple(view.base.name for view in op.views.values())
        site = Site(op.name, op.frames, op.scopes, role, self.kernel, refs)
        if timed and not self.silent:
            site.ops, self._untimed = tuple(self._untimed), []
            site.segment, site.unroll, site.share = self._segment, self.unroll, 1 / self.shared_by
        return self.unit.add_site(site)

    def count(self, op: Op) -> None:
        """Notes that an operation takes time on the chip."""
        if self._untimed and self._untimed[-1].scopes != op.scopes:
            self._record_work()
        self._untimed.append(op)

    def _record_work(self) -> None:
        heavy = [op for op in self._untimed if op.views or any(var.shape for var in op.outputs)]
        if heavy and not self.silent:
            record = "core.machine.record_everywhere" if self.shared_by > 1 else "record"
            self.line(f"{record}(({events.WORK}, {self.site(heavy[-1])}))")

    def boundary(self) -> None:
        """Ends a run of straight-line code. Scalar work passes on to the next event."""
        self.flush()
        self._record_work()
        self._segment = next(self.unit.segments)

    def block(self, block: Block) -> None:
        before, self._untimed = self._untimed, []
        for op in block.ops:
            self._guarded(self._operation, op)
        self.boundary()
        self._untimed = before

    def refuse(self, op: Op, what: str) -> None:
        self.line(f"core.refuse({self.site(op, timed=False)}, {self.hold(what)})")

    def crash(self, op: Op, crash: Crash) -> None:
        self.line(
            f"raise {self.hold(internal_error)}({self.site(op, timed=False)}, {self.hold(crash)})"
        )

    def _guarded(self, write: Callable[[Op], None], op: Op) -> None:
        """If a rule fails, the code says `internal-error` should it ever get there."""
        length, depth, known, outer = len(self._lines), self._depth, self._known, self._current
        self._current = op
        try:
            write(op)
        except PallasLabError:
            raise
        except Exception as error:
            del self._lines[length:], self._origins[length:]
            self._depth, self._known = depth, known
            self.crash(op, Crash.of(op.name, error))
        self._current = outer

    def _operation(self, op: Op) -> None:
        if op.compute is None:
            RULES[op.name](self, op)
        else:
            self._pure(op)

    def _pure(self, op: Op) -> None:
        self.count(op)
        if not any(map(self.unit.wants, op.outputs)):
            return
        if self._promised.isdisjoint(op.inputs) and self._scalar(op):
            return
        self._put_off.append(op)
        self._promised.update(op.outputs)
        if self.unit.mode.check_nans and not self.silent:
            made = [var for var in op.outputs if arrays.is_float(var.dtype)]
            given = [var for var in op.inputs if arrays.is_float(var.dtype)]
            self.flush(everything=True)
            if made:
                site = self.site(op, timed=False)
                self.line(f"core.check_finite({site}, ({self.names(given)}), ({self.names(made)}))")

    def _scalar(self, op: Op) -> bool:
        if not all(var.is_index for var in (*op.inputs, *op.outputs)):
            return False
        expression = scalars.expression(op, [self.name(var) for var in op.inputs])
        if expression is None:
            return False
        if not (scalars.is_literal(expression) or expression.isidentifier()):
            if expression not in self._known:
                self._known[expression] = self.temporary(expression)
            expression = self._known[expression]
        self._names[op.outputs[0]] = expression
        return True

    def flush(self, *, everything: bool = False) -> None:
        """Writes the operations that were put off."""
        ops, self._put_off, self._promised = self._put_off, [], set()
        precision = self.unit.mode.matmul_precision
        elements = sum(
            math.prod(var.shape) for op in ops for var in op.outputs if op.name != "dot_general"
        )
        others = [op for op in ops if not arrays.covers(op, precision)]
        if (others or elements > _NUMPY_ELEMENTS) and not _is_unrolled(ops, others, elements):
            self._with_xla(ops, everything)
            return
        alone = set(others)
        left = {var: self.unit.use_counts[var] for op in ops for var in op.outputs}
        for op in ops:
            if op in alone:
                self._with_xla([op], everything)
            else:
                self._guarded(self._with_numpy, op)
            for var in filter(left.__contains__, op.inputs):
                left[var] -= 1
                # Freed at once, an array's memory is still in the cache for the next result.
                if not left[var] and not everything and math.prod(var.shape) >= _FREED_ELEMENTS:
                    self.line(f"v{var.number} = None")

    def _with_xla(self, ops: list[Op], everything: bool) -> None:
        precision = self.unit.mode.matmul_precision
        inside = collections.Counter(var for op in ops for var in op.inputs)
        made = [var for op in ops for var in op.outputs]
        outputs = [v for v in made if everything or self.unit.use_counts[v] > inside[v]]
        block = fusion.Fused(ops, outputs, precision)
        arguments = ", ".join(map(self.array, block.inputs))
        site = self.site(ops[0], timed=False)
        self.unpack(outputs, f"{self.hold(block)}.run({site}, {arguments})")

    def _with_numpy(self, op: Op) -> None:
        (result,) = op.outputs
        operands = [self.array(var) for var in op.inputs]
        expression = arrays.expression(op, operands, self.hold)
        if (
            all(name in self._globals for name in operands)
            and math.prod(result.shape) <= _FOLDED_ELEMENTS
        ):
            with np.errstate(all="ignore"):
                value = eval(expression, self._globals)
            if isinstance(value, np.ndarray):
                value.flags.writeable = False  # It serves every run, so no caller may get it.
            self._names[result] = repr(value.item()) if result.is_index else self.hold(value)
        else:
            self.assign(result, expression)
