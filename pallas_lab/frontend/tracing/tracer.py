"""Traces a function for a TPU that need not be there."""

import contextlib
import dataclasses
import functools
import inspect
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import cachetools
import jax
import numpy as np
from jax.sharding import AbstractDevice, AbstractMesh, Mesh

from pallas_lab.call_stack import with_room
from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.jaxprs import KERNEL_CALLS, equations
from pallas_lab.frontend.private_jax import (
    jax_config,
    jax_core,
    jax_mesh,
    source_info_util,
    xla_client,
)
from pallas_lab.frontend.tracing import sparsecore_info  # noqa: F401  (its patch)
from pallas_lab.frontend.tracing.chip_identity import as_chip
from pallas_lab.frontend.tracing.content import Content, content_of
from pallas_lab.frontend.tracing.editions import tracing_afresh
from pallas_lab.frontend.tracing.hidden_kernels import with_kernels_revealed
from pallas_lab.frontend.tracing.jit_options import collected_options
from pallas_lab.frontend.tracing.ref_names import noting_names
from pallas_lab.topology import Topology, resolve

_PLACEMENTS = "in_shardings", "out_shardings", "sharding", "devices"
_THREAD_COUNT = "PJRT_NPROC"  # XLA has no other way to size a client's pool of threads.
_traces = cachetools.LRUCache[Hashable, tuple[Content, "Traced"]](32)
_changing_traces = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Traced:
    """A function, traced for one set of argument types.

    Attributes:
      closed_jaxpr: Takes and returns flat lists.
      topology: The slice that it was traced for.
      mesh: The function's mesh, or None on one device.
      args: The flat arguments: arrays, Python scalars or `jax.ShapeDtypeStruct`s.
      arg_names: One for each flat argument.
      out_tree: Rebuilds the result from the flat outputs.
      name: The function's name.
      derived: What later stages made of this trace. Traces with the same content share it.
      compiler_options: Those that the function gives to `jax.jit`.
    """

    closed_jaxpr: Any
    topology: Topology
    mesh: Mesh | AbstractMesh | None
    args: tuple[Any, ...]
    arg_names: tuple[str, ...]
    out_tree: Any
    name: str
    derived: dict[Hashable, Any]
    compiler_options: dict[str, Any]
    x64: bool = dataclasses.field(default_factory=lambda: jax.enable_x64.value)

    def value_settings(self) -> contextlib.AbstractContextManager[Any]:
        """Those under which it was traced, for running it later or in another thread."""
        return jax.enable_x64(self.x64)


def _chip_only(topology: Topology) -> AbstractMesh:
    chip = topology.generation
    device = AbstractDevice(chip.device_kind, chip.cores_per_device, "tpu")
    return AbstractMesh((), (), abstract_device=device)


@contextlib.contextmanager
def no_mesh() -> Iterator[None]:
    """Sets aside the meshes of the caller."""
    home: Any = jax_mesh if hasattr(jax_mesh, "device_context") else jax_config  # 0.12, 0.10
    concrete = home.device_context.swap_local(jax_mesh.empty_concrete_mesh)
    abstract = home.abstract_mesh_context_manager.swap_local(jax_mesh.empty_abstract_mesh)
    try:
        yield
    finally:
        home.abstract_mesh_context_manager.set_local(abstract)
        home.device_context.set_local(concrete)


@functools.cache
def own_cpu(*, one_thread: bool) -> Any:
    """A device of a client of our own, which is free while the author's program waits for us."""
    before = os.environ.get(_THREAD_COUNT)
    if one_thread:
        os.environ[_THREAD_COUNT] = "1"
    try:
        client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    finally:
        os.environ.pop(_THREAD_COUNT, None)
        os.environ.update({} if before is None else {_THREAD_COUNT: before})
    return client.local_devices()[0]


@contextlib.contextmanager
def usual_rules() -> Iterator[None]:
    """The strict settings of a test suite are for its code, not for the simulator's own."""
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
    ):
        yield


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Computes on the CPU at once, whatever the caller is tracing or has set."""
    with (
        no_mesh(),
        jax_core.eval_context(),
        jax.default_device(own_cpu(one_thread=False)),
        usual_rules(),
    ):
        yield


@contextlib.contextmanager
def _own_tracebacks() -> Iterator[None]:
    """While JAX lowers or evaluates an equation, it gives that one's traceback to all new ones."""
    held = source_info_util._source_info_context
    outer, held.context = held.context, source_info_util.new_source_info()
    try:
        yield
    finally:
        held.context = outer


@contextlib.contextmanager
def tracing_context(topology: Topology, mesh: Mesh | AbstractMesh | None) -> Iterator[None]:
    """Names the chip to JAX, and makes `mesh` the current one.

    The author's functions are traced afresh, those that only a primitive's rules call included.
    """
    abstract = _chip_only(topology) if mesh is None else mesh.abstract_mesh
    with (
        no_mesh(),
        _own_tracebacks(),
        as_chip(topology),
        jax.sharding.use_abstract_mesh(abstract),
        tracing_afresh(topology.generation.name),
    ):
        yield


def ambient_mesh() -> Mesh | AbstractMesh | None:
    """The mesh of `jax.set_mesh` or `use_abstract_mesh`, if any."""
    for mesh in (jax_mesh.get_concrete_mesh(), jax_mesh.get_abstract_mesh()):
        if mesh is not None and not mesh.empty:
            return mesh
    return None


def _arg_names(fn: Callable[..., Any], args: Sequence[Any]) -> tuple[str, ...]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return tuple(
        (named[n] if n < len(named) else f"args[{n}]") + jax.tree_util.keystr(path)
        for n, arg in enumerate(args)
        for path, _ in jax.tree.leaves_with_path(arg)
    )


def _check_type(leaf: Any, name: str) -> None:
    if isinstance(leaf, jax.core.Tracer):
        raise PallasLabError(
            f"Argument {name} is being traced. Call Pallas Lab outside jax.jit and jax.grad, "
            "or put the existing code inside `with lab.simulating(...)`."
        )
    try:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            jax.typeof(leaf)
    except TypeError:
        raise PallasLabError(
            f"Argument {name} is a {type(leaf).__name__}, not an array or a number. "
            "Bind other arguments with functools.partial."
        ) from None


def _without_values(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)
    return leaf


def _devices(mesh: Mesh | AbstractMesh | None) -> list[Any]:
    return list(mesh.devices.flat) if isinstance(mesh, Mesh) else []


def _topology_for(given: Topology | str | None, mesh: Mesh | AbstractMesh | None) -> Topology:
    if not isinstance(mesh, AbstractMesh):
        return resolve(given, _devices(mesh))
    topology = Topology.smallest(mesh.size) if given is None else resolve(given)
    if mesh.size > len(topology.devices):
        raise PallasLabError(
            f"The mesh has {mesh.size} devices, but {topology.name} has {len(topology.devices)}. "
            "Pass a larger topology=."
        )
    return topology


def _widest_mesh(known: Any, closed_jaxpr: Any) -> Mesh | AbstractMesh | None:
    meshes = [known] if known is not None else []
    for equation in equations(closed_jaxpr.jaxpr, in_kernels=False):
        if equation.primitive.name == "shard_map":
            meshes.append(equation.params["mesh"])
        for stated in filter(None, map(equation.params.get, _PLACEMENTS)):
            for one in stated if isinstance(stated, tuple) else (stated,):
                is_named = isinstance(one, jax.sharding.NamedSharding)
                meshes += [one.mesh] if is_named and isinstance(one.mesh, Mesh) else []
    return max(meshes, key=lambda mesh: (isinstance(mesh, Mesh), mesh.size), default=None)


def kernel_name(equation: Any) -> str:
    params = equation.params
    return params.get("name") or params.get("jaxprs", [params.get("jaxpr")])[0].debug_info.func_name


def _name(fn: Any, closed_jaxpr: Any) -> str:
    """The function's name, or its first kernel's if JAX or `lambda` made the function."""
    name = getattr(getattr(fn, "func", fn), "__name__", "<lambda>")
    if name not in ("<lambda>", "wrapped", "wrapper"):
        return name
    calls = (e for e in equations(closed_jaxpr.jaxpr) if e.primitive.name in KERNEL_CALLS)
    return next(map(kernel_name, calls), "function")


def _make_jaxpr(
    fn: Callable[..., Any], args: Sequence[Any], topology: Topology, mesh: Any
) -> tuple[Any, Any, dict[str, Any]]:
    with tracing_context(topology, mesh), noting_names(), collected_options() as options:
        closed, shapes = jax.make_jaxpr(lambda *values: fn(*values), return_shape=True)(*args)
        closed = with_kernels_revealed(closed)
    return closed, jax.tree.structure(shapes), options


@with_room
def trace(
    fn: Callable[..., Any],
    args: Sequence[Any],
    topology: Topology | str | None = None,
) -> Traced:
    """Traces `fn(*args)` afresh, since only running it shows what it now depends on."""
    if not callable(fn):
        raise PallasLabError(
            f"The first argument must be a function, not a {type(fn).__name__}. "
            "Pass the function and its arguments separately: lab.simulate(fn, x)."
        )
    if topology is not None:
        topology = resolve(topology)
    leaves = jax.tree.leaves(tuple(args))
    names = _arg_names(fn, args)
    for leaf, name in zip(leaves, names, strict=True):
        _check_type(leaf, name)
    shardings = tuple(getattr(leaf, "sharding", None) for leaf in leaves)
    placed = (s.mesh for s in shardings if isinstance(s, jax.sharding.NamedSharding))
    mesh = ambient_mesh() or next((m for m in placed if not m.empty), None)

    stand_ins = jax.tree.map(_without_values, tuple(args))
    guess = _topology_for(topology, mesh)
    closed, out_tree, options = _make_jaxpr(fn, stand_ins, guess, mesh)
    found = _widest_mesh(mesh, closed)
    chosen = _topology_for(topology, found)
    if chosen.generation != guess.generation:  # Code outside the shard_map saw the wrong chip.
        closed, out_tree, options = _make_jaxpr(fn, stand_ins, chosen, mesh)
    traced = Traced(closed, chosen, found, (), names, out_tree, _name(fn, closed), {}, options)
    return dataclasses.replace(_earlier(traced, shardings), args=tuple(leaves))


def _earlier(traced: Traced, shardings: Hashable) -> Traced:
    """A trace with the same content, so that what was derived from it serves again."""
    if (content := content_of(traced.closed_jaxpr)) is None:
        return traced
    around = traced.topology, traced.mesh, traced.arg_names, traced.out_tree, traced.name
    key = content.key, around, shardings, str(traced.compiler_options)
    with _changing_traces:
        if (known := _traces.get(key)) is None or not known[0].is_intact():
            known = _traces[key] = content, traced
    return known[1]
