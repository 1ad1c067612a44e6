"""Printing, checks, delays, random bits, the MXU's state, and what is not modelled."""

from pallas_lab.primitives import events
from pallas_lab.primitives.emitter import Emitter, rule
from pallas_lab.program.ir import Op


def _arrays(code: Emitter, op: Op) -> str:
    return "".join(f"{code.array(var)}, " for var in op.inputs)


@rule("debug_print", "trace_value")
def _print(code: Emitter, op: Op) -> None:
    if code.unit.mode.arithmetic:
        shown = op.name == "debug_print"
        text = op.params["text"] if shown else lambda value: f"{op.params['label']} = {value}"
        values = _arrays(code, op)
        code.line(f"core.note({code.site(op)}, {code.hold(text)}({values}), {shown})")


@rule("check")
def _check(code: Emitter, op: Op) -> None:
    if code.unit.mode.arithmetic:
        failed, site = code.name(op.inputs[0]), code.site(op, timed=False)
        code.line(
            f"if np.any({failed}): core.fail_check({site}, {code.hold(op.params['message'])})"
        )


@rule("callback")
def _callback(code: Emitter, op: Op) -> None:
    if code.unit.mode.arithmetic or any(map(code.unit.wants, op.outputs)):
        call = f"{code.hold(op.params['callback'])}({_arrays(code, op)})"
        if op.outputs:
            code.unpack(op.outputs, f"map(np.asarray, {call})")
        else:
            code.line(f"if not core.machine.quiet: {call}")


@rule("delay")
def _delay(code: Emitter, op: Op) -> None:
    code.boundary()
    code.line(f"record(({events.DELAY}, {code.site(op)}, {code.name(op.inputs[0])}))")


@rule("prng_seed")
def _seed(code: Emitter, op: Op) -> None:
    if op.state and code.unit.wants(op.state):
        code.line(f"core.generator.seed({_arrays(code, op)})")


@rule("prng_random_bits")
def _random_bits(code: Emitter, op: Op) -> None:
    code.count(op)
    if op.state and code.unit.wants(op.state):
        (result,) = op.outputs
        code.assign(result, f"core.generator.bits({result.shape}).view({code.hold(result.dtype)})")


@rule("matmul_push_rhs", "matmul_acc_lhs", "matmul_pop", "matmul_lhs_fifo", "matmul_pop_fifo")
def _mxu(code: Emitter, op: Op) -> None:
    code.count(op)
    if op.state and code.unit.wants(op.state):
        call = (
            f"core.mxu.{op.name}({code.site(op, timed=False)}, {code.hold(op)}, "
            f"{_arrays(code, op)})"
        )
        code.line(f"{''.join(f'v{var.number} = ' for var in op.outputs)}{call}")


@rule("axis_index")
def _axis_index(code: Emitter, op: Op) -> None:
    code.line(f"v{op.outputs[0].number} = core.axis_index({code.hold(op.params['axes'])})")


@rule("unsupported")
def _unsupported(code: Emitter, op: Op) -> None:
    code.refuse(op, op.params["what"])


@rule("custom")
def _custom(code: Emitter, op: Op) -> None:
    code.count(op)
    if any(map(code.unit.wants, op.outputs)):
        code.unpack(op.outputs, f"{code.hold(op.params['rule'])}({_arrays(code, op)})")


@rule("multiple_of")
def _promise(code: Emitter, op: Op) -> None:
    if code.unit.wants(op.outputs[0]):
        code.line(f"v{op.outputs[0].number} = {code.name(op.inputs[0])}")


@rule("internal_error")
def _internal_error(code: Emitter, op: Op) -> None:
    code.crash(op, op.params["crash"])
