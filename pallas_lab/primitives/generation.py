"""From a program to its code. Every file of this package is loaded, for the rules in it."""

import importlib
import pkgutil

from pallas_lab import primitives
from pallas_lab.primitives.emitter import Emitter
from pallas_lab.primitives.unit import Unit
from pallas_lab.program.ir import Program
from pallas_lab.simulator.code import ProgramCode
from pallas_lab.simulator.conditions import Mode

for _module in pkgutil.iter_modules(primitives.__path__, f"{primitives.__name__}."):
    importlib.import_module(_module.name)


def generate(program: Program, mode: Mode, emitter: type[Emitter] = Emitter) -> ProgramCode:
    unit, block = Unit(program, mode), program.main
    code = emitter(unit)
    code.shared_by = len(program.mesh.devices)
    code.block(block)
    main = code.function("program", block.inputs, code.names(block.outputs))
    layouts = [program.mesh, *(op.params["layout"] for op in unit.ops if op.name == "shard_map")]
    devices = tuple(dict.fromkeys(device for layout in layouts for device in layout.devices))
    source = "\n\n".join(unit.sources)
    return ProgramCode(program, mode, main, unit.sites, unit.branches, devices, unit.wants, source)
