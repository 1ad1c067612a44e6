"""The time of what XLA runs, which a kernel has to beat."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P, lax

import pallas_lab as lab
from tests.building import shaped


def bf16(*shape, sharding=None):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding)


def seconds(fn, *args, topology=None):
    run = lab.estimate(fn, *args, topology=topology, compiler=False)
    assert not run.findings
    return run.estimated_seconds


def test_a_matmul_sharded_on_its_contracting_axis_pays_for_its_sum():
    mesh = lab.Topology("v6e:2x4").mesh({"x": 8})
    specs, shapes = (P(None, "x"), P("x")), ((4096, 14336), (14336, 8192))
    shardings = [NamedSharding(mesh, spec) for spec in specs]
    plain = [bf16(*shape) for shape in shapes]
    placed = [bf16(*shape, sharding=one) for shape, one in zip(shapes, shardings, strict=True)]
    manual = jax.shard_map(
        lambda a, b: lax.psum(a @ b, "x"), mesh=mesh, in_specs=specs, out_specs=P()
    )
    expected = pytest.approx(seconds(manual, *plain), rel=0.1)
    assert seconds(jnp.matmul, *placed) == expected
    assert seconds(jax.jit(jnp.matmul, in_shardings=shardings), *plain) == expected
    summary = lab.estimate(jnp.matmul, *placed, compiler=False).summary()
    assert summary.critical_path["kind"][0] == "collective" and "leave out" not in summary.basis


def test_a_simulation_says_that_it_leaves_them_out():
    mesh = lab.Topology("v5e:2x2").mesh({"x": 4})
    total = jax.jit(lambda x: x.sum(0), in_shardings=NamedSharding(mesh, P("x")))
    assert "leave out the collectives" in lab.simulate(total, np.ones((8, 8))).summary().basis


def on_ring(body, count=16):
    mesh = lab.Topology("v5e:4x16").mesh({"y": 64 // count, "x": count})
    return jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)


def test_an_all_to_all_takes_the_shortest_way_round():
    x = bf16(16 * 4096, 4096)
    exchanged = seconds(on_ring(lambda x: lax.all_to_all(x, "x", 0, 0, tiled=True)), x)
    gathered = seconds(on_ring(lambda x: lax.all_gather(x, "x", tiled=True)), x)
    assert exchanged / gathered == pytest.approx(2 / 7.5, rel=0.1)


def test_a_ragged_all_to_all_costs_what_its_sizes_send():
    def body(x, sizes):
        starts = jnp.arange(16) * 256
        return lax.ragged_all_to_all(x, x, starts, sizes, starts, sizes, axis_name="x")

    x = bf16(16 * 4096, 4096)
    few, full = (seconds(on_ring(body), x, np.full(256, rows, np.int32)) for rows in (8, 256))
    plain = seconds(on_ring(lambda x: lax.all_to_all(x, "x", 0, 0, tiled=True)), x)
    assert few < full / 4 and full == pytest.approx(plain, rel=0.02)


def test_gathers_and_updates_move_only_their_rows():
    table, row = bf16(2**18, 4096), bf16(1, 4096)

    def update(table, row):
        return lax.dynamic_update_slice(table, row, (5, 0))

    def scatter(table, row):
        return table.at[jnp.array([5])].set(row)

    assert seconds(lambda t, i: t[i], table, shaped(8, dtype=jnp.int32)) < 1e-5
    whole = seconds(lambda table: table + 1, table)
    for fn in (update, scatter):
        assert seconds(jax.jit(fn, donate_argnums=0), table, row) < 1e-5
        assert seconds(fn, table, row) == pytest.approx(whole, rel=0.01)


@pytest.mark.parametrize("chip", ["v5e", "v5p", "tpu7x"])
@pytest.mark.parametrize(("rows", "bound"), [(8, "memory"), (8192, "compute")])
def test_what_bounds_a_matmul(rows, bound, chip):
    run = lab.estimate(
        jnp.matmul, bf16(rows, 8192), bf16(8192, 8192), topology=chip, compiler=False
    )
    assert run.summary().bound == bound and 0 < run.summary().hbm_fraction < 0.9
