import re
from pathlib import Path

from jax._src.interpreters import mlir
from jax._src.pallas.mosaic import core, lowering

from pallas_lab.frontend.conversion import (
    converter,
    to_program,  # noqa: F401  (the first fills the second)
)
from pallas_lab.primitives import vectors

PAGE = (Path(__file__).parents[2] / "docs/primitives.md").read_text()
RUN, EXCLUDED = (set(re.findall(r"`(\w+)`", part)) for part in PAGE.split("## Not supported"))
PRIMITIVES = list(lowering.lowering_rules[core.CoreType.TC])


def runs(primitive):
    tables = mlir._lowerings, mlir._platform_specific_lowerings["cpu"]
    own = converter.RULES.keys() | vectors.RULES.keys()
    return primitive.name in own or any(primitive in table for table in tables)


def test_every_tensorcore_primitive_runs_or_is_excluded_with_a_reason():
    assert len(PRIMITIVES) > 100
    assert [p.name for p in PRIMITIVES if p.name not in EXCLUDED and not runs(p)] == []


def test_the_manual_lists_every_tensorcore_primitive():
    assert [p.name for p in PRIMITIVES if p.name not in RUN | EXCLUDED] == []
