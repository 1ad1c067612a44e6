"""Joins each kernel that is lowered to the program's model of it."""

import linecache
from typing import Any

from pallas_lab.frontend.export.lowerable import KernelCall, bodies_of
from pallas_lab.frontend.jaxprs import equations
from pallas_lab.frontend.tracing import sources
from pallas_lab.program.ir import Frame, Kernel, Op, Program


class KernelSite:
    """A kernel as the author wrote it.

    Attributes:
      name: Unique in the program.
      jaxpr: The body as traced.
      definition: The line of its `def`.
      frames: The lines that lead to its first call.
      calls: The program's operations that call it. None if the program does not model it.
      ops: The operations of its body, at every depth.
      texts: The lines of each of its files as they were then, since the author edits on.
    """

    def __init__(self, call: KernelCall, program: Program) -> None:
        self._call = call
        self.name, self.frames = call.name, call.frames
        self.jaxpr = bodies_of(call.original)[0]
        self.definition = sources.definition(self.jaxpr)
        self.calls = [
            op
            for op in program.main.walk()
            if op.name == "kernel" and self.has_body(op.params["jaxpr"])
        ]
        self.ops: list[Op] = list(self.kernel.walk()) if self.kernel else []
        frames = [*self.frames, self.definition, *(f for op in self.ops for f in op.frames)]
        self.texts = {file: _current_text(file) for file in {f[0] for f in frames if f}}

    @property
    def kernel(self) -> Kernel | None:
        return self.calls[0].params["kernel"] if self.calls else None

    def has_body(self, jaxpr: Any) -> bool:
        """Whether any of its calls holds this very jaxpr."""
        return any(jaxpr is body for body in self._call.traced_bodies)

    def listing(self) -> list[tuple[str, Frame | None]]:
        """The jaxpr's text, row by row, with the line that each came from."""
        rows = []
        for body in self._call.bodies:
            spans: list[list[tuple[int, int, Any]]] = []
            text = body.pretty_print(source_map=spans, use_color=False).split("\n")
            frames = {id(e.source_info.traceback): sources.frames(e) for e in equations(body)}
            for row, found in zip(text, [*spans, *[[]] * len(text)], strict=False):
                known = [frames[id(source)] for *_, source in found if frames.get(id(source))]
                rows.append((row, known[0][0] if known else None))
        return rows


def _current_text(file: str) -> list[str]:
    linecache.checkcache(file)
    return linecache.getlines(file)
