import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P, lax
from jax.experimental import pallas as pl
from jax.sharding import AxisType

import pallas_lab as lab
from pallas_lab.frontend.partitioning import propagation
from tests.sharding.strategies import cpu_mesh

TPU = lab.Topology("v5e:2x4")
MESH, CPU = TPU.mesh({"x": 4, "y": 2}), cpu_mesh((4, 2))


def array(spec, mesh=MESH):
    return jax.ShapeDtypeStruct((64, 64), "float32", sharding=NamedSharding(mesh, spec))


def rows(shardings):
    return [(value.name, *value.cells()[2:4]) for value in shardings]


def copy(x):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...]

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


def test_every_way_to_state_a_sharding_with_its_line():
    columns = NamedSharding(MESH, P(None, "y"))

    def layer(x):
        x = lax.with_sharding_constraint(x, columns)
        x = jax.jit(jnp.sin, in_shardings=columns, out_shardings=columns.update(spec=P("y")))(x)
        x = jax.shard_map(copy, mesh=MESH, in_specs=P("x"), out_specs=P("x"), check_vma=False)(x)
        return {"y": jax.device_put(x, NamedSharding(MESH, P("x"), memory_kind="pinned_host"))}

    found = lab.shardings(layer, array(P("x")))
    assert [
        (v.name, v.cells()[2], v.location.line - layer.__code__.co_firstlineno) for v in found
    ] == [
        ("x", "P('x', None)", 0),
        ("with_sharding_constraint", "P(None, 'y')", 1),
        ("sin input 0", "P(None, 'y')", 2),
        ("sin output 0", "P('y', None)", 2),
        ("shard_map input 0", "P('x', None)", 3),
        ("shard_map output 0", "P('x', None)", 3),
        ("device_put", "P('x', None) in pinned_host", 4),
        ("output['y']", "P('x', None) in pinned_host", 4),
    ]
    assert (found.topology, found.problem) == (TPU, "")
    assert [n for n, value in enumerate(found) if value.received_bytes] == [1, 3, 4, 6]
    assert found[1].plan().moved_bytes == found[1].received_bytes == 8 * 48 * 32 * 4
    assert "x = lax.with_sharding_constraint" in repr(found)
    assert list(found.table.role) == ["input", *["intermediate"] * 6, "output"]


def constrained(x, spec):
    return lax.with_sharding_constraint(x, NamedSharding(CPU, spec))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: jax.nn.relu(x @ w),
        lambda x, w: (x.T, w.sum(0), x.sum(), x),
        lambda x, w: (x.reshape(2, 32, 64), w.reshape(-1)),
        lambda x, w: constrained(x * 2, P("y")) + 1,
        lambda x, w: constrained(x, P(P.UNCONSTRAINED, "y")),
        lambda x, w: lax.scan(lambda c, _: (c @ w, c), x, length=3),
        lambda x, w: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, w),
        lambda x, w: lax.while_loop(lambda c: c.sum() < 9, lambda c: c + w, jnp.zeros_like(x)),
        lambda x, w: x.at[jnp.arange(3)].add(w[:3]),
        lambda x, w: (jnp.sort(x), jnp.cumsum(w, 0), jnp.argmax(x, 1)),
        jax.grad(lambda x, w: jax.checkpoint(lambda a: jnp.tanh(a @ w))(x).sum(), (0, 1)),
    ],
)
def test_outputs_are_sharded_as_the_compiler_shards_them(fn):
    args = array(P("x"), CPU), array(P(None, "y"), CPU)
    found = lab.shardings(fn, *args)
    compiled = jax.tree.leaves(jax.jit(fn).lower(*args).compile().output_shardings)
    assert not found.problem
    for ours, theirs in zip(found.outputs, compiled, strict=True):
        assert ours.placement.indices == lab.placement(ours.placement.shape, theirs).indices


def test_intermediates_are_propagated():
    def fn(x, w, bias):
        return lax.fori_loop(0, 3, lambda _, y: y + bias, x @ w).sum(1)

    found = rows(lab.shardings(fn, array(P("x")), array(P(None, "y")), np.ones((64, 64), "f4")))
    for name in ("bias", "dot_general", "add"):
        assert (name, "P('x', 'y')", "compiler") in found
    assert found[-1] == ("output", "P('x')", "compiler")


def test_explicit_axes_come_from_the_types():
    mesh = TPU.mesh({"x": 4, "y": 2}, axis_types=AxisType.Explicit)
    found = lab.shardings(lambda x: jax.sharding.reshard(x.T, P("y")), array(P("x"), mesh))
    assert rows(found)[1:3] == [
        ("transpose", "P(None, 'x')", "type"),
        ("reshard", "P('y', None)", "you"),
    ]


def test_a_put_on_another_slice():
    two = lab.Topology("v5e:2x2", slices=2)
    first, second = (two.mesh({"x": 4}, devices=range(n, n + 4)) for n in (0, 4))

    def stages(x):
        return jax.device_put(x + 1, NamedSharding(second, P("x"))) * 2

    _, before, put, after, _ = lab.shardings(stages, array(P("x"), first))
    assert (before.placement.device_ids, after.placement.device_ids) == ((0, 1, 2, 3), (4, 5, 6, 7))
    assert put.plan().bytes_by_kind["dcn"] == 64 * 64 * 4


def test_a_kernel_on_one_device():
    found = lab.shardings(lambda x: copy(x) + 1, np.ones((8, 128), "float32"))
    assert [value.cells()[2] for value in found] == ["on device 0"] * 4


def test_stated_shardings_outlive_a_failure_of_the_compiler(monkeypatch):
    def refuse(*_):
        raise NotImplementedError("no rule\nmore")

    monkeypatch.setattr(propagation, "propagate", refuse)
    found = lab.shardings(lambda x: x + 1, array(P("x")))
    assert [row[1] for row in rows(found)] == ["P('x', None)", "unknown", "unknown"]
    assert repr(found).endswith("unknown. NotImplementedError: no rule")
