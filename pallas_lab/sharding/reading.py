"""From the ways in which a caller can name an array and its sharding to a `Placement`."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.partitioning.jax_shardings import devices_in_order, hlo_text
from pallas_lab.sharding import hlo
from pallas_lab.sharding.assignment import Assignment, from_spec
from pallas_lab.sharding.placement import Placement
from pallas_lab.topology import Topology, resolve

MEMORY_KINDS = ("device", "pinned_host", "unpinned_host")
_MOST_ELEMENTS = 1 << 53  # The views count in doubles.
_MOST_DIMENSIONS = 32


def array_type(array: Any, dtype: Any) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and dtype of an array or a shape. A random key counts as its words."""
    if hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        words = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), array.dtype))
        return (*array.shape, *words.shape), np.dtype(words.dtype)
    try:
        shape = tuple(map(operator.index, getattr(array, "shape", array)))
    except TypeError:
        raise PallasLabError(
            f"Pass an array, or a shape such as (1024, 512), not {array!r:.80}."
        ) from None
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > _MOST_ELEMENTS:
        raise PallasLabError(f"A shape has no negative size and at most 2**53 elements: {shape}.")
    if len(shape) > _MOST_DIMENSIONS:
        raise PallasLabError(f"A shape has at most {_MOST_DIMENSIONS} dimensions.")
    asked = getattr(array, "dtype", np.float32) if dtype is None else dtype
    try:
        kind = np.dtype(asked)
    except (TypeError, ValueError):
        kind = np.dtype(object)
    if not kind.name.startswith(("bool", "int", "uint", "float", "bfloat", "complex")):
        raise PallasLabError(f"{asked!r} is no dtype of a JAX array.")
    return shape, jax.dtypes.canonicalize_dtype(kind) if isinstance(array, np.ndarray) else kind


def sharding_of(array: Any) -> Any:
    """The array's sharding, with its layout if that says how it lies on a TPU."""
    if isinstance(array, Placement):
        return array
    sharding = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
    if sharding is None:
        raise PallasLabError(
            "This has no sharding of its own. Give one, as in "
            "lab.placement((1024, 512), P('x', None), mesh)."
        )
    if isinstance(array, jax.Array) and (
        array.is_deleted() or next(iter(sharding.device_set)).platform != "tpu"
    ):
        return sharding
    return getattr(array, "format", sharding)


@dataclasses.dataclass(frozen=True)
class Request:
    """A sharding whose devices have no place on a topology yet.

    Attributes:
      devices: JAX devices, or None to leave their choice to the topology.
    """

    assignment: Assignment
    devices: Sequence[Any] | None
    memory_kind: str = "device"
    layout: Layout | None = None

    def place(self, shape: tuple[int, ...], dtype: np.dtype, topology: Topology) -> Placement:
        if self.devices is not None:
            ids = topology.positions(self.devices)
        elif self.assignment.axes:
            ids = topology.positions(list(topology.mesh(dict(self.assignment.axes)).devices.flat))
        elif self.assignment.hlo == "{replicated}":
            everywhere = hlo.parse("{replicated}", len(shape), len(topology.devices))
            request = dataclasses.replace(self, assignment=everywhere, devices=topology.devices)
            return request.place(shape, dtype, topology)
        else:
            ids = topology.positions(topology.devices[: len(self.assignment.tiles)])
        placed = Placement(
            shape, dtype, topology, tuple(ids), self.assignment, self.memory_kind, self.layout
        )
        _ = placed.layout  # A wrong layout is refused now, not on display.
        return placed


def read(sharding: Any, rank: int, mesh: Any = None, memory_kind: str | None = None) -> Request:
    if mesh is not None and not isinstance(mesh, Mesh | AbstractMesh):
        raise PallasLabError(f"mesh takes a jax.sharding.Mesh, not {mesh!r:.80}.")
    if memory_kind is not None and memory_kind not in MEMORY_KINDS:
        raise PallasLabError(f"memory_kind is {' or '.join(MEMORY_KINDS)}, not {memory_kind!r}.")
    request = _read(sharding, rank, mesh)
    if len(request.assignment.grid) != rank:
        raise PallasLabError(f"The placement is not of an array with {rank} dimensions.")
    return dataclasses.replace(request, memory_kind=memory_kind or request.memory_kind)


def _read(sharding: Any, rank: int, mesh: Any) -> Request:
    if isinstance(sharding, Placement):
        devices = [sharding.topology.devices[n] for n in sharding.device_ids]
        return Request(sharding.assignment, devices, sharding.memory_kind, sharding.asked_layout)
    if isinstance(sharding, Format):
        layout = sharding.layout if isinstance(sharding.layout, Layout) else None
        return dataclasses.replace(_read(sharding.sharding, rank, mesh), layout=layout)
    if isinstance(sharding, jax.Device):
        return Request(hlo.parse("{replicated}", rank, 1), [sharding])
    if isinstance(sharding, NamedSharding):
        concrete = mesh if isinstance(sharding.mesh, AbstractMesh) and mesh else sharding.mesh
        request = _read(sharding.spec, rank, concrete)
        return dataclasses.replace(request, memory_kind=sharding.memory_kind or "device")
    if isinstance(sharding, Sharding):
        devices = devices_in_order(sharding)
        assignment = hlo.parse(hlo_text(sharding, rank), rank, len(devices))
        return Request(assignment, devices, sharding.memory_kind or "device")
    on_mesh = list(mesh.devices.flat) if isinstance(mesh, Mesh) and not mesh.empty else None
    if isinstance(sharding, PartitionSpec):
        if mesh is None or mesh.empty:
            raise PallasLabError("A PartitionSpec needs a mesh. Pass one as mesh=.")
        return Request(from_spec(sharding, tuple(mesh.shape.items()), rank), on_mesh)
    if isinstance(sharding, str) or type(sharding).__name__ == "HloSharding":
        assignment = hlo.parse(str(sharding), rank, len(on_mesh) if on_mesh else None)
        if on_mesh and len(assignment.tiles) > len(on_mesh):
            raise PallasLabError(
                f"The sharding needs {len(assignment.tiles)} devices, but the mesh has "
                f"{len(on_mesh)}."
            )
        return Request(assignment, on_mesh and on_mesh[: len(assignment.tiles)])
    raise PallasLabError(
        "A sharding is a PartitionSpec, a JAX Sharding or Format, a placement, or HLO text, "
        f"not {sharding!r:.80}."
    )


def topology_for(requests: Sequence[Request], given: Topology | str | None) -> Topology:
    """One topology that holds them all."""
    devices = list(dict.fromkeys(d for request in requests for d in request.devices or ()))
    count = max(len(request.assignment.tiles) for request in requests)
    if given is None and not devices:
        return Topology.smallest(count)
    topology = resolve(given, devices[:1] if hasattr(devices and devices[0], "chip") else devices)
    topology.check_fits(count)
    return topology
