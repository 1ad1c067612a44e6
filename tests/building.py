"""Short ways to build and run a kernel."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P

import pallas_lab as lab
from pallas_lab.dispatch.simulation import Options, execute
from pallas_lab.frontend.tracing.tracer import trace
from tests.kernels import cases

HBM = pl.BlockSpec(memory_space=pl.ANY)
SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)
DMA, REGULAR = pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR
TILE = jax.ShapeDtypeStruct((8, 128), jnp.float32)


def shaped(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def counting(*shape, dtype=np.int32):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def needs(module, name):
    return pytest.mark.skipif(not hasattr(module, name), reason=f"this JAX has no {name}")


def outputs(fn, *args, **options):
    """The result of a function that must be clean."""
    return lab.simulate(fn, *args, **options).raise_on_error().outputs


def fast_and_plain(fn, *args, topology=None, **options):
    traced = trace(fn, args, topology)
    return [execute(traced, Options(**options), plain=plain) for plain in (False, True)]


def call(kernel, out_shape, *args, topology=None, **options):
    return outputs(pl.pallas_call(kernel, out_shape, **options), *args, topology=topology)


def applied(function, out_shape, *args, topology=None):
    """`function` of the arguments' values, computed in a kernel."""

    def kernel(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    return call(kernel, out_shape, *args, topology=topology)


def sharded(fn, mesh):
    spec = P(mesh.axis_names)
    return jax.shard_map(fn, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)


def ring(size=4, topology="v5e:2x2"):
    return lab.Topology(topology).mesh({"x": size})


def kinds(run):
    return [finding.kind for finding in run.findings]


@functools.cache
def case(name):
    return cases.load(cases.HERE / f"{name}.py")


def built(name):
    """A case's function, its arguments and its topology."""
    topology = lab.Topology(case(name).TOPOLOGY)
    mesh = case(name).MESH
    return *case(name).build(topology.mesh(mesh) if mesh else None), topology


def simulated(name, **options):
    fn, args, topology = built(name)
    return lab.simulate(fn, *args, topology=topology, **options)


def case_names(*folders):
    found = (path for folder in folders for path in sorted(Path(cases.HERE, folder).glob("*.py")))
    return [f"{path.parent.name}/{path.stem}" for path in found]
