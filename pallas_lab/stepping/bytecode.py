"""What a function assigns and returns, read from its bytecode, which no later edit can change."""

import bisect
import dataclasses
import dis
import functools
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

START, END = -1, 1 << 30
"""Offsets that stand for a function's entry and its exit."""


class Name(NamedTuple):
    name: str


class Constant(NamedTuple):
    value: object


class Several(NamedTuple):
    """A tuple or a list."""

    items: tuple["Expression", ...]


class Item(NamedTuple):
    """One of `count` values that are unpacked."""

    of: "Expression"
    position: int
    length: int


class Result(NamedTuple):
    """Of a call or an operator.

    Attributes:
      function: The name of what is called, `[]` for a subscript, else empty.
      receiver: The object whose attribute is called.
      keywords: The names of the last of the arguments.
    """

    offset: int
    function: str = ""
    arguments: tuple["Expression", ...] = ()
    keywords: tuple[str, ...] = ()
    receiver: "Expression" = None


class Either(NamedTuple):
    """Of a conditional expression."""

    choices: tuple["Expression", ...]


Expression = Name | Constant | Several | Item | Result | Either | None


class Store(NamedTuple):
    """The stores of one `statement` take values that were all computed before the first."""

    name: str
    value: Expression
    line: int
    statement: int


class Passed(NamedTuple):
    """An instruction between two others, and whether every way between them runs it."""

    offset: int
    is_certain: bool


_SILENT = ("NOP", "RESUME", "PRECALL", "EXTENDED_ARG", "NOT_TAKEN", "TO_BOOL", "MAKE_CELL")
_LAST = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMP = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_NO_RESULT = ("POP_", "STORE_", "DELETE_", "JUMP_", "END_", "LIST_", "DICT_", "MAP_", "SET_")
_JUMPS = frozenset(dis.hasjrel) | frozenset(dis.hasjabs)


def _merged(first: Sequence[Expression], second: Sequence[Expression]) -> list[Expression]:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return [a if a is b else Either((a, b)) for a, b in pairs][::-1]


@dataclasses.dataclass
class _Stack:
    """Python's stack of operands, holding expressions. Whatever is not understood is None."""

    items: list[Expression] = dataclasses.field(default_factory=list)
    keywords: tuple[str, ...] = ()

    def take(self, count: int) -> list[Expression]:
        taken = [self.items.pop() if self.items else None for _ in range(count)]
        return taken[::-1]

    def call(self, instruction: dis.Instruction) -> Result:
        keywords, self.keywords = self.keywords, ()
        if instruction.opname == "CALL_KW" and isinstance(named := self.take(1)[0], Constant):
            keywords = named.value  # type: ignore[assignment]
        arguments, called = self.take(instruction.arg or 0), self.take(2)
        function = next((one for one in called if isinstance(one, Name | Result)), None)
        name, receiver = "", None
        if isinstance(function, Name):
            name = function.name.removeprefix("global ")
        elif function is not None and function.function.startswith("."):
            name, receiver = function.function, function.receiver
        return Result(instruction.offset, name, tuple(arguments), keywords, receiver)

    def run(self, instruction: dis.Instruction, effect: int) -> None:
        name, argument, offset = instruction.opname, instruction.argval, instruction.offset
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            self.items.append(Constant(argument))
        elif name == "LOAD_GLOBAL":
            self.items += [None] * (effect - 1) + [Name(f"global {argument}")]
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            attribute = Result(offset, f".{argument}", receiver=self.take(1)[0])
            self.items += [None] * effect + [attribute]
        elif name in ("CALL", "CALL_KW"):
            self.items.append(self.call(instruction))
        elif name in ("BUILD_TUPLE", "BUILD_LIST") and argument:
            self.items.append(Several(tuple(self.take(argument))))
        elif name in ("LIST_APPEND", "LIST_EXTEND"):
            self.items += self.take(argument + 1)[:-1]
            self.items[-argument] = None
        elif name == "UNPACK_SEQUENCE":
            (whole,) = self.take(1)
            self.items += [Item(whole, n, argument) for n in reversed(range(argument))]
        elif name == "SWAP":
            top = self.take(argument)
            self.items += [top[-1], *top[1:-1], top[0]]
        elif name == "COPY":
            top = self.take(argument)
            self.items += [*top, top[0]]
        elif name.startswith(("LOAD_", "PUSH_", "FOR_ITER")) or name.startswith(_NO_RESULT):
            self.take(-effect)
            self.items += [None] * effect
        elif effect > 0:
            self.take(1 - name.startswith("BUILD_"))
            self.items += [None] * (effect + 1 - name.startswith("BUILD_"))
        else:
            is_subscript = name == "BINARY_SUBSCR" or instruction.argrepr == "[]"
            self.items.append(Result(offset, "[]" * is_subscript, tuple(self.take(1 - effect))))


def _locals_used(instruction: dis.Instruction) -> Iterator[tuple[bool, str]]:
    """Whether it stores, and the name, for each local that it moves. Some move two."""
    words = instruction.opname.split("_")
    if words[0] in ("LOAD", "STORE") and words[1] in ("FAST", "DEREF"):
        names = instruction.argval
        verbs = (word == "STORE" for word in words if word in ("LOAD", "STORE"))
        yield from zip(verbs, names if isinstance(names, tuple) else (names,), strict=True)


class Function:
    """Attributes:
    stores, returns, results: By the offset of the instruction.
    """

    def __init__(self, code: types.CodeType) -> None:
        self.stores: dict[int, list[Store]] = {}
        self.returns: dict[int, Expression] = {}
        self.results: dict[int, Result] = {}
        self.lines: dict[int, int] = {}
        self._next: dict[int, list[int]] = {}
        self._loops: list[range] = []
        self._calls: dict[int, int] = {}
        self._between: dict[tuple[int, int, frozenset[int]], list[Passed]] = {}
        self._read(code)
        self._offsets = sorted(self.lines)

    def _read(self, code: types.CodeType) -> None:
        instructions, line = list(dis.get_instructions(code)), code.co_firstlineno
        stack, statement, falls_through = _Stack(), 0, True
        arriving: dict[int, list[Expression]] = {}
        self._next[START] = [instructions[0].offset]
        following = [*(instruction.offset for instruction in instructions[1:]), END]
        for instruction, after in zip(instructions, following, strict=True):
            name, offset = instruction.opname, instruction.offset
            line = self.lines[offset] = getattr(instruction.positions, "lineno", None) or line
            jumped = arriving.pop(offset, None)
            if not falls_through:
                stack = _Stack(jumped or [])
            elif jumped is not None:
                stack.items = _merged(stack.items, jumped)
            falls_through = name not in _LAST + _ALWAYS_JUMP
            self._next[offset] = [after] * falls_through
            if used := list(_locals_used(instruction)):
                for is_store, local in used:
                    if is_store:
                        store = Store(local, stack.take(1)[0], line, statement)
                        self.stores.setdefault(offset, []).append(store)
                    else:
                        stack.items.append(Name(local))
                        statement += 1
            elif name.startswith("RETURN_") and name in _LAST:
                self.returns[offset] = stack.take(1)[0] if name == "RETURN_VALUE" else None
                self._next[offset] = [END]
            elif name == "KW_NAMES":
                stack.keywords = code.co_consts[instruction.arg or 0]
            elif name == "PRECALL":  # Python 3.11 may make the call here.
                self._calls[offset] = after
            elif name not in _SILENT:
                stack.run(instruction, dis.stack_effect(instruction.opcode, instruction.arg))
                if stack.items and isinstance(top := stack.items[-1], Result):
                    self.results.setdefault(top.offset, top)
            if instruction.opcode in _JUMPS:
                target = instruction.argval
                self._next[offset].append(target)
                if target <= offset:
                    self._loops.append(range(target, offset + 1))
                else:
                    arriving[target] = _merged(arriving.get(target, stack.items), stack.items)

    def instruction_at(self, offset: int) -> int:
        """A traceback's offset may point into the caches that follow an instruction."""
        found = self._offsets[max(bisect.bisect_right(self._offsets, offset) - 1, 0)]
        return self._calls.get(found, found)

    def in_one_loop(self, *offsets: int) -> bool:
        return any(all(offset in loop for offset in offsets) for loop in self._loops)

    def _reached(self, start: int, end: int, avoided: frozenset[int]) -> dict[int, list[int]]:
        """Each instruction that can follow `start` before `end`, with those that lead to it."""
        reached: dict[int, list[int]] = {}
        frontier = [start]
        for offset in frontier:
            for after in self._next[offset]:
                if after not in reached and after not in (end, END, start) and after not in avoided:
                    frontier.append(after)
                reached.setdefault(after, []).append(offset)
        return reached

    def between(self, start: int, end: int, avoided: frozenset[int]) -> list[Passed]:
        """What may run after `start` and before `end`, in order, if none of `avoided` does."""
        if (key := (start, end, avoided)) not in self._between:
            if end not in (reached := self._reached(start, end, avoided)):
                reached = self._reached(start, end, avoided := frozenset())
            leading = _leading_to(end, start, reached)
            self._between[key] = [
                Passed(offset, offset not in self.stores or self._cuts(offset, key[:2], avoided))
                for offset in reached
                if offset in leading
            ]
        return self._between[key]

    def _cuts(self, offset: int, ends: tuple[int, int], avoided: frozenset[int]) -> bool:
        return ends[1] not in self._reached(*ends, avoided | {offset})


def _leading_to(end: int, start: int, reached: Mapping[int, list[int]]) -> set[int]:
    found, frontier = set(), [end]
    for offset in frontier:
        for before in reached.get(offset, ()):
            if before != start and before not in found:
                found.add(before)
                frontier.append(before)
    return found


@functools.lru_cache(maxsize=512)
def function_of(code: types.CodeType) -> Function:
    return Function(code)
