"""libtpu describes any slice with no hardware, and JAX lays meshes on its description."""

import numpy as np
import pytest

from pallas_lab import Topology
from pallas_lab.compiler import service, worker_process

pytestmark = pytest.mark.libtpu

FIELDS = ("id", "coords", "core_on_chip", "process_index", "device_kind", "num_cores")


@pytest.mark.parametrize(
    ("name", "meshes"),
    [
        ("v4:2x2x1", [(4,), (2, 2), (2,)]),
        ("v4:2x2x4", [(16,), (4, 4), (2, 8), (4,)]),
        ("v5e:1x1", [(1,)]),
        ("v5e:2x2", [(4,), (2, 2)]),
        ("v5e:2x4", [(8,), (2, 4), (4, 2), (4,)]),
        ("v5e:4x4", [(16,), (4, 4), (2, 8), (8,), (4,)]),
        ("v5e:8x16", [(128,), (8, 16), (4, 32)]),
        ("v5p:2x2x2", [(8,), (2, 4)]),
        ("v5p:4x4x4", [(64,), (4, 16), (4, 4, 4)]),
        ("v6e:2x4", [(8,), (2, 4)]),
        ("v6e:4x8", [(32,), (4, 8), (8, 4)]),
        ("tpu7x:2x2x1", [(8,), (4, 2), (2,)]),
        ("tpu7x:2x4x4", [(64,), (32, 2), (4, 16)]),
    ],
)
def test_devices_and_meshes_match(name, meshes):
    topology = Topology(name)
    request = {"job": "describe", "target": worker_process.target_of(topology), "meshes": meshes}
    with service.worker.ask(request, timeout_seconds=300) as reply:
        assert "failure" not in reply.answer, reply.answer
    ours = [{field: getattr(device, field) for field in FIELDS} for device in topology.devices]
    theirs = sorted(reply.answer["devices"], key=lambda device: device["id"])
    assert ours == [device | {"coords": tuple(device["coords"])} for device in theirs]
    for sizes, ids in zip(meshes, reply.answer["meshes"], strict=True):
        mesh = topology.mesh(dict(zip("abc", sizes, strict=False)))
        np.testing.assert_array_equal(mesh.device_ids, ids)
