"""Converts a traced function as usual, and notes which of the author's calls made what."""

from collections.abc import Sequence
from typing import Any

from pallas_lab.frontend.conversion.converter import Converter
from pallas_lab.frontend.conversion.to_program import convert
from pallas_lab.frontend.tracing.sources import is_authors
from pallas_lab.frontend.tracing.tracer import Traced
from pallas_lab.program.ir import Program, Var
from pallas_lab.program.origins import Call, Equation, TracedBody

_LOOPS = ("fori_loop", "scan", "while_loop")


def _described(equation: Any, inputs: list[Var], before: int) -> Equation:
    traceback = equation.source_info.traceback
    codes, offsets = traceback.raw_frames() if traceback is not None else ((), ())
    # JAX 0.10 goes on past the function that it traces, to whoever first had that traced.
    ends = (n for n, code in enumerate(codes) if code.co_name.startswith("trace_to_jaxpr"))
    codes = codes[: next(ends, len(codes))]
    own = [is_authors(code.co_filename) for code in codes] + [False]
    calls = [Call(code, offsets[n], own[n + 1]) for n, code in enumerate(codes) if own[n]]
    inner = codes[: own.index(True)] if calls else codes
    api = next((code.co_name for code in reversed(inner) if code.co_name in _LOOPS), "")
    route = tuple(map(id, codes)), tuple(offsets[: len(codes)])
    name = equation.primitive.name
    return Equation(name, tuple(reversed(calls)), api, traceback, route, inputs, before)


def convert_with_origins(traced: Traced) -> tuple[Program, TracedBody]:
    root = Equation("program", (), "", None, None, [], 0)
    equations, bodies = [root], list[TracedBody]()

    class Noting(Converter):
        def inline(self, jaxpr: Any, args: Sequence[Var]) -> list[Var]:
            opened = getattr(jaxpr, "jaxpr", jaxpr)
            names = opened.debug_info.arg_names or ()
            are_known = names and len(names) == len(opened.invars)
            named = dict(zip(names, args[-len(names) :], strict=False)) if are_known else {}
            body = TracedBody(self.block, self.block.ops, named)
            equations[-1].bodies.append(body)
            bodies.append(body)
            try:
                body.outputs = super().inline(jaxpr, args)
            finally:
                bodies.pop().end = len(body.ops)
            return list(body.outputs)

        def _at(self, equation: Any) -> Converter:
            return Noting(**vars(super()._at(equation)))

        def _convert(self, equation: Any, args: list[Var]) -> Sequence[Var]:
            noted = _described(equation, args, len(self.block.ops))
            bodies[-1].equations.append(noted)
            equations.append(noted)
            noted.outputs = list(super()._convert(equation, args))
            return equations.pop().outputs

    return convert(traced, Noting), root.bodies[0]
