"""Lowers a traced function for a TPU: to see whether it does, or for the compiler's process."""

import contextlib
import dataclasses
import hashlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from pallas_lab.frontend.conversion.to_program import convert
from pallas_lab.frontend.export.cpu_backend import chips_left_alone
from pallas_lab.frontend.export.kernel_sites import KernelSite
from pallas_lab.frontend.export.lowerable import make_lowerable
from pallas_lab.frontend.export.refusals import Refusal, refusal_of, without
from pallas_lab.frontend.patches import Patches
from pallas_lab.frontend.private_jax import jax_config, jax_core
from pallas_lab.frontend.tracing.tracer import Traced, tracing_context
from pallas_lab.program.ir import Program

MOST_REFUSALS = 20
_LOCATIONS = re.compile(r"^#loc.*\n| loc\((?:#loc\d*|unknown)\)", re.MULTILINE)

# JAX 0.10 to 0.12 lower a repeated operation once, which charges every use to the first line.
_uncached = Patches[bool]()
_uncached.replaces("mosaic lowering cache")(lambda point, before: True)


@dataclasses.dataclass(frozen=True)
class Lowerable:
    """A function whose kernels compile for real, whatever `interpret=` they pass."""

    closed_jaxpr: Any
    program: Program
    kernels: tuple[KernelSite, ...]


@dataclasses.dataclass(frozen=True)
class Lowering:
    """What Pallas lowering and jaxlib's verifier made of a function.

    Attributes:
      is_complete: Whether they saw all of it. After some refusals they cannot go on.
    """

    refusals: tuple[Refusal, ...]
    is_complete: bool
    warnings: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Export:
    """A lowered program, or the refusal to lower it.

    Attributes:
      program: A serialized `jax.export.Exported`.
      digest: Equal for programs that compile alike, wherever they were called from.
      placement: The mesh to compile for, as JSON data.
    """

    warnings: tuple[str, ...] = ()
    refusal: Refusal | None = None
    program: bytes = b""
    digest: str = ""
    placement: dict[str, Any] = dataclasses.field(default_factory=dict)


def lowerable(traced: Traced) -> Lowerable:
    if "lowerable" not in traced.derived:
        (closed, calls), program = make_lowerable(traced.closed_jaxpr), convert(traced)
        sites = tuple(KernelSite(call, program) for call in calls)
        traced.derived["lowerable"] = Lowerable(closed, program, sites)
    return traced.derived["lowerable"]


def lower(traced: Traced) -> Lowering:
    """Goes on after each refusal, with the fault taken out, to find the others."""
    closed = lowerable(traced).closed_jaxpr
    with _for_tpu(traced) as caught:
        if _refusal(closed, traced) is None:
            return Lowering((), True, _texts(caught))
        refusals: list[Refusal] = []
        with _uncached.applied(True):
            while (refusal := _refusal(closed, traced)) and len(refusals) < MOST_REFUSALS:
                is_of_a_stub = refusals and not refusal.frames and refusal.primitive
                if is_of_a_stub or refusal in refusals:
                    break
                refusals.append(refusal)
                closed, before = without(closed, refusal), closed
                if closed is before:
                    break
    return Lowering(tuple(refusals), refusal is None, _texts(caught))


def export(traced: Traced) -> Export:
    closed = lowerable(traced).closed_jaxpr
    with _for_tpu(traced) as caught, _uncached.applied(True):
        try:
            exported = _export(*_jitted(closed, traced))
            program = bytes(exported.serialize())
        except Exception as error:
            return Export(refusal=refusal_of(error))
    # A kernel's own locations are inside its encoded body, so they stay in the digest.
    text = _LOCATIONS.sub("", exported.mlir_module())
    return Export(
        warnings=_texts(caught),
        program=program,
        digest=hashlib.sha256(text.encode()).hexdigest(),
        placement=_placement(traced, exported.nr_devices),
    )


def _texts(caught: list[warnings.WarningMessage]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(warning.message) for warning in caught))


@contextlib.contextmanager
def _for_tpu(traced: Traced) -> Iterator[list[warnings.WarningMessage]]:
    with (
        chips_left_alone(),
        tracing_context(traced.topology, traced.mesh),
        # Without this the export targets an older libtpu, and gets slower code than a TPU would.
        jax_config.export_ignore_forward_compatibility(True),
        jax_config.include_full_tracebacks_in_locations(True),
        jax_config.traceback_in_locations_limit(1),
        jax_config.traceback_filtering("off"),
        jax_config.hlo_source_file_canonicalization_regex(None),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        yield caught


def _jitted(closed: Any, traced: Traced) -> tuple[Any, list[jax.ShapeDtypeStruct]]:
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
    return jax.jit(program, keep_unused=True), args


def _refusal(closed: Any, traced: Traced) -> Refusal | None:
    try:
        function, args = _jitted(closed, traced)
        function.trace(*args).lower(lowering_platforms=("tpu",))
    except Exception as error:
        return refusal_of(error)
    return None


def _export(function: Any, args: list[jax.ShapeDtypeStruct]) -> Any:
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
