import re
from pathlib import Path

from jax._src.interpreters import mlir
from jax._src.pallas.mosaic import core, lowering, sc_lowering  # noqa: F401  (its rules)

from pallas_lab.frontend.conversion import (
    converter,
    to_program,  # noqa: F401  (the first fills the second)
)
from pallas_lab.primitives import vectors

PAGE = (Path(__file__).parents[2] / "docs/primitives.md").read_text()
RUN, EXCLUDED = (set(re.findall(r"`(\w+)`", part)) for part in PAGE.split("## Not supported"))
PRIMITIVES = list({p: None for kind in core.CoreType for p in lowering.lowering_rules[kind]})


def runs(primitive):
    tables = mlir._lowerings, mlir._platform_specific_lowerings["cpu"]
    own = converter.RULES.keys() | vectors.RULES.keys()
    return primitive in own or primitive.name in own or any(primitive in table for table in tables)


def test_every_tpu_primitive_runs_or_is_excluded_with_a_reason():
    assert len(PRIMITIVES) > 100
    assert [p.name for p in PRIMITIVES if p.name not in EXCLUDED and not runs(p)] == []


def test_the_manual_lists_every_tpu_primitive():
    assert [p.name for p in PRIMITIVES if p.name not in RUN | EXCLUDED] == []
