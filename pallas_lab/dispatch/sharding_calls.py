"""`lab.placement`, `lab.shardings` and `lab.reshard_plan`."""

import functools
import traceback
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from pallas_lab.dispatch.simulation import Options, execute
from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.tracing.sources import is_authors
from pallas_lab.frontend.tracing.tracer import Traced, ambient_mesh, trace
from pallas_lab.sharding.function_shardings import Shardings
from pallas_lab.sharding.placement import Placement
from pallas_lab.sharding.reading import array_type, read, sharding_of, topology_for
from pallas_lab.sharding.resharding import ReshardPlan
from pallas_lab.topology import Topology

if TYPE_CHECKING:
    import pandas as pd

_MOST_EVENTS = 1_000_000
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _without_our_frames(call: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A mistyped spec is the caller's slip, and its traceback keeps only the caller's lines."""

    @functools.wraps(call)
    def brief(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        __tracebackhide__ = True
        try:
            return call(*args, **options)
        except Exception as error:
            stack = list(traceback.walk_tb(error.__traceback__))
            theirs = [
                (frame, line) for frame, line in stack if is_authors(frame.f_code.co_filename)
            ]
            if not theirs and not isinstance(error, PallasLabError):
                raise
            kept = None
            for frame, line in reversed(theirs):
                kept = types.TracebackType(kept, frame, frame.f_lasti, line)
            raise error.with_traceback(kept) from None

    return brief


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


@_without_our_frames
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


@_without_our_frames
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


@_without_our_frames
def shardings(
    fn: Callable[..., Any], *args: Any, topology: Topology | str | None = None
) -> Shardings:
    """The sharding of each input, intermediate and output of `fn(*args)`, and its collectives.

    No value is computed.

    Args:
      fn: Any function that JAX can trace.
      *args: Arrays or `jax.ShapeDtypeStruct`s, sharded or not.
      topology: As for `placement`.
    """
    traced = trace(fn, args, topology)
    return Shardings(traced, fn, topology, functools.partial(_remote_copies, traced))


def _remote_copies(traced: Traced) -> "pd.DataFrame":
    """Which devices a kernel copies between depends on indices, so it is run on its shapes."""
    import pandas as pd

    run = execute(traced, Options(max_events=_MOST_EVENTS), arithmetic=False, accesses=False)
    if run.estimated_seconds is None or run.trace is None:
        raise PallasLabError(str(run.findings[0]).partition("\n")[0])
    dmas, catalog = run.trace._table("dmas"), run.trace._catalog
    devices = np.array([lane["device"] for lane in catalog["lanes"]])
    frames = [
        next(((catalog["files"][file]["path"], line) for file, line in site["frames"]), None)
        for site in catalog["sites"]
    ]
    table = pd.DataFrame(
        {
            "source": devices[dmas["lane"]],
            "target": devices[dmas["peer"]],
            "frame": [frames[site] for site in dmas["site"]],
            "size_bytes": dmas["size_bytes"],
            "seconds": (dmas["end_ns"] - dmas["start_ns"]) * 1e-9,
        }
    )
    return table[table["source"] != table["target"]]
