"""The author's lines that a traced function holds."""

from pallas_lab.frontend.conversion.to_program import convert
from pallas_lab.frontend.tracing.tracer import Traced
from pallas_lab.program.ir import Frame


def lines_of(traced: Traced) -> frozenset[Frame]:
    """Those of its operations, whether they run or not, and of the calls that lead to them."""
    if "lines" not in traced.derived:
        ops = convert(traced).main.walk()
        traced.derived["lines"] = frozenset(frame for op in ops for frame in op.frames)
    return traced.derived["lines"]
