"""`pl.multiple_of`, which the compiler takes on trust."""

from pallas_lab.primitives.emitter import Emitter, rule
from pallas_lab.program.ir import Op
from pallas_lab.record.faults import Fault
from pallas_lab.simulator.core import Core


def break_promise(core: Core, site: int, value: int, divisor: int) -> None:
    message = (
        f"{value} is promised to be a multiple of {divisor}\n"
        "The compiler trusts the promise, so the chip may use another address."
    )
    hint = "Round the value first, or promise only what holds for every input."
    core.report(Fault("false-promise", site, message, hint))


@rule("multiple_of")
def _multiple_of(code: Emitter, op: Op) -> None:
    (value,), (result,), divisor = op.inputs, op.outputs, op.params["values"][0]
    if not code.unit.wants(result):
        return
    code.alias(result, value)
    if value.is_index and divisor > 1:
        site, name = code.site(op, timed=False), code.name(value)
        code.line(f"if {name} % {divisor}: {code.call(break_promise, 'core', site, name, divisor)}")
