"""What the tests of lint's rules share."""

from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab

HBM, SMEM = pl.BlockSpec(memory_space=pl.ANY), pl.BlockSpec(memory_space=pltpu.SMEM)


def broken(fn, *args, topology="v5e"):
    """The rules that are broken, with `?` after a warning."""
    report = lab.lint(fn, *args, topology=topology)
    assert all(finding.hint and finding.locations for finding in report.findings)
    return [
        f.details.get("rule", "lowering") + "?" * (f.severity == "warning") for f in report.findings
    ]


def copy(x_ref, o_ref):
    o_ref[...] = x_ref[...]
