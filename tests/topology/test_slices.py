import dataclasses
import itertools
import pickle

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

from pallas_lab import PallasLabError, Topology
from pallas_lab.topology import resolve, tpu_slice
from pallas_lab.tpu_presence import has_tpu


@pytest.mark.parametrize(
    ("given", "name", "devices"),
    [
        ("v5litepod-8", "v5e:2x4", 8),
        ("v5litepod-1", "v5e:1x1", 1),
        ("v6e-256", "v6e:16x16", 256),
        ("v4-8", "v4:2x2x1", 4),
        ("v5p-128", "v5p:4x4x4", 64),
        ("v5p-512", "v5p:4x8x8", 256),
        ("tpu7x-8", "tpu7x:2x2x1", 8),
        ("V6E", "v6e:2x2", 4),
    ],
)
def test_names(given, name, devices):
    topology = Topology(given)
    assert (topology.name, len(topology.devices)) == (name, devices)
    assert {topology} == {Topology(name)}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("v9:2x2", "Unknown topology"),
        ("", "Unknown topology"),
        (8, "Unknown topology"),
        ("v5e:2x2x2", "2 axes"),
        ("v5p:2x2", "3 axes"),
        ("v5e:0x2", "at least one"),
        ("v5e:3x3", "even"),
        ("v5e:32x32", "256 chips"),
        ("v5e:2x32", "at most 16"),
        ("v5litepod-7", "sizes 1, 4, 8"),
        ("v4-0", "sizes"),
    ],
)
def test_bad_names_say_why(name, cause):
    with pytest.raises(PallasLabError, match=cause):
        Topology(name)


@pytest.mark.parametrize("count", [0, -1, 1.5, True, 10**9])
def test_bad_slice_counts(count):
    with pytest.raises(PallasLabError, match="slices must be"):
        Topology("v5e", slices=count)


def test_pickles_by_value():
    topology = Topology("v5e:2x2", slices=2)
    assert pickle.loads(pickle.dumps(topology)) == topology != Topology("v5e:2x2")
    assert pickle.loads(pickle.dumps(topology.devices[5])) == topology.devices[5]


@pytest.mark.parametrize(
    ("name", "wraps", "links"),
    [
        ("v5e:2x4", (False, False), 20),
        ("v5e:8x16", (False, True), 2 * (7 * 16 + 8 * 16)),
        ("v5p:2x2x4", (False,) * 3, 2 * (8 + 8 + 12)),
        ("v4:4x4x4", (True,) * 3, 6 * 64),
    ],
)
def test_routes_are_shortest_paths_in_dimension_order(name, wraps, links):
    topology = Topology(name)
    assert (topology.wraparound, len(set(topology.links))) == (wraps, links)
    count = len(topology.chips)
    hops = np.where(np.eye(count), 0, np.inf)
    hops[tuple(np.transpose(topology.links))] = 1
    for via in range(count):
        hops = np.minimum(hops, hops[:, [via]] + hops[[via]])
    coords = np.array([chip.coords for chip in topology.chips])
    for start, end in itertools.product(range(0, count, 3), range(count)):
        path = [topology.links[n] for n in topology.route(start, end)]
        assert len(path) == hops[start, end]
        assert [start, *(b for _, b in path)] == [*(a for a, _ in path), end]
        axes = [np.flatnonzero(coords[a] != coords[b]).item() for a, b in path]
        assert axes == sorted(axes)


def test_no_route_leaves_a_slice():
    topology = Topology("v5e:2x2", slices=2)
    assert [topology.links[n] for n in topology.route(4, 7)] == [(4, 5), (5, 7)]
    with pytest.raises(PallasLabError, match="different slices"):
        topology.route(0, 4)
    with pytest.raises(PallasLabError, match="chips 0 to 7"):
        topology.route(0, -1)


@pytest.mark.parametrize("name", ["v5e:4x4", "v5p:2x2x4", "tpu7x:2x2x2", "v6e:2x4", "v4:2x2x2"])
def test_every_mesh_size_fits(name):
    topology = Topology(name)
    for rows, columns in itertools.product(range(1, 17), repeat=2):
        if rows * columns <= len(topology.devices):
            mesh = topology.mesh({"a": rows, "b": columns})
            assert mesh.devices.shape == (rows, columns)
            assert len(set(mesh.devices.flat)) == rows * columns


def test_mesh_options():
    topology = Topology("v5e:2x2")
    assert topology.mesh({"x": 4}).axis_types == (AxisType.Auto,)
    mesh = topology.mesh({"x": 2}, devices=[3, topology.devices[1]], axis_types=AxisType.Explicit)
    assert (mesh.device_ids.tolist(), mesh.axis_types) == ([3, 1], (AxisType.Explicit,))


def test_leading_axes_cross_slices():
    mesh = Topology("v5e:2x2", slices=2).mesh({"data": 2, "model": 4})
    assert [{device.slice_index for device in row} for row in mesh.devices] == [{0}, {1}]


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ({"x": 16}, {}, "needs 16 devices"),
        ({"x": 6}, {}, "whole slices"),
        ({"x": 0}, {}, "1 or more"),
        ((4,), {}, "maps axis names"),
        ({"x": 2}, {"devices": [0, 0]}, "2 different devices"),
        ({"x": 2}, {"devices": [0, 9]}, "no place"),
        ({"x": 2}, {"axis_types": "auto"}, "AxisType"),
    ],
)
def test_bad_meshes_say_why(shape, options, cause):
    with pytest.raises(PallasLabError, match=cause):
        Topology("v5e:2x2", slices=2).mesh(shape, **options)


def test_running_on_stand_ins_says_what_to_do():
    mesh = Topology("v5e:2x2").mesh({"x": 4})
    fn = jax.shard_map(lambda x: x + 1, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    with pytest.raises(PallasLabError, match=r"lab\.simulate"):
        jax.jit(fn)(np.ones(4))


def test_resolve():
    v6e = Topology("v6e:2x4")
    stand_ins = list(v6e.mesh({"x": 2}).devices.flat)
    assert resolve(None, stand_ins) == resolve("v6e-8", stand_ins) == v6e
    assert resolve(None).name == "v5e:1x1"
    assert resolve(None, jax.devices()[:3]).name == "v5e:2x2"
    assert v6e.positions(jax.devices()[2:4]) == [2, 3]
    with pytest.raises(PallasLabError, match="made for"):
        resolve("v5e:2x4", stand_ins)
    with pytest.raises(PallasLabError, match="needs 8 devices"):
        resolve("v5e:2x2", jax.devices())


def test_tpus_are_found_on_the_pci_bus(tmp_path):
    for name, device in (("0000:00:03.0", "0x0042"), ("0000:00:04.0", "0x0063")):
        assert not has_tpu(tmp_path)
        (tmp_path / name).mkdir()
        (tmp_path / name / "vendor").write_text("0x1ae0\n")
        (tmp_path / name / "device").write_text(f"{device}\n")
    assert has_tpu(tmp_path)


@pytest.mark.parametrize(("present", "cause"), [(False, "No TPU"), (True, "not using it")])
def test_attached_says_what_is_missing(monkeypatch, present, cause):
    monkeypatch.setattr(tpu_slice, "has_tpu", lambda: present)
    with pytest.raises(PallasLabError, match=cause):
        Topology.attached()


@dataclasses.dataclass(frozen=True)
class MockTpu:
    id: int
    coords: tuple
    core_on_chip: int
    device_kind = "TPU7x"
    platform = "tpu"
    process_index = 0
    num_cores = 1


def test_attached_meshes_hold_the_real_devices(monkeypatch):
    named = Topology("tpu7x:2x2x1")
    real = [MockTpu(100 - d.id, d.coords, d.core_on_chip) for d in named.devices]
    monkeypatch.setattr(tpu_slice, "has_tpu", lambda: True)
    monkeypatch.setattr(jax, "devices", lambda: real[::-1])
    attached = Topology.attached()
    assert attached.is_attached and attached.name == named.name
    mesh = attached.mesh({"x": 8})
    assert isinstance(mesh, Mesh) and set(mesh.devices.flat) == set(real)
    order = named.mesh({"x": 8}).device_ids.tolist()
    assert attached.positions(list(mesh.devices.flat)) == order
    assert named.positions(list(mesh.devices.flat)) == order
    assert resolve(None, real) == attached
