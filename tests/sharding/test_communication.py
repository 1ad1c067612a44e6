import collections
import math
import random
import re
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P, lax

import pallas_lab as lab
from pallas_lab.sharding.hlo_collectives import groups_in
from pallas_lab.timing.collective_costs import CollectiveCosts
from tests.compiler.samples import line_of

MESH = lab.Topology("v5e:2x4").mesh({"x": 2, "y": 4})
KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"


def sharded(shape, *spec, mesh=MESH, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))


def rows(shardings, *columns):
    return list(shardings.collectives[list(columns)].itertuples(index=False, name=None))


def mlp(x, up, down):
    hidden = jax.nn.relu(x @ up)
    return hidden @ down


def test_a_tensor_parallel_mlp_has_one_all_reduce():
    weights = sharded((1024, 4096), None, "y"), sharded((4096, 1024), "y")
    found = lab.shardings(mlp, sharded((512, 1024), "x"), *weights)
    assert rows(found, "kind", "axes", "size_bytes", "file", "line") == [
        ("all-reduce", ("y",), 256 * 1024 * 2, __file__, line_of(mlp, "@ down"))
    ]
    assert found.collectives.estimated_seconds[0] > 256 * 1024 * 2 / 100e9
    assert "1 collective" in repr(found) and "A TPU may fuse them differently" in repr(found)


def test_fsdp_gathers_both_weights_on_their_lines():
    weights = sharded((1024, 4096), "y"), sharded((4096, 1024), "y")
    found = lab.shardings(mlp, sharded((8192, 1024), "y"), *weights)
    assert rows(found, "kind", "size_bytes", "line") == [
        ("all-gather", 8 * 2**20, line_of(mlp, text)) for text in ("@ up", "@ down")
    ]


def test_no_traffic_is_said_and_jits_own_shardings_count():
    assert "nothing moves" in repr(lab.shardings(jnp.tanh, sharded((8, 8), "x")))
    total = jax.jit(jnp.sum, in_shardings=NamedSharding(MESH, P("y")))
    found = lab.shardings(total, jax.ShapeDtypeStruct((8,), np.float32))
    assert rows(found, "kind", "axes") == [("all-reduce", ("y",))]


def test_those_in_shard_map_and_in_loops():
    def body(v):
        def step(_, v):
            return lax.ppermute(v, "y", [(n, (n + 1) % 4) for n in range(4)])

        return lax.psum(lax.fori_loop(0, 3, step, v), "x")

    fn = jax.shard_map(body, mesh=MESH, in_specs=P("x", "y"), out_specs=P(None, "y"))
    found = lab.shardings(fn, sharded((16, 512), "x", "y"))
    assert rows(found, "kind", "axes", "size_bytes", "count", "line") == [
        ("collective-permute", ("y",), 2048, 3, line_of(body, "ppermute")),
        ("all-reduce", ("x",), 2048, 1, line_of(body, "psum")),
    ]


def test_the_remote_copies_of_a_kernel():
    def gather(v):
        return lab.examples.all_gather(v, "y")

    fn = jax.shard_map(gather, mesh=MESH, in_specs=P("y"), out_specs=P(), check_vma=False)
    found = lab.shardings(fn, sharded((64, 128), "y"))
    assert set(rows(found, "kind", "axes", "size_bytes")) == {("remote-copy", ("y",), 4096)}
    assert found.collectives["count"].sum() == 3 and found.collectives.estimated_seconds.min() > 0
    assert len(found.communication[0].groups) == 8


def random_case(rng, mesh):
    def spec():
        homes = [rng.choice([0, 1, None]) for _ in "xy"]
        names = rng.sample(["x", "y"], 2)
        return [
            tuple(n for n, h in zip(names, homes, strict=True) if h == d) or None for d in (0, 1)
        ]

    axis = rng.randrange(2)
    operation = rng.choice(
        [
            jnp.matmul,
            lambda a, b: (a @ b).sum(axis, keepdims=True) + a,
            lambda a, b: a.max(axis) * b,
        ]
    )
    fn = jax.jit(operation, out_shardings=NamedSharding(mesh, P(*spec())))
    return fn, [sharded((64, 64), *spec(), mesh=mesh, dtype=np.float32) for _ in range(2)]


@pytest.mark.parametrize("seed", range(20))
def test_they_are_those_of_the_program_for_real_devices(seed):
    mesh = jax.make_mesh((2, 4), ("x", "y"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    fn, args = random_case(random.Random(seed), mesh)
    real, ours = collections.Counter(), collections.Counter()
    text = fn.lower(*args).compile().as_text()
    for types, kind, rest in re.findall(rf" = (.*?) ({KINDS})\((.*)", text):
        shapes = re.findall(r"f32\[([\d,]*)\]", types)
        groups = frozenset(map(frozenset, groups_in(rest, 8)))
        places = [np.unravel_index(sorted(group), (2, 4)) for group in groups]
        axes = tuple(a for n, a in enumerate("xy") if any(np.ptp(p[n]) for p in places))
        real[kind, axes] += sum(
            4 * math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes
        )
    for kind, axes, size_bytes in rows(lab.shardings(fn, *args), "kind", "axes", "size_bytes"):
        ours[kind, axes] += size_bytes
    assert ours == real


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("{{0,2},{1,3}}, x={1}", [[0, 2], [1, 3]]),
        ("{}", [[0, 1, 2, 3]]),
        ("[2,2]<=[4]", [[0, 1], [2, 3]]),
        ("[2,2]<=[2,2]T(1,0)", [[0, 2], [1, 3]]),
        ("mesh['a'=2,'b'=2] {'a'}, dimensions={0}", [[0, 2], [1, 3]]),
        ("mesh['a'=4] {'a':(2)2}", [[0, 1], [2, 3]]),
        ("mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {'a'}", [[0, 1], [2, 3]]),
    ],
)
def test_each_notation_for_groups(text, groups):
    assert groups_in(f"replica_groups={text}", 4) == groups


def test_a_mistyped_spec_has_none_of_our_frames():
    def constrained(x):
        return lax.with_sharding_constraint(x, P("z"))

    for call in (
        lambda: lab.placement((8, 8), P("z"), MESH),
        lambda: lab.reshard_plan((8, 8), P(), P("z"), mesh=MESH),
        lambda: lab.shardings(constrained, sharded((8, 8), "x")),
    ):
        with pytest.raises((lab.PallasLabError, ValueError), match="z") as raised:
            call()
        frames = traceback.extract_tb(raised.tb)
        assert [frame.name for frame in frames if frame.filename != __file__] == ["brief"]


def test_the_links_of_a_group_join_parts_that_are_not_neighbours():
    topology = lab.Topology("v5e:2x4")
    links = CollectiveCosts(topology).links_of_groups([(0, 2, 7, 5)])
    reached = {0}
    for _ in range(8):
        reached |= {b for a, b in (topology.links[n] for n in links) if a in reached}
    assert {2, 5, 7} <= reached
    assert len(CollectiveCosts(topology).links_of_groups([(0, 2), (5, 7)])) == 4
