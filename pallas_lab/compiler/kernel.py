"""What the compiler made of one kernel."""

import collections
import dataclasses
import functools
import linecache
from collections.abc import Callable
from typing import Any, TypeVar

from pallas_lab.compiler import stages
from pallas_lab.compiler.bundles import (
    UNITS,
    Bundle,
    UnreadableDump,
    Utilization,
    parse_bundles,
    parse_utilization,
)
from pallas_lab.compiler.dumps import Dump, KernelDumps
from pallas_lab.compiler.stages import Stage
from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.export.kernel_sites import KernelSite
from pallas_lab.linter.kernel_buffers import Buffer, buffers_of, main_kind, total_bytes
from pallas_lab.results.finding import Location, file_label

Parsed = TypeVar("Parsed")


@dataclasses.dataclass(frozen=True)
class LineCount:
    """The instructions that one source line became. One in a loop counts once.

    Attributes:
      location: None for the compiler's own code, such as the grid loop and its DMAs.
      by_unit: Instructions for each of `mxu`, `vector`, `load`, `store`, `scalar` and `dma`.
      spills: Stores of vector registers that had to make room.
      fills: Loads that bring them back.
    """

    location: Location | None
    by_unit: dict[str, int]
    spills: int
    fills: int

    @property
    def instructions(self) -> int:
        return sum(self.by_unit.values())


class CompiledKernel:
    """One kernel of a `CompileReport`. Dumps are parsed on first use.

    Attributes:
      name: The kernel's; a second kernel of the same name gets `_2`.
      site: The kernel as traced. None for one that JAX adds while lowering.
      calls: How many instructions of the compiled program call it.
      vmem_bytes: The VMEM that the compiler set aside for it, or None if it did not get so far.
      vmem_limit_bytes: The most that it may use.
    """

    def __init__(
        self,
        name: str,
        site: KernelSite | None,
        dumps: KernelDumps,
        hlo: Stage | None,
        vmem_limit_bytes: int,
        absence: str,
    ) -> None:
        self.name, self.site, self.calls = name, site, dumps.calls
        self.vmem_bytes, self.vmem_limit_bytes = dumps.vmem_bytes, vmem_limit_bytes
        self._dumps, self._hlo, self._absence = dumps, hlo, absence
        self._missing = dict(dumps.dropped)

    @property
    def jaxpr(self) -> Any:
        """The body of its first call, as traced."""
        return self.site.jaxpr if self.site else None

    def _parse(
        self, panel: str, dump: Dump | None, parse: Callable[[str], Parsed]
    ) -> Parsed | None:
        if dump is None:
            self._missing.setdefault(panel, self._absence)
            return None
        try:
            return parse(dump.text())
        except UnreadableDump as error:
            self._missing[panel] = f"This libtpu's dump of the {panel} cannot be read: {error}."
            return None

    @functools.cached_property
    def bundles(self) -> list[Bundle]:
        """The final machine code. Empty if there is none; `missing` says why."""
        return list(self._parse("bundles", self._dumps.bundles, parse_bundles) or ())

    @functools.cached_property
    def utilization(self) -> Utilization | None:
        """Slots used in each bundle, for each unit."""
        return self._parse("utilization", self._dumps.utilization, parse_utilization)

    @property
    def missing(self) -> dict[str, str]:
        """Why `bundles`, `utilization` or `mosaic` is absent or incomplete, for each that is."""
        present = {"bundles": self.bundles, "utilization": self.utilization}
        reasons = {panel: self._missing[panel] for panel, value in present.items() if not value}
        if "mosaic" in self._missing or not self._dumps.passes:
            reasons["mosaic"] = self._missing.get("mosaic", self._absence)
        return reasons

    @functools.cached_property
    def stages(self) -> list[Stage]:
        """The jaxpr, the module after each Mosaic pass, the HLO and the bundles."""
        found = [Stage("jaxpr", "jaxpr", self.site.listing)] if self.site else []
        for name, dump in self._dumps.passes.items():
            found.append(Stage(name, "mosaic", functools.partial(_mosaic, dump), dump.size_bytes))
        if self._hlo:
            found.append(self._hlo)
        if self._dumps.bundles and self.bundles:
            rows = functools.partial(stages.bundle_rows, self.bundles)
            found.append(Stage("bundles", "bundles", rows, self._dumps.bundles.size_bytes))
        return found

    def stage(self, name: str) -> Stage:
        """The stage of this name."""
        for stage in self.stages:
            if stage.name == name:
                return stage
        known = ", ".join(stage.name for stage in self.stages)
        raise PallasLabError(f"Kernel {self.name} has no stage {name!r}. It has: {known}.")

    @functools.cached_property
    def lines(self) -> list[LineCount]:
        """Instructions for each source line, in source order; the compiler's own come last."""
        counts: dict[tuple[str, int], collections.Counter[str]] = collections.defaultdict(
            collections.Counter
        )
        for bundle in self.bundles:
            for instruction in bundle.instructions:
                if unit := instruction.unit:
                    count = counts[instruction.file, instruction.line]
                    count[unit] += 1
                    count["spills"] += instruction.is_spill
                    count["fills"] += instruction.is_fill
        return [
            LineCount(
                self._location(file, line) if line else None,
                {unit: count[unit] for unit in UNITS},
                count["spills"],
                count["fills"],
            )
            for (file, line), count in sorted(counts.items(), key=lambda kv: (not kv[0][1], kv[0]))
        ]

    def source_of(self, file: str) -> list[str]:
        """The lines of a file or cell as they were when the kernel was lowered."""
        return (self.site.texts.get(file) if self.site else None) or linecache.getlines(file)

    def _location(self, file: str, line: int) -> Location:
        source = "".join(self.source_of(file)[line - 1 : line]).strip()
        return Location(file, line, source, file_label(file))

    @property
    def line_counts(self) -> dict[tuple[str, int], int]:
        """Instructions by `(file, line)`."""
        return {
            (count.location.file, count.location.line): count.instructions
            for count in self.lines
            if count.location
        }

    @property
    def instructions(self) -> int:
        return sum(count.instructions for count in self.lines)

    @property
    def spills(self) -> int:
        return sum(count.spills for count in self.lines)

    @property
    def fills(self) -> int:
        return sum(count.fills for count in self.lines)

    @functools.cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """Its refs in VMEM, largest first, sized from their shapes."""
        kernel = self.site.kernel if self.site else None
        return buffers_of(kernel, "vmem", main_kind(kernel)) if kernel else ()

    @property
    def buffer_bytes(self) -> int:
        """The sum of `buffers`. The compiler adds temporaries to it."""
        return total_bytes(self.buffers)

    def __repr__(self) -> str:
        return f"<CompiledKernel {self.name}>"


def _mosaic(dump: Dump) -> list[stages.Row]:
    return stages.mosaic_rows(dump.text())
