"""Finds a legal order of a program's cores and DMAs in which a race goes the other way."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pallas_lab.record.events import Copy, Delay, Event
from pallas_lab.record.run_record import Moment, Record

_SEEDS = range(1, 9)


@dataclasses.dataclass(frozen=True)
class Order:
    """One event is put off for as long as anything else can run.

    Attributes:
      is_held: Its core stops just before it. Otherwise it is a DMA that starts, but moves late.
    """

    at: Moment
    is_held: bool
    seed: int | None

    def conditions(self) -> dict[str, Any]:
        return {"seed": self.seed} | (
            {"hold": self.at} if self.is_held else {"is_late": self.at.__eq__}
        )

    def moved(self, at: Moment) -> Moment:
        """Where an event now is: a held core records a delay."""
        is_after = self.is_held and at.core == self.at.core and at.position >= self.at.position
        return Moment(at.core, at.position + is_after)


@dataclasses.dataclass(frozen=True)
class Execution:
    """`sequence` has every event of every core, in the order in which they ran."""

    record: Record
    sequence: list[Moment]

    @classmethod
    def of(cls, replay: Callable[..., Record], **conditions: Any) -> "Execution":
        heard: list[Moment] = []

        def listen(at: Moment, event: Event, data_of: object) -> None:
            heard.append(at)

        record, sequence = replay(listener=listen, **conditions), list[Moment]()
        for at in heard:
            events = record.cores[at.core].events
            if at.position >= len(events):  # It came after a deadlock, off the record.
                continue
            if (hold := conditions.get("hold")) and at == (hold.core, hold.position + 1):
                sequence += [hold] * isinstance(events[hold.position], Delay)
            sequence.append(at)
        return cls(record, sequence)


@dataclasses.dataclass(frozen=True)
class Witness:
    """`overtaking` now comes before the end of the event that `order` puts off."""

    order: Order
    overtaking: Moment
    execution: Execution
    changes_outputs: bool


def _orders(record: Record, earlier: Moment, later: Moment) -> Iterator[Order]:
    ways = [False] * isinstance(record.event(earlier), Copy) + [True] * (earlier.core != later.core)
    yield from (Order(earlier, is_held, None) for is_held in ways)
    yield from (Order(earlier, is_held, seed) for seed in _SEEDS for is_held in ways)


def _is_reversed(execution: Execution, order: Order, later: Moment, writes: bool) -> bool:
    record, sequence, later = execution.record, execution.sequence, order.moved(later)
    if later not in sequence or any(fault.kind == "limit" for _, fault in record.faults):
        return False
    if order.is_held:
        held = order.moved(order.at)
        return held in sequence and sequence.index(held) > sequence.index(later)
    copy = record.event(order.at)
    before = [move for move in record.moves if move.after <= sequence.index(later)]
    done_bytes = (before[-1].written_bytes if writes else before[-1].read_bytes) if before else 0
    return isinstance(copy, Copy) and done_bytes < copy.size_bytes


def _bits(record: Record) -> list[bytes] | None:
    outputs = record.outputs
    return None if outputs is None else [np.asarray(x).tobytes() for x in outputs if x is not None]


def find_witness(
    replay: Callable[..., Record], usual: Execution, ends: Sequence[tuple[Moment, bool]]
) -> Witness | None:
    """`ends` are a race's two events, and whether each writes. Prefers to change the outputs."""
    (earlier, writes), (later, _) = sorted(ends, key=lambda end: usual.sequence.index(end[0]))
    found = None
    for order in _orders(usual.record, earlier, later):
        execution = Execution.of(replay, **order.conditions())
        if _is_reversed(execution, order, later, writes):
            witness = Witness(
                order, later, execution, _bits(execution.record) != _bits(usual.record)
            )
            if witness.changes_outputs or usual.record.outputs is None:
                return witness
            found = found or witness
    return found
