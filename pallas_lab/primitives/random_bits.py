"""A core's random generator. The bits are good and repeatable, but they are not the chip's."""

import numpy as np

from pallas_lab.primitives.emitter import Emitter, rule
from pallas_lab.program.ir import Op
from pallas_lab.record.faults import Fault
from pallas_lab.record.storage import CallId
from pallas_lab.simulator.core import Core


class Generator:
    def __init__(self) -> None:
        self.source = np.random.Generator(np.random.Philox([0]))
        self.seeded_in: CallId | None = None


def seed(core: Core, *seeds: np.ndarray) -> None:
    generator = core.unit(Generator)
    words = [int(word) & 0xFFFFFFFF for each in seeds for word in np.ravel(each)]
    generator.source = np.random.Generator(np.random.Philox([len(words), *words]))
    generator.seeded_in = core.device.call


def draw_bits(core: Core, site: int, shape: tuple[int, ...]) -> np.ndarray:
    generator = core.unit(Generator)
    if generator.seeded_in != core.device.call:
        message = "random bits are drawn with no seed\nThey depend on what ran on this core before."
        hint = "Call pltpu.prng_seed first, on every core."
        core.report(Fault("uninitialized-read", site, message, hint, severity="warning"))
    return generator.source.integers(0, 1 << 32, shape, np.uint32)


@rule("prng_seed")
def _seed(code: Emitter, op: Op) -> None:
    if op.state and code.unit.wants(op.state):
        code.line(code.call(seed, "core", *code.arrays(op.inputs)))


@rule("prng_random_bits")
def _random_bits(code: Emitter, op: Op) -> None:
    code.count(op)
    if op.state and code.unit.wants(op.state):
        (result,) = op.outputs
        drawn = code.call(draw_bits, "core", code.site(op, timed=False), result.shape)
        code.assign(result, f"{drawn}.view({code.hold(result.dtype)})")
