"""Lowers a traced function for a TPU, into bytes that the compiler's process can read."""

import contextlib
import dataclasses
import hashlib
import re
import threading
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import config as jax_config
from jax._src import core as jax_core
from jax._src.pallas import core as pallas_core
from jax._src.pallas.mosaic import lowering as mosaic_lowering
from jax.sharding import Mesh, NamedSharding

from pallas_lab.frontend.export import kernel_sites
from pallas_lab.frontend.export.kernel_sites import KernelSite, Operation, RefType
from pallas_lab.frontend.export.lowerable import KERNEL_PRIMITIVES, make_lowerable
from pallas_lab.frontend.tracing import sources
from pallas_lab.frontend.tracing.tracer import Traced, tracing_context

_lowering = threading.RLock()
_LOCATIONS = re.compile(r"^#loc.*\n| loc\((?:#loc\d*|unknown)\)", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Why Pallas would not lower a program.

    Attributes:
      words: The exception's text.
      cause: Where MLIR's verifier objected, if it did.
      kernel: The name of the kernel, if the fault is in one.
      operation: The equation at fault, if one is.
      block: The BlockSpec at fault, if one is.
    """

    error_type: str
    words: str
    cause: str
    kernel: str | None
    operation: Operation | None
    block: RefType | None


@dataclasses.dataclass(frozen=True)
class Export:
    """A lowered program, or the refusal to lower it.

    Attributes:
      program: A serialized `jax.export.Exported`.
      digest: Equal for programs that compile alike, wherever they were called from.
      placement: The mesh to compile for, as JSON data.
    """

    kernels: tuple[KernelSite, ...]
    vmem_capacity_bytes: int
    warnings: tuple[str, ...] = ()
    refusal: Refusal | None = None
    program: bytes = b""
    digest: str = ""
    placement: dict[str, Any] = dataclasses.field(default_factory=dict)


def export(traced: Traced) -> Export:
    """Lowers for the TPU, whatever `interpret=` the kernels pass."""
    closed, calls = make_lowerable(traced.closed_jaxpr)
    with (
        tracing_context(traced.topology, traced.mesh),
        _faithful_lowering(),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        result = Export(tuple(map(KernelSite, calls)), kernel_sites.vmem_capacity_bytes())
        try:
            exported = _lower(closed, traced)
            program = bytes(exported.serialize())
        except Exception as error:
            return dataclasses.replace(result, refusal=_refusal(error))
    # A kernel's own locations are inside its encoded body, so they stay in the digest.
    text = _LOCATIONS.sub("", exported.mlir_module())
    return dataclasses.replace(
        result,
        warnings=tuple(dict.fromkeys(str(warning.message) for warning in caught)),
        program=program,
        digest=hashlib.sha256(text.encode()).hexdigest(),
        placement=_placement(traced, exported.nr_devices),
    )


@contextlib.contextmanager
def _faithful_lowering() -> Iterator[None]:
    # JAX 0.10 to 0.12 lower a repeated operation once, which charges every use to the first line.
    uncacheable: set[Any] = getattr(mosaic_lowering, "_uncacheable_primitives", set())
    with (
        _lowering,
        # Without this the export targets an older libtpu, and gets slower code than a TPU would.
        jax_config.export_ignore_forward_compatibility(True),
        jax_config.include_full_tracebacks_in_locations(True),
        jax_config.traceback_in_locations_limit(1),
        jax_config.traceback_filtering("off"),
        jax_config.hlo_source_file_canonicalization_regex(None),
    ):
        added = set().union(*mosaic_lowering.lowering_rules.values()) - uncacheable
        uncacheable |= added
        try:
            yield
        finally:
            uncacheable -= added


def _lower(closed: Any, traced: Traced) -> Any:
    def program(*args: Any) -> Any:
        return jax_core.eval_jaxpr(closed.jaxpr, closed.consts, *args[: len(traced.args)])

    args = []
    for aval, arg in zip(closed.in_avals, traced.args, strict=True):
        sharding = getattr(arg, "sharding", None)
        if isinstance(sharding, NamedSharding):
            sharding = NamedSharding(sharding.mesh.abstract_mesh, sharding.spec)
        else:
            sharding = None
        args.append(
            jax.ShapeDtypeStruct(
                aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type
            )
        )
    if traced.mesh is not None:
        # Under `jax.set_mesh`, an export with no sharded argument would be for one device.
        replicated = NamedSharding(traced.mesh.abstract_mesh, jax.P())
        args.append(jax.ShapeDtypeStruct((), "int32", sharding=replicated))
    function = jax.jit(program, keep_unused=True)
    try:
        return jax.export.export(function, platforms=["tpu"])(*args)
    except ValueError as error:
        # The check guards exports that are kept for months. This one is compiled at once.
        targets = set(re.findall(r"custom_call @([\w.$-]+)", str(error)))
        if "compatibility guarantees" not in str(error) or not targets:
            raise
    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
    return jax.export.export(function, platforms=["tpu"], disabled_checks=checks)(*args)


def _placement(traced: Traced, device_count: int) -> dict[str, Any]:
    mesh, topology = traced.mesh, traced.topology
    if mesh is None or mesh.size != device_count:
        mesh = topology.mesh({"devices": device_count})
    laid = mesh if isinstance(mesh, Mesh) else topology.mesh(dict(mesh.shape))
    return {
        "positions": topology.positions(list(laid.devices.flat)),
        "axis_names": [str(name) for name in mesh.axis_names],
        "axis_sizes": list(mesh.axis_sizes),
        "axis_types": [kind.name for kind in mesh.axis_types],
        "x64": bool(jax.config.jax_enable_x64),
    }


def _refusal(error: BaseException) -> Refusal:
    """Most lowering errors name no line, but JAX's frames hold what it was working on."""
    if isinstance(error, mosaic_lowering.LoweringException) and error.__cause__:
        frames = [*traceback.walk_tb(error.__traceback__)]
        error = error.__cause__
    else:
        frames = []
    kernel, operation, block = None, None, None
    enclosing: tuple[sources.Frame, ...] = ()
    for frame, _ in [*frames, *traceback.walk_tb(error.__traceback__)]:
        equation, mapping = frame.f_locals.get("eqn"), frame.f_locals.get("bm")
        if frame.f_code.co_name == "jaxpr_subcomp" and isinstance(equation, jax_core.JaxprEqn):
            operation = kernel_sites.operation(equation, enclosing)
            enclosing = operation.frames
            if equation.primitive.name in KERNEL_PRIMITIVES:
                kernel, operation = equation.params["name"], None
        if frame.f_code.co_name == "_check_block_mappings" and isinstance(
            mapping, pallas_core.BlockMapping
        ):
            block = kernel_sites.block_type(mapping)
    cause = _verifier_locations(error)
    return Refusal(type(error).__name__, str(error), cause, kernel, operation, block)


def _verifier_locations(error: BaseException | None) -> str:
    while error is not None and not hasattr(error, "error_diagnostics"):
        error = error.__cause__
    return "\n".join(str(found.location) for found in getattr(error, "error_diagnostics", ()))
