"""`lab.placement`, `lab.shardings` and `lab.reshard_plan`."""

from collections.abc import Callable
from typing import Any

from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from pallas_lab.frontend.tracing.tracer import ambient_mesh, trace
from pallas_lab.sharding.function_shardings import Shardings
from pallas_lab.sharding.placement import Placement
from pallas_lab.sharding.reading import array_type, read, sharding_of, topology_for
from pallas_lab.sharding.resharding import ReshardPlan
from pallas_lab.topology import Topology


def _placed(
    array: Any, given: list[Any], mesh: Any, dtype: Any, memory_kind: str | None, topology: Any
) -> list[Placement]:
    shape, kind = array_type(array, dtype)
    given = [sharding_of(array) if sharding is None else sharding for sharding in given]
    if mesh is None and any(isinstance(sharding, PartitionSpec) for sharding in given):
        own = [getattr(one, "sharding", one) for one in (*given, array)]
        mesh = next((one.mesh for one in own if isinstance(one, NamedSharding)), ambient_mesh())
    requests = [read(sharding, len(shape), mesh, memory_kind) for sharding in given]
    chips = topology_for(requests, topology)
    placements = [request.place(shape, kind, chips) for request in requests]
    return [
        placed if isinstance(sharding, str | Placement) else placed.evenly_cut()
        for placed, sharding in zip(placements, given, strict=True)
    ]


def placement(
    array: Any,
    sharding: Any = None,
    mesh: Mesh | AbstractMesh | None = None,
    *,
    dtype: Any = None,
    memory_kind: str | None = None,
    topology: Topology | str | None = None,
) -> Placement:
    """Which devices hold which tiles of an array. No array data is read.

    Args:
      array: An array, a `jax.ShapeDtypeStruct` or a shape.
      sharding: A `PartitionSpec`, a JAX `Sharding` or `Format`, or the text of an HLO sharding.
        By default the array's own.
      mesh: For a `PartitionSpec`. It also gives the order of an HLO sharding's devices.
      dtype: By default the array's, or float32.
      memory_kind: `device`, `pinned_host` or `unpinned_host`. By default the sharding's.
      topology: By default the mesh's, or the smallest v5e slice that fits.
    """
    return _placed(array, [sharding], mesh, dtype, memory_kind, topology)[0]


def reshard_plan(
    array: Any,
    source: Any,
    target: Any,
    *,
    mesh: Mesh | AbstractMesh | None = None,
    dtype: Any = None,
    topology: Topology | str | None = None,
) -> ReshardPlan:
    """What a `jax.device_put` from one sharding to another has to move. Nothing is moved.

    Args:
      array: An array, a `jax.ShapeDtypeStruct` or a shape.
      source: Any sharding that `placement` takes, or a placement. None is the array's own.
      target: The same, for where it goes.
      mesh: As for `placement`.
      dtype: As for `placement`.
      topology: As for `placement`.
    """
    return ReshardPlan(*_placed(array, [source, target], mesh, dtype, None, topology))


def shardings(
    fn: Callable[..., Any], *args: Any, topology: Topology | str | None = None
) -> Shardings:
    """The sharding of each input, intermediate and output of `fn(*args)`, which is not run.

    Args:
      fn: Any function that JAX can trace.
      *args: Arrays or `jax.ShapeDtypeStruct`s, sharded or not.
      topology: As for `placement`.
    """
    return Shardings(trace(fn, args, topology), fn, topology)
