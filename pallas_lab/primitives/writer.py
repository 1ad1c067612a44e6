"""The text of one generated function, and the objects that it names."""

import collections
import contextlib
import itertools
import linecache
import os
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from pallas_lab.program.ir import Frame, Op
from pallas_lab.simulator.code import ORIGINS

_files = itertools.count()


class Writer:
    """Attributes:
    origin: The operation that the next lines are for, and the frames to blame.
    known: Expressions that already have a name at this depth.
    """

    def __init__(self) -> None:
        self.origin: tuple[Op, tuple[Frame, ...]] | None = None
        self.known: collections.ChainMap[str, str] = collections.ChainMap()
        self.globals: dict[str, Any] = {"np": np}
        self._lines: list[tuple[int, str, tuple[Op, tuple[Frame, ...]] | None]] = []
        self._held: dict[Hashable, str] = {}
        self._depth = 1
        self._temporaries = itertools.count()

    def line(self, text: str) -> None:
        self._lines.append((self._depth, text, self.origin))

    @contextlib.contextmanager
    def indented(self, header: str) -> Iterator[None]:
        self.line(header)
        self._depth += 1
        self.known = self.known.new_child()
        length = len(self._lines)
        yield
        if len(self._lines) == length:
            self.line("pass")
        self.known = self.known.parents
        self._depth -= 1

    def bookmark(self) -> Callable[[], None]:
        """A way to take back whatever is written from now on."""
        length, depth, known = len(self._lines), self._depth, self.known

        def restore() -> None:
            del self._lines[length:]
            self._depth, self.known = depth, known

        return restore

    def hold(self, value: object, stem: str = "constant") -> str:
        """A name by which the code can use a Python object."""
        key = (value.dtype, value.tobytes()) if isinstance(value, np.generic) else id(value)
        if key not in self._held:
            self._held[key] = name = f"{stem}{len(self.globals)}"
            self.globals[name] = value
        return self._held[key]

    def call(self, function: Callable[..., object], *arguments: object) -> str:
        """A call of the runtime. Rules pass the function itself, so no name lives only in text."""
        name = function.__name__.strip("_")
        if self.globals.setdefault(name, function) is not function:
            name = self.hold(function, name)
        return f"{name}({', '.join(map(str, arguments))})"

    def temporary(self, expression: str, stem: str = "t") -> str:
        name = f"{stem}{next(self._temporaries)}"
        self.line(f"{name} = {expression}")
        return name

    def once(self, expression: str, stem: str = "t") -> str:
        """A name for an expression whose operands do not change, which may have one already."""
        if expression not in self.known:
            self.known[expression] = self.temporary(expression, stem)
        return self.known[expression]

    def compile(self, name: str, head: Sequence[str]) -> tuple[Callable[..., Any], str]:
        """The function and its source, which tracebacks show for as long as the function lives."""
        rows, origins, shown = list(head), {}, None
        for depth, text, origin in self._lines:
            if origin and origin[1] and origin[1][0] != shown:
                shown = file, line = origin[1][0]
                rows.append(f"{'  ' * depth}# {os.path.basename(file)!r}, line {line}")
            rows.append("  " * depth + text)
            if origin:
                origins[len(rows)] = origin
        source, file = "\n".join(rows) + "\n", f"<pallas_lab {name} {next(_files)}>"
        self.globals[ORIGINS] = origins
        exec(compile(source, file, "exec"), self.globals)
        function = self.globals.pop(name)
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        weakref.finalize(function, linecache.cache.pop, file, None)
        return function, source
