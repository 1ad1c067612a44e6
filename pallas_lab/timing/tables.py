"""The trace's tables, from a record and its replay."""

import bisect
import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pallas_lab.collector import without_collection
from pallas_lab.record.events import Add, Clear, Copy, Free, Load, OnRegion, Signal, Store, Wait
from pallas_lab.record.run_record import Blocked, Record
from pallas_lab.results.schema import SPAN_KINDS, TABLES, dtype_of
from pallas_lab.results.trace import Columns
from pallas_lab.timing import spans, work
from pallas_lab.timing.catalog import Catalog
from pallas_lab.timing.hardware import hardware_of
from pallas_lab.timing.network import Network
from pallas_lab.timing.replay import LaneTimes, replay
from pallas_lab.timing.work import Costs

_KIND = {name: n for n, name in enumerate(SPAN_KINDS)}
_ACCESS: dict[type, int] = {Load: 0, Store: 1, Add: 1, Clear: 2, Free: 2}
_SIGNAL, _DMA, _WAIT = range(3)
_MARKED = bytes(mark | 1 for mark in range(256))
Row = tuple[float, ...]


def _columns(table: str, rows: Iterable[Row]) -> Columns:
    names = TABLES[table]
    flat = np.fromiter(itertools.chain.from_iterable(rows), np.float64).reshape(-1, len(names))
    return {name: flat[:, n].astype(dtype_of(name)) for n, name in enumerate(names)}


def _work_done(record: Record, costs: Costs) -> dict[str, float]:
    flops = [sum(map(work.flops, site.ops)) * site.share for site in record.sites]
    in_hbm = [buffer.var.space == "hbm" for buffer in record.buffers]
    events = list(itertools.chain.from_iterable(log.events for log in record.cores))
    counts = collections.Counter([event.site for event in events]).items()
    copies = [event for event in events if type(event) is Copy]
    return {
        "flops": sum(flops[site] * count for site, count in counts),
        "hbm_bytes": sum([c.size_bytes * (in_hbm[c.source] + in_hbm[c.target]) for c in copies])
        + sum(costs.hbm_bytes[site] * count for site, count in counts if costs.hbm_bytes[site]),
    }


class Tables:
    """The source of a live run's trace."""

    def __init__(
        self,
        record: Record,
        code: dict[str, Any],
        costs: Costs,
        times: list[LaneTimes] | None = None,
    ) -> None:
        generation = record.topology.generation
        chip = hardware_of(generation.name)
        self._record, self._costs, self._route = record, costs, Network(record, chip).route
        self._times = times or replay(record, costs, chip)
        self._names = Catalog(record, code)
        self.catalog = self._names.data
        for lane, own in zip(self.catalog["lanes"], self._times, strict=True):
            lane["end_ns"] = own.end
        arrivals = (max([0, *t.copies[3::4], *t.signals[1::2]]) for t in self._times)
        is_partitioned = any(site.share < 1 and site.ops for site in record.sites)
        self._pieces = [self._pieces_of(site, parts) for site, parts in enumerate(costs.parts)]
        self._end = max(*(times.end for times in self._times), *arrivals)
        self.catalog["totals"] = {
            "end_ns": self._end,
            "model": costs.model,
            "finished": not (record.halted or record.blocked),
            "has_xla_collectives": costs.has_xla_collectives or not is_partitioned,
            "peak_flops": chip.core_tflops * 1e12 * generation.cores_per_device,
            "peak_hbm_bytes": chip.hbm_gb_s * 1e9 / generation.devices_per_chip,
            "dma_latency_ns": chip.dma_latency_ns,
            **_work_done(record, costs),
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

    def _pieces_of(self, site: int, parts: Sequence[work.Part]) -> list[spans.Piece]:
        pieces, left_ns = [], self._costs[site]
        for frames, duration_ns, collective in parts:
            named = self._names.site_on(site, frames)
            pieces.append(spans.Piece(named, (frames[:1], collective), collective, left_ns))
            left_ns -= duration_ns
        return pieces

    @without_collection()
    def columns(self, table: str) -> Columns:
        rows = {
            "dmas": self._dmas,
            "semaphores": self._semaphores,
            "accesses": self._accesses,
            "spans": self._spans,
        }[table]
        columns = _columns(table, itertools.chain.from_iterable(map(rows, range(len(self._times)))))
        return _counted(columns) if table == "semaphores" else columns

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

    def _dmas(self, core: int) -> Iterator[Row]:
        happened, times, names = self._record.cores[core].events, self._times[core], self._names
        buffers, regions, semaphores = names.buffers, names.regions, names.semaphores
        critical, receiver = self._critical[core], self._record.receiver
        for position, transfer, sent, end in times.each_copy():
            copy = happened[position]
            assert type(copy) is Copy
            peer = receiver(copy)
            route = -1 if core == peer else names.routes[self._route(core, peer)]
            yield (
                core, position, copy.site, peer,
                buffers[copy.source], regions[copy.source_region],
                buffers[copy.target], regions[copy.target_region],
                semaphores[copy.sent], semaphores[copy.received],
                route, critical[position] >> 1, copy.size_bytes,
                times.at[position], transfer, sent, end,
            )  # fmt: skip

    def _semaphores(self, core: int) -> Iterator[Row]:
        """Until `_counted` has run, `value` is the change that the row makes."""
        happened, times = self._record.cores[core].events, self._times[core]
        number, at = self._names.semaphores, times.at
        signalled = zip(map(int, times.signals[::2]), times.signals[1::2], strict=True)
        arrivals = [(position, end, end) for position, end in signalled]
        arrivals += [(position, sent, end) for position, _, sent, end in times.each_copy()]
        for position, sent, arrived in arrivals:
            event = happened[position]
            operation = _SIGNAL if isinstance(event, Signal) else _DMA
            end = sent if isinstance(event, Copy) and event.sent is not None else arrived
            for semaphore, amount in self._record.credits(event):
                where = core, position, event.site, number[semaphore]
                yield *where, operation, amount, amount, at[position], end
                end = arrived
        released = {position: end for position, end, _, _ in times.each_stall()}
        for position, (event, start) in enumerate(zip(happened, at, strict=False)):
            if isinstance(event, Wait):
                where, end = (
                    (core, position, event.site, number[event.semaphore]),
                    released.get(position, start),
                )
                amounts = event.amount or event.taken, -event.taken
                yield *where, _WAIT, *amounts, start, end

    def _accesses(self, core: int) -> Iterator[Row]:
        names = self._names
        timed = zip(self._record.cores[core].events, self._times[core].at, strict=False)
        for position, (event, at) in enumerate(timed):
            if isinstance(event, OnRegion):
                part = names.buffers[event.buffer], names.regions[event.region]
                yield core, position, event.site, *part, _ACCESS[type(event)], at

    def _spans(self, core: int) -> Iterator[Row]:
        record, times, labels = self._record, self._times[core], self._names.labels
        found = itertools.chain(
            spans.activity(record, core, times, self._pieces, self._critical[core]),
            self._blocked(core),
            spans.structure(record, core, times, self._costs),
        )
        for event, site, kind, label, *rest in found:
            yield core, event, site, _KIND[kind], labels[label], *rest

    @functools.cached_property
    def _blocked_by_core(self) -> dict[int, Blocked]:
        return {one.at.core: one for one in self._record.blocked}

    def _blocked(self, core: int) -> Iterator[spans.Span]:
        if one := self._blocked_by_core.get(core):
            label = self._record.sites[one.site].name.replace("_", " ")
            if one.semaphore is not None:
                label = self._record.semaphores[one.semaphore].name
            times = self._times[core].end, self._end * 1.1 + 1
            yield spans.Span(one.at.position, one.site, "blocked", label, 0, *times)


def _counted(columns: Columns) -> Columns:
    """The rows by semaphore and time, with their changes turned into counts."""
    order = np.lexsort((columns["operation"], columns["end_ns"], columns["semaphore"]))
    columns = {name: values[order] for name, values in columns.items()}
    totals = np.cumsum(columns["value"])
    firsts = np.searchsorted(columns["semaphore"], columns["semaphore"])
    return columns | {"value": totals - (totals - columns["value"])[firsts]}
