"""The rows of the trace's `spans` table: what each core does, and the structure over it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pallas_lab.record.events import Copy, Delay, Enter, Event, Exit, Meet, Note, Step, Wait
from pallas_lab.record.run_record import Record
from pallas_lab.timing.replay import LaneTimes


class Span(NamedTuple):
    """`event` is a position among the core's events."""

    event: int
    site: int
    kind: str
    label: str | None
    critical: int
    start_ns: float
    end_ns: float


class Piece(NamedTuple):
    """One line's part of the time before an event.

    Attributes:
      site: The entry of the trace's catalog that names the line.
      line: Equal for pieces that merge.
      before_ns: How long before the event it starts.
    """

    site: int
    line: object
    collective: str
    before_ns: float


def _stall(
    record: Record, core: int, event: Event, sender: int, cause: int
) -> tuple[str, str | None]:
    site = record.sites[event.site]
    if isinstance(event, Delay):
        return "delay", None
    if isinstance(event, Meet):
        return (
            ("collective", site.role) if site.role else ("peer wait", site.name.replace("_", " "))
        )
    assert isinstance(event, Wait)
    ended_by = record.cores[sender].events[cause]
    is_local = sender == core and isinstance(ended_by, Copy) and ended_by.sent is None
    return "dma wait" if is_local else "peer wait", record.semaphores[event.semaphore].name


def activity(
    record: Record,
    core: int,
    times: LaneTimes,
    pieces: Sequence[Sequence[Piece]],
    critical: bytearray,
) -> Iterator[Span]:
    """Compute, merged while it stays on one line, and stalls. `pieces` are those of each site."""
    happened = record.cores[core].events
    stalls = {position: rest for position, *rest in times.each_stall()}
    start, owner = 0.0, -1
    current: Piece | None = None

    def busy(end: float) -> Span:
        site, label = (current.site, current.collective) if current else (happened[owner].site, "")
        kind = "collective" if label else "compute"
        return Span(owner, site, kind, label or None, critical[owner] & 1, start, end)

    for position, (event, at) in enumerate(zip(happened, times.at, strict=False)):
        owner = position if owner < 0 else owner
        for piece in pieces[event.site]:
            if current is not None and current.line == piece.line:
                continue
            if current is not None and (end := at - piece.before_ns) > start:
                yield busy(end)
                start = end
            owner, current = position, piece
        if position in stalls:
            end, sender, cause = stalls[position]
            if at > start:
                yield busy(at)
            kind, label = _stall(record, core, event, int(sender), int(cause))
            yield Span(position, event.site, kind, label, critical[position] >> 1, at, end)
            start, owner, current = end, -1, None
    if owner >= 0 and times.end > start:
        yield busy(times.end)


def structure(
    record: Record, core: int, times: LaneTimes, costs: Sequence[float]
) -> Iterator[Span]:
    """Kernels, grid steps, named scopes and prints."""
    opened: dict[str | int, Span] = {}
    scopes: tuple[str, ...] = ()
    for position, (event, at) in enumerate(zip(record.cores[core].events, times.at, strict=False)):
        site = record.sites[event.site]
        if site.scopes != scopes or isinstance(event, Step | Enter | Exit):
            began = at - costs[event.site]
            pairs = zip(scopes, site.scopes, strict=False)
            kept = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
            ending: list[str | int] = [*range(kept, len(scopes))]
            ending += {Step: ["step"], Exit: ["step", "kernel"]}.get(type(event), [])
            yield from (opened.pop(key)._replace(end_ns=began) for key in ending if key in opened)
            scopes = site.scopes
            starting: list[tuple[str | int, str, str]] = [
                (depth, "scope", "/".join(scopes[: depth + 1]))
                for depth in range(kept, len(scopes))
            ]
            if isinstance(event, Step):
                starting.append(("step", "step", f"({', '.join(map(str, event.index))})"))
            elif isinstance(event, Enter) and site.kernel:
                starting.append(("kernel", "kernel", site.kernel.params["kernel"].name))
            for key, kind, label in starting:
                opened[key] = Span(position, event.site, kind, label, 0, began, times.end)
        if isinstance(event, Note):
            yield Span(position, event.site, "print", event.text, 0, at, at)
    yield from opened.values()
