"""Branches and loops."""

from collections.abc import Sequence

from pallas_lab.primitives.emitter import Emitter, rule
from pallas_lab.primitives.scalars import is_literal, value_of
from pallas_lab.program.ir import Block, Op, Var
from pallas_lab.record.events import Work
from pallas_lab.record.faults import StopError, stop
from pallas_lab.simulator.core import Core


def allowed_turns(core: Core) -> range:
    return range(core.world.limits.max_steps + 1)


def endless_loop(core: Core, site: int) -> StopError:
    message = f"a loop has not ended after {core.world.limits.max_steps:,} iterations"
    return stop("limit", site, message, "If it is meant to run longer, raise max_steps=.")


def _copy(code: Emitter, targets: Sequence[Var], values: Sequence[Var]) -> None:
    pairs = [(t, v) for t, v in zip(targets, values, strict=True) if code.is_at_hand(t)]
    if pairs:
        kept, given = zip(*pairs, strict=True)
        code.line(f"{code.targets(kept)} = {code.names(given, later=True)}")


def _iteration(code: Emitter, op: Op, body: Block) -> None:
    code.line(code.call(Core.tick, "core", code.site(op, timed=False)))
    code.branch(op, len(op.blocks) - 1)
    if code.kernel and not code.silent and all(inner.compute for inner in body.ops):
        site = code.site(op, timed=False)  # Nothing else would show that the loop takes time.
        if not any(var.shape for inner in body.ops for var in inner.outputs):
            code.unit.sites[site].ops = tuple(body.ops)
            code.record(Work, site)


@rule("cond")
def _cond(code: Emitter, op: Op) -> None:
    code.boundary()
    which, last = code.name(op.inputs[0]), len(op.blocks) - 1
    if is_literal(which):
        block = op.blocks[min(max(value_of(which), 0), last)]
        code.block(block)
        _copy(code, op.outputs, block.outputs)
        return
    for n, block in enumerate(op.blocks):
        header = (
            f"if {which} <= 0:" if n == 0 else "else:" if n == last else f"elif {which} == {n}:"
        )
        with code.indented(header if last else "if True:"):
            code.branch(op, n)
            _copy(code, op.outputs, block.outputs)


@rule("while")
def _while(code: Emitter, op: Op) -> None:
    code.boundary()
    test, body = op.blocks
    _copy(code, body.inputs, op.inputs)
    with code.indented(f"for _ in {code.call(allowed_turns, 'core')}:"):
        code.block(test)
        code.line(f"if not {code.name(test.outputs[0])}: break")
        _iteration(code, op, body)
        _copy(code, body.inputs, body.outputs)
    with code.indented("else:"):
        code.line(f"raise {code.call(endless_loop, 'core', code.site(op, timed=False))}")
    _copy(code, op.outputs, body.inputs)


@rule("scan")
def _scan(code: Emitter, op: Op) -> None:
    code.boundary()
    (body,), carried, length = op.blocks, op.params["carried"], op.params["length"]
    wants = code.unit.wants
    _copy(code, body.inputs[:carried], op.inputs[:carried])
    for stacked in filter(wants, op.outputs[carried:]):
        code.line(f"{code.target(stacked)} = np.empty({stacked.shape}, {code.hold(stacked.dtype)})")
    turn, outer = code.temporary("0"), (code.unroll, code.repeats)
    code.repeats *= length
    unroll = op.params["unroll"]
    code.unroll *= max(1, length if unroll is True or unroll == 0 else min(unroll, length))
    with code.indented(f"for {turn} in range({length}){'[::-1]' if op.params['reverse'] else ''}:"):
        for row, stacked in zip(body.inputs[carried:], op.inputs[carried:], strict=True):
            if wants(row):
                code.assign(row, f"{code.name(stacked)}[{turn}]")
        _iteration(code, op, body)
        for stacked, row in zip(op.outputs[carried:], body.outputs[carried:], strict=True):
            if wants(stacked):
                code.line(f"{code.target(stacked)}[{turn}] = {code.name(row)}")
        _copy(code, body.inputs[:carried], body.outputs[:carried])
    code.unroll, code.repeats = outer
    _copy(code, op.outputs[:carried], body.inputs[:carried])
