"""Gathers a function's collectives from their three sources, and says what the list covers."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from jax.sharding import AbstractMesh, Mesh

from pallas_lab.errors import Crash, PallasLabError
from pallas_lab.frontend.conversion.mesh_rules import layout_of
from pallas_lab.frontend.conversion.to_program import convert
from pallas_lab.frontend.tracing.tracer import Traced
from pallas_lab.sharding.collective_rows import (
    Collective,
    added_by_xla,
    with_copies_made,
    written_out,
)
from pallas_lab.topology import Topology

if TYPE_CHECKING:
    import pandas as pd

RunCopies = Callable[[], "pd.DataFrame"]
"""Runs the function on shapes for its remote copies, or raises `PallasLabError`."""


class Communication:
    """Attributes:
    found: XLA's own first, and then those that the author wrote, each in program order.
    note: What the list leaves open.
    """

    def __init__(
        self,
        traced: Traced,
        mesh: Mesh | AbstractMesh | None,
        topology: Topology,
        run_copies: RunCopies,
    ) -> None:
        self.found: list[Collective] = []
        mesh = mesh or traced.mesh
        if mesh is None or mesh.size == 1:
            self.note = ""
            return
        layout, program, gaps = layout_of(mesh, topology), convert(traced), []
        try:
            self.found += added_by_xla(traced, mesh.abstract_mesh, layout, topology)
        except Exception as error:  # What the author wrote is still worth showing.
            reason = error if isinstance(error, PallasLabError) else Crash.of("it", error).headline
            gaps.append(f"The collectives that XLA adds are not known. {str(reason)[:300]}")
        self.found += written_out(program.main, topology)
        for op in program.main.walk():
            if op.name in ("unsupported", "internal_error"):
                gaps.append(f"Any traffic of {op.params.get('what', 'an operation')} is left out.")
        if any(one.kind == "remote-copy" for one in self.found):
            try:
                self.found = with_copies_made(self.found, run_copies(), program.mesh)
            except PallasLabError as error:
                gaps.append(f"The remote copies were not followed. {error}")
        if any(one.origin == "XLA" for one in self.found):
            gaps.append(
                "XLA's are those that its partitioner gives for CPU devices. A TPU may fuse them "
                "differently, such as an all-reduce and a slice into a reduce-scatter."
            )
        elif not self.found and not gaps:
            gaps.append("No collectives: nothing moves between the devices.")
        self.note = " ".join(dict.fromkeys(gaps))
