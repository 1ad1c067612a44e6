"""Attached chips, played by objects with a TPU device's attributes. Nothing here has met a TPU."""

import dataclasses
import itertools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from pallas_lab.dispatch import running
from pallas_lab.topology import tpu_slice


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    device_kind: str
    coords: tuple
    core_on_chip: int
    num_cores: int = 1
    process_index: int = 0
    platform: str = "tpu"


@pytest.fixture
def attach(monkeypatch):
    """JAX lists these devices, and what is compiled for them runs on the CPU."""
    real_devices = jax.devices

    def attach(kind, shape, per_chip, *, on_bus=True):
        places = itertools.product(np.ndindex(shape), range(per_chip))
        devices = [Device(n, kind, coords, core) for n, (coords, core) in enumerate(places)]
        monkeypatch.setattr(tpu_slice, "has_tpu", lambda: on_bus)
        monkeypatch.setattr(
            jax, "devices", lambda *named: real_devices(*named) if named else devices
        )
        return devices

    return attach


@pytest.mark.parametrize(
    ("kind", "shape", "per_chip", "name"),
    [
        ("TPU v2", (2, 2, 1), 2, "v2:2x2x1"),
        ("TPU v3", (2, 2, 1), 2, "v3:2x2x1"),
        ("TPU v4 lite", (2, 2, 1), 1, "v4lite:2x2x1"),
        ("TPU7", (2, 2, 1), 2, "tpu7:2x2x1"),
        ("TPU8i", (4, 1, 1), 2, "tpu8i:4x1x1"),
        ("TPU8t", (2, 2, 1), 1, "tpu8t:2x2x1"),
    ],
)
@pytest.mark.parametrize("check", [True, False])
def test_a_chip_that_is_not_modelled_runs_and_says_so(attach, kind, shape, per_chip, name, check):
    devices = attach(kind, shape, per_chip)
    run = lab.run(lambda x: x + 1, np.float32(1), check=check)
    assert (run.target, run.topology, run.outputs) == ("tpu", name, 2)
    assert run.estimated_seconds is None and run.measured_seconds > 0
    assert [(f.kind, f.severity) for f in run.findings] == [("unsupported", "warning")]
    assert f"nothing was checked: Pallas Lab does not model the {kind}" in repr(run)

    attached = lab.Topology.attached()
    assert sorted(attached.positions(devices)) == list(range(len(devices)))
    with pytest.raises(lab.PallasLabError, match=f"does not model the {kind}"):
        lab.simulate(lambda x: x + 1, np.float32(1), topology=attached)


def test_a_kernel_is_traced_for_the_chip_that_is_not_modelled(attach, monkeypatch):
    attach("TPU v3", (2, 2, 1), 2)
    seen = []

    def kernel(x_ref, out_ref):
        seen.append(pltpu.get_tpu_info().generation)
        out_ref[...] = x_ref[...]

    class Compiling(Exception):
        pass

    def compile_for_chips(*_):
        raise Compiling

    monkeypatch.setattr(running, "_compile", compile_for_chips)
    x = np.ones((8, 128), np.float32)
    with pytest.raises(Compiling):
        lab.run(pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype)), x)
    assert seen == [3]


def test_under_pathways_the_chips_are_used(attach):
    attach("TPU v5 lite", (2, 2, 1), 1, on_bus=False)
    assert lab.run(lambda x: x + 1, np.float32(1)).target == "simulator"
    jax.devices("cpu")
    jax.config.update("jax_platforms", "proxy")
    try:
        run = lab.run(lambda x: x + 1, np.float32(1))
    finally:
        jax.config.update("jax_platforms", "cpu")
    assert (run.target, run.topology, run.findings) == ("tpu", "v5e:2x2", [])


LOWERING = """
import jax, pallas_lab as lab
from jax.experimental import pallas as pl
from jax.extend.backend import register_backend_factory
from pallas_lab.frontend.export.exporter import export
from pallas_lab.frontend.tracing.tracer import trace

def take_chips():
    raise SystemExit("took the chips")

register_backend_factory("tpu", take_chips)
jax.config.update("jax_platforms", "tpu,cpu")

def kernel(x_ref, out_ref):
    out_ref[...] = x_ref[...] + 1

x = jax.ShapeDtypeStruct((8, 128), "float32")
mesh = lab.Topology("v5e:2x2").mesh({"x": 4})
call = pl.pallas_call(kernel, x)
spread = jax.shard_map(call, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
for fn in (call, spread):
    print(export(trace(fn, [x])).refusal)
jax.devices()
"""


def test_lowering_takes_no_chip_and_leaves_them_to_be_taken_later():
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, "-c", LOWERING], env=environment, capture_output=True, text=True
    )
    assert done.stdout.split() == ["None", "None"], done.stderr
    assert done.stderr.strip().endswith("took the chips")
