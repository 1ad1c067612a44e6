"""What the checks are given: the record, what follows from it, and a way to run again."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np

from pallas_lab.checks.completion import Completion, Queue, any_order, each_route
from pallas_lab.checks.ordering import Ordering
from pallas_lab.checks.race_search import Access, Race, find_races, shared_accesses
from pallas_lab.program.ir import Program
from pallas_lab.record.run_record import Record
from pallas_lab.results.finding import Finding


class Rerun(Protocol):
    def __call__(self, **changes: Any) -> Record:
        """Runs the program again, quietly, with these changes to its `Conditions`."""


@dataclasses.dataclass
class Evidence:
    """Attributes:
    dma_order: None if the order of events is not to be checked.
    rerun: None if values were not computed.
    raced_buffers: Those whose contents, by the checks so far, depend on the order.
    earlier: The findings of the checks so far.
    """

    program: Program
    record: Record
    dma_order: str | None
    rerun: Rerun | None = None
    check_nans: bool = False
    plain: bool = False
    records_accesses: bool = True
    raced_buffers: set[int] = dataclasses.field(default_factory=set)
    earlier: list[Finding] = dataclasses.field(default_factory=list)

    @property
    def checks_order(self) -> bool:
        return bool(self.dma_order) and all(f.kind != "limit" for _, f in self.record.faults)

    @functools.cached_property
    def ordering(self) -> Ordering:
        return Ordering(self.record)

    @functools.cached_property
    def completion(self) -> Completion:
        is_fifo = self.dma_order == "fifo"
        return Completion(self.ordering, each_route if is_fifo else any_order)

    @functools.cached_property
    def accesses(self) -> list[list[Access]]:
        return shared_accesses(self.record)

    @functools.cached_property
    def races(self) -> list[Race]:
        if not self.checks_order or not self.accesses:
            return []
        return list(find_races(self.completion, self.accesses, plain=self.plain))

    def races_assuming(self, queue: Queue) -> list[Race]:
        return list(find_races(Completion(self.ordering, queue), self.accesses, plain=self.plain))


class Check(NamedTuple):
    kinds: tuple[str, ...]
    find: Callable[[Evidence], list[Finding]]


class Outcome(NamedTuple):
    """How a run ended, and its outputs bit for bit."""

    ending: Hashable
    outputs: tuple[bytes, ...]

    @classmethod
    def of(cls, record: Record) -> "Outcome":
        errors = (entry for entry in record.faults if entry[1].severity == "error")
        stops = [(at, f.kind, f.message) for at, f in errors if f.kind != "false-promise"]
        finished = record.outputs is not None
        left = [(s.core, s.name, s.left) for s in record.semaphores if s.left and finished]
        ending = frozenset([*stops, *(blocked.at for blocked in record.blocked), *left])
        arrays = (np.asarray(value) for value in record.outputs or () if value is not None)
        return cls(ending, tuple(array.tobytes() for array in arrays))
