"""What XLA adds to a function and an estimate must count: collectives, and copies of arguments."""

from collections.abc import Iterable, Sequence

from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.conversion.mesh_rules import layout_of
from pallas_lab.frontend.partitioning.partitioner import donated_arguments, may_add_collectives
from pallas_lab.frontend.tracing.tracer import Traced
from pallas_lab.program.ir import Frame, Op
from pallas_lab.record.sites import Site
from pallas_lab.results.finding import Finding
from pallas_lab.sharding.collective_rows import Collective, added_by_xla
from pallas_lab.timing import xla_work
from pallas_lab.timing.hardware import hardware_of
from pallas_lab.timing.work import ADDED_BY_XLA, site_before


def _added(frames: tuple[Frame, ...], collective: str = "", hbm_bytes: float = 0) -> Op:
    params = {"collective": collective, "hbm_bytes": hbm_bytes}
    return Op(ADDED_BY_XLA, [], [], params, frames=frames)


def _collectives(traced: Traced) -> list[Collective]:
    if traced.mesh is None or not may_add_collectives(traced):
        return []
    if "xla collectives" not in traced.derived:
        layout, mesh = layout_of(traced.mesh, traced.topology), traced.mesh.abstract_mesh
        traced.derived["xla collectives"] = added_by_xla(traced, mesh, layout, traced.topology)
    return traced.derived["xla collectives"]


def collective_cycles(
    traced: Traced, sites: Sequence[Site]
) -> tuple[dict[Op, float], list[Finding]]:
    """Their cycles, or a warning that they are left out."""
    clock_ghz = hardware_of(traced.topology.generation.name).clock_ghz
    try:
        cycles = {
            _added(one.frames, one.kind): (one.estimated_seconds or 0) * 1e9 * clock_ghz
            for one in _collectives(traced)
        }
        if any(site_before(op, sites) is None for op in cycles):
            raise PallasLabError("The function only reshards: lab.shardings gives their times.")
    except Exception as error:  # The rest of the estimate still stands.
        message = f"the collectives that XLA adds are left out of the time\n{str(error)[:300]}"
        return {}, [Finding("unsupported", message, severity="warning")]
    return cycles or {_added((), "none"): 0}, []


def copy_cycles(traced: Traced, sites: Iterable[Site]) -> dict[Op, float]:
    """An argument that is updated is copied first, unless it is donated."""
    generation, cycles = traced.topology.generation, {}
    kept = set(traced.arg_names) - donated_arguments(traced)
    for site in sites:
        for op in () if site.kernel else site.ops:
            if xla_work.update_of(op) is not None and op.inputs[0].name in kept:
                moved_bytes = 2 * xla_work.size_bytes(op.inputs[0]) * site.share
                own = xla_work.hbm_cycles(moved_bytes, hardware_of(generation.name), generation)
                cycles[_added(op.frames, hbm_bytes=moved_bytes)] = own
    return cycles
