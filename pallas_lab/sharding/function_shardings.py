"""`Shardings`: where each array of a function lives."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
from jax.sharding import PartitionSpec

from pallas_lab.frontend.partitioning.jax_shardings import partitions_of
from pallas_lab.frontend.partitioning.sharded_values import Value, survey, widest_mesh
from pallas_lab.frontend.tracing import sources
from pallas_lab.frontend.tracing.tracer import Traced
from pallas_lab.results.display import Viewed
from pallas_lab.results.finding import Location
from pallas_lab.sharding import collective_rows, hlo
from pallas_lab.sharding.assignment import from_axes
from pallas_lab.sharding.collective_rows import Collective
from pallas_lab.sharding.communication import Communication, RunCopies
from pallas_lab.sharding.layouts import shape_text
from pallas_lab.sharding.placement import Placement, topology_text
from pallas_lab.sharding.reading import Request, array_type, read, topology_for
from pallas_lab.sharding.resharding import ReshardPlan, missing_bytes
from pallas_lab.text import plural, size_text, table_text
from pallas_lab.topology import Topology

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ("value", "type", "sharding", "set by", "per device", "resharded in all", "line")
_ROWS_PRINTED = 60


@dataclasses.dataclass(frozen=True)
class ShardedValue:
    """One array of the function.

    Attributes:
      role: `input`, `intermediate` or `output`.
      name: The argument, or the operation that makes it.
      set_by: `you`; `type`, on a mesh with explicit axes; or `compiler`.
      placement: None if the compiler's choice is not known.
      arrives_from: The placement that it has to be moved from, if any.
      received_bytes: What its devices do not hold already, summed over them.
    """

    role: str
    name: str
    type: str
    location: Location | None
    set_by: str
    placement: Placement | None
    arrives_from: Placement | None = None
    received_bytes: int = 0

    @property
    def is_notable(self) -> bool:
        """False if it merely inherits its sharding."""
        return self.role != "intermediate" or self.set_by == "you" or bool(self.received_bytes)

    def plan(self) -> ReshardPlan | None:
        """How it gets here, if it has to move."""
        if self.arrives_from is None or self.placement is None:
            return None
        return ReshardPlan(self.arrives_from, self.placement)

    def cells(self) -> tuple[str, ...]:
        """One for each of `COLUMNS`."""
        placed, sharding, size = self.placement, "unknown", ""
        if placed is not None:
            sharding, size = str(placed.assignment), size_text(placed.bytes_per_device)
            if len(placed.holders) * placed.replicas == 1:
                sharding = f"on device {placed.holders[0][0]}"
            if placed.memory_kind != "device":
                sharding += f" in {placed.memory_kind}"
        received = size_text(self.received_bytes) if self.received_bytes else ""
        return self.name, self.type, sharding, self.set_by, size, received, str(self.location or "")


def _definition(fn: Callable[..., Any]) -> sources.Frame | None:
    code = getattr(inspect.unwrap(getattr(fn, "func", fn)), "__code__", None)
    if code is None or not sources.is_authors(code.co_filename):
        return None
    return code.co_filename, code.co_firstlineno


class _Requests:
    """Decides each value's sharding. The compiler names axes only, so devices are inherited."""

    def __init__(self, values: list[Value], failed: bool) -> None:
        self._failed = failed
        self._propagated = any(value.propagated for value in values)
        self._read = functools.cache(read)
        self.stated = {v: self._read(v.stated, self._rank(v)) for v in values if v.stated}
        self._widest = sorted(self.stated.values(), key=lambda one: -len(one.assignment.tiles))
        self.found: dict[Value, tuple[str, Request | None]] = {}
        for value in values:
            self.found[value] = self._decide(value)

    @staticmethod
    def _rank(value: Value) -> int:
        return len(array_type(value.aval, None)[0])

    def _decide(self, value: Value) -> tuple[str, Request | None]:
        rank, stated = self._rank(value), self.stated.get(value)
        spec = getattr(getattr(value.stated, "sharding", value.stated), "spec", None)
        is_open = spec is not None and PartitionSpec.UNCONSTRAINED in partitions_of(spec)
        if stated and not (is_open and value.propagated):
            return "you", stated
        made = self.found[value.operands[0]] if value.role == "output" and value.operands else None
        if made and (made[0] != "compiler" or not value.propagated):
            return made
        near = [stated, *(self.found[operand][1] for operand in value.operands), *self._widest]
        like = [request for request in near if request]
        typed = value.aval.sharding
        set_by, assignment = "compiler", None
        if not typed.mesh.empty and typed.mesh.are_all_axes_explicit:
            set_by, assignment = "type", self._read(typed, rank).assignment
        elif value.propagated and value.propagated[0]:
            axes = tuple(
                (a, int(n)) for a, n in re.findall(r'"([^"]*)"=(\d+)', value.propagated[0])
            )
            assignment = from_axes(hlo.dimensions_of(value.propagated[1]), axes, rank)
        elif self._failed or (self._propagated and value.aval.shape and not value.propagated):
            return set_by, None
        elif like and like[0].assignment.axes:
            assignment = from_axes((), like[0].assignment.axes, rank)
        else:
            assignment = hlo.parse(
                "{replicated}", rank, len(like[0].assignment.tiles) if like else 1
            )
        devices = next((r.devices for r in like if r.assignment.axes == assignment.axes), None)
        on_host = value.aval.memory_space == jax.memory.Space.Host
        chosen = devices if like or assignment.axes else [0]
        return set_by, Request(assignment, chosen, "pinned_host" if on_host else "device")


class Shardings(Viewed):
    """A sequence of `ShardedValue`s in program order. It displays as a table beside the chips.

    Attributes:
      problem: Why the compiler's choices are unknown; empty if they are known.
    """

    def __init__(
        self, traced: Traced, fn: Callable[..., Any], topology: Any, run_copies: RunCopies
    ) -> None:
        values, self.problem = survey(traced, _definition(fn))
        self.name = traced.name
        requests = _Requests(values, bool(self.problem))
        stated = list(requests.stated.values())
        self.topology: Topology = topology_for(stated, topology) if stated else traced.topology
        self._traffic = Communication(traced, widest_mesh(values), self.topology, run_copies)
        placed: dict[Value, Placement | None] = {}
        self.values: list[ShardedValue] = []
        for value, (set_by, request) in requests.found.items():
            shape, dtype = array_type(value.aval, None)
            here = placed[value] = request.place(shape, dtype, self.topology) if request else None
            if value.role == "intermediate" and not value.stated and not shape:
                continue
            origins = (placed[operand] for operand in value.operands if here and value.follows)
            moves = [
                (missing_bytes(origin, here), dataclasses.replace(origin, dtype=dtype))
                for origin in origins
                if here and origin and origin.shape == shape
            ]
            size_bytes, origin = max(moves, key=lambda move: move[0], default=(0, None))
            self.values.append(
                ShardedValue(
                    value.role,
                    value.name,
                    shape_text(dtype, shape),
                    Location.at(*value.frame) if value.frame else None,
                    set_by,
                    here,
                    origin if size_bytes else None,
                    size_bytes,
                )
            )

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[ShardedValue]:
        return iter(self.values)

    def __getitem__(self, position: int) -> ShardedValue:
        return self.values[position]

    @property
    def inputs(self) -> list[ShardedValue]:
        return [value for value in self if value.role == "input"]

    @property
    def outputs(self) -> list[ShardedValue]:
        return [value for value in self if value.role == "output"]

    @property
    def table(self) -> "pd.DataFrame":
        """One row a value."""
        import pandas as pd

        columns = "role", "name", "type", "sharding", "set_by", "bytes_per_device", "received_bytes"
        rows = [
            (v.role, *v.cells()[:4], v.placement and v.placement.bytes_per_device, v.received_bytes)
            + ((v.location.file, v.location.line) if v.location else (None, None))
            for v in self
        ]
        return pd.DataFrame(rows, columns=[*columns, "file", "line"])

    @property
    def communication(self) -> list[Collective]:
        """The rows of `collectives`."""
        return self._traffic.found

    @property
    def collectives(self) -> "pd.DataFrame":
        """One row for each collective, and for each line of remote copies in a kernel."""
        return collective_rows.table_of(self.communication)

    def communication_note(self) -> str:
        return self._traffic.note

    def headline(self) -> str:
        moved = sum(bool(value.received_bytes) for value in self)
        text = f"{self.name} on {topology_text(self.topology)}: {plural(len(self), 'array')}"
        text += f", {moved} resharded" if moved else ""
        count = len(self.communication)
        return text + (f", {plural(count, 'collective')}" if count else "")

    def caveat(self) -> str:
        return self.problem and f"The compiler's choices are unknown. {self.problem}"

    def notable(self, most: int) -> list[ShardedValue]:
        """At most so many values. Those that merely inherit a sharding are left out first."""
        kept = self.values
        if len(kept) > most:
            kept = [value for value in kept if value.is_notable]
        return kept[:most]

    def __repr__(self) -> str:
        shown = self.notable(_ROWS_PRINTED)
        rows = [(*v.cells(), v.location.source[:60] if v.location else "") for v in shown]
        rest = len(self) - len(shown)
        table = table_text([(*COLUMNS, ""), *rows], right=(4, 5))
        more = f"and {rest:,} more, in .table" if rest else ""
        moves = [one.cells() for one in self.communication[:_ROWS_PRINTED]]
        listed = table_text([collective_rows.COLUMNS, *moves], right=(2, 3, 4)) if moves else ""
        if unlisted := len(self.communication) - len(moves):
            listed += f"\nand {unlisted:,} more, in .collectives"
        parts = self.headline(), table, more, listed, self.communication_note(), self.caveat()
        return "\n\n".join(filter(None, parts))
