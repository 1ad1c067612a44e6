"""Printing, checks, callbacks and delays, and what cannot be run."""

import numpy as np

from pallas_lab.primitives.emitter import Emitter, rule
from pallas_lab.program.ir import Op
from pallas_lab.record.events import Delay, Note
from pallas_lab.record.faults import stop
from pallas_lab.simulator.core import Core


def note(core: Core, site: int, text: str, is_printed: bool) -> None:
    core.record(Note(site, text))
    if is_printed and not core.world.quiet:
        log = core.world.record.cores[core.number]
        several = len(core.device.devices) > 1 or log.index
        print(f"[{log.name}] {text}" if several else text)


def is_quiet(core: Core) -> bool:
    return core.world.quiet


@rule("debug_print", "trace_value")
def _print(code: Emitter, op: Op) -> None:
    if code.mode.arithmetic:
        is_printed = op.name == "debug_print"
        words = op.params["text"] if is_printed else lambda value: f"{op.params['label']} = {value}"
        text = f"{code.hold(words, 'text')}({', '.join(code.arrays(op.inputs))})"
        code.line(code.call(note, "core", code.site(op), text, is_printed))


@rule("check")
def _check(code: Emitter, op: Op) -> None:
    if code.mode.arithmetic:
        failed, site = code.name(op.inputs[0]), code.site(op, timed=False)
        failure = code.call(stop, "'failed-check'", site, code.hold(op.params["message"]))
        code.line(f"if {code.call(np.any, failed)}: raise {failure}")


@rule("callback")
def _callback(code: Emitter, op: Op) -> None:
    if code.mode.arithmetic or any(map(code.unit.wants, op.outputs)):
        call = (
            f"{code.hold(op.params['callback'], 'callback')}({', '.join(code.arrays(op.inputs))})"
        )
        if op.outputs:
            code.unpack(op.outputs, f"map(np.asarray, {call})")
        else:
            code.line(f"if not {code.call(is_quiet, 'core')}: {call}")


@rule("delay")
def _delay(code: Emitter, op: Op) -> None:
    code.boundary()
    code.record(Delay, code.site(op), code.name(op.inputs[0]))


@rule("unsupported")
def _unsupported(code: Emitter, op: Op) -> None:
    code.refuse(op, op.params["what"])


@rule("internal_error")
def _internal_error(code: Emitter, op: Op) -> None:
    code.crash(op, op.params["crash"])
