"""Follows the author's functions along the equations that they made, to learn what each name holds.

A name whose value cannot be told for certain is left out.
"""

import dataclasses
import itertools
import types
from collections.abc import Iterator, Sequence

from pallas_lab.program.ir import Op, Program, Var
from pallas_lab.program.origins import Equation, TracedBody
from pallas_lab.stepping import bytecode
from pallas_lab.stepping.bytecode import END, START, Expression, Result, function_of
from pallas_lab.stepping.invocations import Invocation, Visit, call_tree
from pallas_lab.stepping.loop_carries import Loop
from pallas_lab.stepping.points import (
    Activation,
    Assignment,
    Carried,
    Meaning,
    Point,
    Points,
)

# If one of these makes no equation, it has returned its operand.
_MAY_DO_NOTHING = {
    *(".astype", ".reshape", ".squeeze", ".transpose", ".swapaxes", ".asarray", ".array"),
    *(".broadcast_to", ".float32", ".int32", ".bfloat16", ".convert_element_type"),
    *(".tile", ".repeat", ".bitcast", ".view"),
}


@dataclasses.dataclass(eq=False)
class _Frame:
    """Attributes:
    results: What the instructions that made equations gave, by offset.
    is_helper: The author called it, and JAX did not.
    """

    code: types.CodeType
    is_helper: bool
    names: dict[str, Meaning]
    line: int = 0
    results: dict[int, Meaning] = dataclasses.field(default_factory=dict)


def _item(whole: Meaning, position: int, length: int | None = None) -> Meaning:
    if isinstance(whole, Carried) and position >= 0:
        whole.carries.append(Carried((*whole.path, position), whole.carries))
        return whole.carries[-1]
    if isinstance(whole, tuple) and length in (None, len(whole)) and position < len(whole):
        return whole[position] if position >= -len(whole) else None
    return None


def _mentions(expression: object, name: str) -> bool:
    if isinstance(expression, bytecode.Name):
        return expression.name == name
    is_compound = isinstance(expression, tuple) and not isinstance(expression, bytecode.Constant)
    return is_compound and any(_mentions(part, name) for part in expression)  # type: ignore[attr-defined]


def _last_made(visit: Visit) -> Meaning:
    """The result of a call into JAX: what it made and did not itself use."""
    *earlier, last = visit.equations()
    used = {var for equation in (*earlier, last) for var in equation.inputs}
    stored = ("swap", "masked_swap")
    if any(e.outputs and used.isdisjoint(e.outputs) and e.name not in stored for e in earlier):
        return None
    return last.outputs[0] if len(last.outputs) == 1 else tuple(last.outputs)


class _Walk:
    def __init__(self, program: Program) -> None:
        self.points, self._live = Points(), set(program.main.walk())
        self._frames: list[_Frame] = []
        self._assigned: list[Assignment] = []
        self._refs: tuple[Var, ...] = ()
        self._ends: dict[Equation, int] = {}
        self._body: TracedBody
        self._position = 0
        self._last_stop: _Frame | None = None

    # Points

    def _point(self, kind: str) -> None:
        stack = tuple(
            Activation(f.code.co_name, f.code.co_filename, f.line, dict(f.names))
            for f in self._frames
        )
        depth = sum(frame.is_helper for frame in self._frames)
        ops = map(self._body.ops.__getitem__, range(self._position, len(self._body.ops)))
        anchor = next((op for op in ops if op in self._live), self._body.block)
        self.points.before.setdefault(anchor, []).append(len(self.points.listed))
        self.points.listed.append(Point(stack, depth, kind, self._assigned, self._refs))
        self._assigned = []
        self._last_stop = self._frames[-1] if kind else self._last_stop

    def _reach(self, line: int) -> None:
        if line != self._frames[-1].line:
            self._frames[-1].line = line
            self._point("line")

    def _note_writes(self, ops: Sequence[Op]) -> None:
        for op in ops if self._frames else ():
            role = {"load": "", "dma_start": "", "dma_wait": "target"}.get(op.name, "ref")
            if (view := op.views.get(role)) and op in self._live:
                frame = self._frames[-1]
                place = frame.code.co_filename, frame.line
                self._assigned.append(Assignment(view.base.name, view.base, *place))

    # Names

    def _look_up(self, name: str) -> Meaning:
        own, *outer = reversed(self._frames)
        if name not in own.code.co_freevars:
            return own.names.get(name)
        for frame in outer:
            if name in frame.code.co_cellvars and _defines(frame.code, own.code):
                return frame.names.get(name)
        return None

    def _evaluate(self, expression: Expression) -> Meaning:
        results = self._frames[-1].results
        if isinstance(expression, bytecode.Name):
            return self._look_up(expression.name)
        if isinstance(expression, bytecode.Several):
            return tuple(map(self._evaluate, expression.items))
        if isinstance(expression, bytecode.Item):
            return _item(self._evaluate(expression.of), expression.position, expression.length)
        if isinstance(expression, bytecode.Either):
            choices = [one for one in expression.choices if self._has_run(one)]
            return self._evaluate(choices[0]) if len(choices) == 1 else None
        if not isinstance(expression, Result):
            return None
        if expression.offset in results:
            return results[expression.offset]
        if expression.function == "[]":
            whole, index = expression.arguments
            is_known = isinstance(index, bytecode.Constant) and type(index.value) is int
            return _item(self._evaluate(whole), index.value) if is_known else None  # type: ignore[union-attr, arg-type]
        return None

    def _unchanged(self, expression: Expression) -> Meaning:
        """Also sees through a conversion that had nothing to do."""
        is_idle = not self._has_run(expression)
        if is_idle and isinstance(expression, Result) and expression.function in _MAY_DO_NOTHING:
            operands = expression.receiver, *expression.arguments[:1]
            operand = next(filter(None, map(self._unchanged, operands)), None)
            return operand if isinstance(operand, Var) and not operand.space else None
        return self._evaluate(expression)

    def _has_run(self, expression: Expression) -> bool:
        if isinstance(expression, bytecode.Either):
            return any(map(self._has_run, expression.choices))
        return isinstance(expression, Result) and expression.offset in self._frames[-1].results

    def _assign(self, name: str, meaning: Meaning, line: int) -> None:
        frame = self._frames[-1]
        if name in frame.code.co_freevars:  # `nonlocal`
            owners = (f for f in reversed(self._frames) if name in f.code.co_cellvars)
            frame = next(owners, frame)
        if meaning is None:
            frame.names.pop(name, None)
            return
        frame.names[name] = meaning
        if not (isinstance(meaning, Var) and meaning.space):
            self._assigned.append(Assignment(name, meaning, frame.code.co_filename, line))

    def _advance(self, start: int, end: int, visited: frozenset[int]) -> list[Expression]:
        """Makes the assignments between two instructions, and gives what may be returned there."""
        frame = self._frames[-1]
        function = function_of(frame.code)
        passed = function.between(start, end, visited)
        for offset, _ in passed:
            frame.results.pop(offset, None)
        stores = [(s, sure) for offset, sure in passed for s in function.stores.get(offset, ())]
        for _, statement in itertools.groupby(stores, lambda pair: pair[0].statement):
            given = [(s, self._unchanged(s.value), sure) for s, sure in statement]
            for store, meaning, is_certain in given:
                if is_certain and meaning is not None:
                    self._reach(store.line)
                # `x = f(x)` that made no equation was skipped, or changed nothing.
                is_idle = isinstance(store.value, Result) and _mentions(store.value, store.name)
                if is_certain or not is_idle:
                    self._assign(store.name, meaning if is_certain else None, store.line)
        if end <= start:
            frame.results.clear()
            frame.line = 0
        return [function.returns[offset] for offset, _ in passed if offset in function.returns]

    def _arguments(self, call: Result | None, code: types.CodeType) -> dict[str, Meaning]:
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if call is None:
            return {}
        count = len(call.arguments) - len(call.keywords)
        # `functools.partial` and methods shift the arguments, and leave no frame.
        is_plain = call.function == code.co_name or len(call.arguments) == len(names)
        positional = names[: min(count, code.co_argcount)] if is_plain else ()
        given = [
            *zip(positional, call.arguments, strict=False),
            *zip(call.keywords, call.arguments[count:], strict=True),
        ]
        return {name: self._unchanged(value) for name, value in given if name in names}

    # The tree

    def _invoke(
        self, invocation: Invocation, arguments: dict[str, Meaning], is_helper: bool
    ) -> Meaning:
        code, function = invocation.code, function_of(invocation.code)
        self._frames.append(frame := _Frame(code, is_helper, {}))
        for name, meaning in arguments.items():
            if name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
                self._assign(name, meaning, code.co_firstlineno)
        offset, visited = START, frozenset(visit.offset for visit in invocation.visits)
        for visit in invocation.visits:
            self._advance(offset, offset := visit.offset, visited)
            self._reach(function.lines[offset])
            if self._last_stop is not frame:
                self._point("resume")
            frame.results[offset] = self._visit(visit, function.results.get(offset))
        returns = self._advance(offset, END, visited)
        returned = self._unchanged(returns[0]) if len(returns) == 1 else None
        if len(self._frames) == 1:
            self._point("end")
        self._frames.pop()
        return returned

    def _visit(self, visit: Visit, call: Result | None) -> Meaning:
        result: Meaning = None
        for part in visit.parts:
            if isinstance(part, Equation):
                result = self._equation(part)
            else:
                arguments = self._arguments(call, part.code) if part.is_direct else {}
                result = self._invoke(part, arguments, part.is_direct)
        last = visit.parts[-1]
        is_known = last.api if isinstance(last, Equation) else last.is_direct
        is_gathered = isinstance(last, Invocation) and last.code.co_name.endswith("comp>")
        if is_gathered or (isinstance(last, Invocation) and len(visit.parts) > 1 and is_known):
            return None
        return result if is_known else _last_made(visit)

    def _equation(self, equation: Equation) -> Meaning:
        """For a loop, it gives what the author's call returned."""
        outer, result = self._body, None
        self._position = equation.before
        for body in equation.bodies:
            if self._assigned:
                self._point("")
            loop = Loop(equation, body) if equation.api and body.block is not outer.block else None
            returned = self._traced(body, loop, is_helper=equation.name in ("jit", "pjit"))
            result = loop.result(returned) if loop else None
        self._body = outer
        self._position = outer_end = self._ends[equation]
        if not equation.bodies:
            self._note_writes(outer.ops[equation.before : outer_end])
        return result

    def _traced(self, body: TracedBody, loop: Loop | None = None, *, is_helper: bool) -> Meaning:
        self._body, refs, returned = body, self._refs, None
        ends = [*(equation.before for equation in body.equations[1:]), body.end]
        self._ends.update(zip(body.equations, ends, strict=False))
        self._position = body.equations[0].before if body.equations else body.end
        self._refs += tuple(v for v in body.parameters.values() if v.space and v not in refs)
        leading: list[Equation] = []
        for part in call_tree(body.equations).parts:
            if isinstance(part, Equation):
                leading.append(part)
                self._equation(part)
            else:
                given = loop.arguments(part.code, leading) if loop else dict(body.parameters)
                returned = self._invoke(part, dict(given), is_helper)
        # It also parts what one turn of a loop makes from what the next begins with.
        if self._assigned or loop:
            self._point("")
        self._refs = refs
        return returned

    def kernel(self, body: TracedBody) -> None:
        self._refs = tuple(var for var in body.block.inputs if var.space)
        self._traced(body, is_helper=False)


def _defines(outer: types.CodeType, inner: types.CodeType) -> bool:
    nested = (one for one in outer.co_consts if isinstance(one, types.CodeType))
    return any(one is inner or _defines(one, inner) for one in nested)


def _kernel_bodies(body: TracedBody, program: Program) -> Iterator[TracedBody]:
    blocks = {one.block for kernel in program.kernels() for one in kernel.bodies}
    frontier = [body]
    for outer in frontier:
        if outer.block in blocks:
            yield outer
        else:
            frontier += [inner for equation in outer.equations for inner in equation.bodies]


def find_points(program: Program, main: TracedBody) -> Points:
    walk = _Walk(program)
    for body in _kernel_bodies(main, program):
        walk.kernel(body)
    return walk.points
