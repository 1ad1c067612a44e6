"""The trace's tables, from a record and its replay."""

import bisect
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pallas_lab.primitives import events
from pallas_lab.results.trace import SCHEMA, SPAN_KINDS, Columns, dtype_of
from pallas_lab.simulator.python_tuning import without_collection
from pallas_lab.simulator.record import Record
from pallas_lab.timing import work
from pallas_lab.timing.catalog import Catalog
from pallas_lab.timing.hardware import hardware_of
from pallas_lab.timing.network import Network
from pallas_lab.timing.replay import replay

_KIND = {name: n for n, name in enumerate(SPAN_KINDS)}
_ACCESS = {events.READ: 0, events.WRITE: 1, events.CLEAR: 2}
_MARKED = bytes(mark | 1 for mark in range(256))
Row = tuple[float, ...]


def _fours(values: Sequence[float]) -> Iterator[tuple[int, float, float, float]]:
    return zip(map(int, values[::4]), values[1::4], values[2::4], values[3::4], strict=True)


def _columns(table: str, rows: Iterable[Row]) -> Columns:
    names = SCHEMA[table].split()
    flat = np.fromiter(itertools.chain.from_iterable(rows), np.float64).reshape(-1, len(names))
    return {name: flat[:, n].astype(dtype_of(name)) for n, name in enumerate(names)}


class Tables:
    """The source of a live run's trace."""

    def __init__(
        self, record: Record, code: dict[str, Any], costs: Sequence[float], model: str
    ) -> None:
        generation = record.topology.generation
        chip = hardware_of(generation.name)
        self._record, self._costs, self._route = record, costs, Network(record, chip).route
        self._times = replay(record, costs, chip)
        self._names = Catalog(record, code)
        self.catalog = self._names.data
        for lane, times in zip(self.catalog["lanes"], self._times, strict=True):
            lane["end_ns"] = times.end
        arrivals = (max(times.copies[3::4], default=0) for times in self._times)
        self._end = max(*(times.end for times in self._times), *arrivals)
        self.catalog["totals"] = {
            "end_ns": self._end,
            "model": model,
            "peak_flops": chip.core_tflops * 1e12 * generation.cores_per_device,
            "peak_hbm_bytes": chip.hbm_gb_s * 1e9 / generation.devices_per_chip,
            "dma_latency_ns": chip.dma_latency_ns,
        }
        self.catalog["blocked"] = [
            {
                "lane": one.at.core,
                "site": one.site,
                "semaphore": self._names.semaphores[one.semaphore],
                "held": one.held,
                "needed": one.amount,
                "start_ns": self._times[one.at.core].end,
            }
            for one in record.blocked
        ]

    @without_collection()
    def columns(self, table: str) -> Columns:
        if table == "dmas":
            return self._dma_columns()
        rows = getattr(self, f"_{table}")
        lanes = map(rows, range(len(self._times)))
        columns = _columns(table, itertools.chain.from_iterable(lanes))
        if table == "semaphores":
            _count(columns)
        elif table == "spans":
            self._total()
        return columns

    def _total(self) -> None:
        flops = [sum(map(work.flops, site.ops)) * site.share for site in self._record.sites]
        totals = self.catalog["totals"] = self.catalog["totals"] | {"flops": 0, "hbm_bytes": 0}
        for lane in self._record.lanes:
            for event in lane.events:
                totals["flops"] += flops[event[1]]
                if event[0] == events.COPY:
                    totals["hbm_bytes"] += event[6] * (
                        (event[2].var.space == "hbm") + (event[4].var.space == "hbm")
                    )

    @functools.cached_property
    def _critical(self) -> list[bytearray]:
        """For each event: 1 if the work before it is critical, plus 2 if its DMA or stall is."""
        marks = [bytearray(len(times.at)) for times in self._times]
        stalled = [times.stalls[::4] for times in self._times]
        core = max(range(len(marks)), key=lambda n: self._times[n].end)
        limit = position = len(marks[core]) - 1
        while position >= 0:
            n = bisect.bisect_right(stalled[core], limit) - 1
            stall = int(stalled[core][n]) if n >= 0 else -1
            between = slice(stall + 1, position + 1)
            marks[core][between] = marks[core][between].translate(_MARKED)
            if n < 0:
                break
            marks[core][stall] |= 2
            core, position = map(int, self._times[core].stalls[4 * n + 2 : 4 * n + 4])
            marks[core][position] |= 2
            limit = position - 1
        return marks

    def _dma_columns(self) -> Columns:
        """Built a column at a time, which keeps the loops over a million copies out of Python."""
        names, at, critical = self._names, [], []
        copies: list[tuple[Any, ...]] = []
        timed = [np.frombuffer(times.copies).reshape(-1, 4) for times in self._times]
        for core, rows in enumerate(timed):
            positions = rows[:, 0].astype(np.intp)
            copies += map(self._record.lanes[core].events.__getitem__, positions.tolist())
            at.append(np.frombuffer(self._times[core].at)[positions])
            critical.append(np.frombuffer(self._critical[core], np.uint8)[positions] >> 1)
        lanes = np.repeat(np.arange(len(timed)), list(map(len, timed)))
        peers = [(copy[4] if copy[8] is None else copy[8]).core for copy in copies]

        def numbered(numbering: Any, field: int) -> list[int]:
            return list(map(numbering.__getitem__, map(operator.itemgetter(field), copies)))

        routes = [
            -1 if core == peer else names.routes[self._route(core, peer)]
            for core, peer in zip(lanes.tolist(), peers, strict=True)
        ]
        event, *moments = np.concatenate(timed).T
        values = [
            *(lanes, event, [copy[1] for copy in copies], peers),
            *(numbered(names.buffers, 2), numbered(names.regions, 3)),
            *(numbered(names.buffers, 4), numbered(names.regions, 5)),
            *(numbered(names.semaphores, 7), numbered(names.semaphores, 8)),
            *(routes, np.concatenate(critical), [copy[6] for copy in copies]),
            *(np.concatenate(at), *moments),
        ]
        named = zip(SCHEMA["dmas"].split(), values, strict=True)
        return {name: np.array(column, dtype_of(name)) for name, column in named}

    def _semaphores(self, core: int) -> Iterator[Row]:
        """Until `_count` has run, `value` is the change that the row makes."""
        happened, times, number = (
            self._record.lanes[core].events,
            self._times[core],
            self._names.semaphores,
        )
        at = times.at
        for position, arrived in zip(
            map(int, times.signals[::2]), times.signals[1::2], strict=True
        ):
            _, site, semaphore, amount = happened[position]
            yield core, position, site, number[semaphore], 0, amount, amount, at[position], arrived
        for position, _, *ends in _fours(times.copies):
            event = happened[position]
            for semaphore, end in zip(event[7:], ends, strict=True):
                if semaphore is not None:
                    yield (
                        core,
                        position,
                        event[1],
                        number[semaphore],
                        1,
                        semaphore.credit(event[6]),
                        semaphore.credit(event[6]),
                        at[position],
                        end,
                    )
        released = {position: end for position, end, _, _ in _fours(times.stalls)}
        for position, (event, start) in enumerate(zip(happened, at, strict=False)):
            if event[0] == events.WAIT:
                end = released.get(position, start)
                yield (
                    core,
                    position,
                    event[1],
                    number[event[2]],
                    2,
                    event[3] or event[4],
                    -event[4],
                    start,
                    end,
                )

    def _accesses(self, core: int) -> Iterator[Row]:
        names, timed = (
            self._names,
            zip(self._record.lanes[core].events, self._times[core].at, strict=False),
        )
        for position, (event, at) in enumerate(timed):
            if event[0] in _ACCESS:
                yield (
                    core,
                    position,
                    event[1],
                    names.buffers[event[2]],
                    names.regions[event[3]],
                    _ACCESS[event[0]],
                    at,
                )

    def _spans(self, core: int) -> Iterator[Row]:
        yield from self._activity(core)
        yield from self._structure(core)

    def _activity(self, core: int) -> Iterator[Row]:
        """Compute, merged while it stays on one line, and stalls."""
        happened, times, sites = (
            self._record.lanes[core].events,
            self._times[core],
            self._record.sites,
        )
        stalls = {
            position: (end, int(sender), int(cause))
            for position, end, sender, cause in _fours(times.stalls)
        }
        lines = [site.frames[:1] if site.ops else None for site in sites]
        critical, labels = self._critical[core], self._names.labels
        start, owner = 0.0, -1
        for position, (event, at) in enumerate(zip(happened, times.at, strict=False)):
            line = lines[event[1]]
            if owner < 0 or (line is not None and lines[happened[owner][1]] is None):
                owner = position
            elif line is not None and line != lines[happened[owner][1]]:
                end = at - self._costs[event[1]]
                yield core, owner, happened[owner][1], 0, -1, critical[owner] & 1, start, end
                start, owner = end, position
            if position in stalls:
                end, sender, cause = stalls[position]
                if at > start:
                    yield core, owner, happened[owner][1], 0, -1, critical[owner] & 1, start, at
                kind, label = self._stall(core, event, sender, cause)
                yield (
                    core,
                    position,
                    event[1],
                    _KIND[kind],
                    labels[label],
                    critical[position] >> 1,
                    at,
                    end,
                )
                start, owner = end, -1
        if owner >= 0 and times.end > start:
            yield core, owner, happened[owner][1], 0, -1, critical[owner] & 1, start, times.end
        for one in self._record.blocked:
            if one.at.core == core:
                label = (
                    one.semaphore.name if one.semaphore else sites[one.site].name.replace("_", " ")
                )
                yield (
                    core,
                    one.at.position,
                    one.site,
                    _KIND["blocked"],
                    labels[label],
                    0,
                    times.end,
                    self._end * 1.1 + 1,
                )

    def _stall(
        self, core: int, event: tuple[Any, ...], sender: int, cause: int
    ) -> tuple[str, str | None]:
        site = self._record.sites[event[1]]
        if event[0] == events.DELAY:
            return "delay", None
        if event[0] == events.MEET:
            return (
                ("collective", site.role)
                if site.role
                else ("peer wait", site.name.replace("_", " "))
            )
        ended_by = self._record.lanes[sender].events[cause]
        local = sender == core and ended_by[0] == events.COPY and not ended_by[7]
        return "dma wait" if local else "peer wait", event[2].name

    def _structure(self, core: int) -> Iterator[Row]:
        """Kernels, grid steps, named scopes and prints."""
        times, sites, labels = self._times[core], self._record.sites, self._names.labels
        opened: dict[Any, Row] = {}
        scopes: tuple[str, ...] = ()

        def begin(key: Any, kind: str, label: str, position: int, site: int, at: float) -> None:
            opened[key] = core, position, site, _KIND[kind], labels[label], 0, at

        for position, (event, at) in enumerate(
            zip(self._record.lanes[core].events, times.at, strict=False)
        ):
            kind, site = event[:2]
            if sites[site].scopes != scopes or kind in (events.STEP, events.ENTER, events.EXIT):
                began, inner = at - self._costs[site], sites[site].scopes
                kept = sum(
                    1
                    for _ in itertools.takewhile(
                        lambda p: p[0] == p[1], zip(scopes, inner, strict=False)
                    )
                )
                ending: list[Any] = [*range(kept, len(scopes))]
                ending += {events.STEP: ["step"], events.EXIT: ["step", "kernel"]}.get(kind, [])
                for key in ending:
                    if key in opened:
                        yield *opened.pop(key), began
                for depth in range(kept, len(inner)):
                    begin(depth, "scope", "/".join(inner[: depth + 1]), position, site, began)
                scopes = inner
                if kind == events.STEP:
                    begin(
                        "step", "step", f"({', '.join(map(str, event[2]))})", position, site, began
                    )
                elif kind == events.ENTER:
                    begin(
                        "kernel",
                        "kernel",
                        self.catalog["sites"][site]["kernel"],
                        position,
                        site,
                        began,
                    )
            if kind == events.NOTE:
                yield core, position, site, _KIND["print"], labels[event[2]], 0, at, at
        for row in opened.values():
            yield *row, times.end


def _count(columns: Columns) -> None:
    """Sorts the rows by semaphore and time, and turns their changes into counts."""
    order = np.lexsort((columns["operation"], columns["end_ns"], columns["semaphore"]))
    columns.update({name: values[order] for name, values in columns.items()})
    totals = np.cumsum(columns["value"])
    firsts = np.searchsorted(columns["semaphore"], columns["semaphore"])
    columns["value"] = totals - (totals - columns["value"])[firsts]
