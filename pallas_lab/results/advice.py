"""Warnings about how a kernel moves its data."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pallas_lab.results.finding import Finding, Location
from pallas_lab.results.schema import SPAN_KINDS
from pallas_lab.results.trace import Columns
from pallas_lab.text import plural, size_text, time_text

_WORTH_SAYING = 0.05  # The part of the run's time that following the advice must save.
_FEW_COPIES = 3  # One copy at the start or end of a kernel has nothing to overlap with.
_MOST_SEARCH_STEPS = 100_000


def _location(catalog: dict[str, Any], site: int) -> tuple[Location, ...]:
    for file_number, line in catalog["sites"][site]["frames"][:1]:
        file = catalog["files"][file_number]
        source = "".join(file["text"].splitlines()[line - 1 : line]).strip()
        return (Location(file["path"], line, source, file["label"]),)
    return ()


def _warning(
    catalog: dict[str, Any], kind: str, site: int, message: str, hint: str, gain_ns: float
) -> Iterator[Finding]:
    """Nothing, if there is little to gain."""
    if (share := gain_ns / catalog["totals"]["end_ns"]) >= _WORTH_SAYING:
        message += (
            f"\nThe model predicts a gain of up to {time_text(gain_ns * 1e-9)} ({share:.0%})."
        )
        details = {"gain_seconds": float(gain_ns) * 1e-9}
        yield Finding(kind, message, hint, "warning", (), _location(catalog, site), details)


def _covered_ns(starts: np.ndarray, ends: np.ndarray) -> float:
    """The length of the union of some intervals."""
    order = np.argsort(starts)
    reached = np.maximum.accumulate(ends[order])
    return float((reached - np.maximum(starts[order], np.r_[0, reached[:-1]])).clip(0).sum())


def _slack_ns(catalog: dict[str, Any], dmas: Columns, spans: Columns, lane: int) -> float:
    """The time between a device's first and last copy, beyond its compute or its moving of data."""
    devices = np.array([one["device"] for one in catalog["lanes"]])
    if not (own := devices[dmas["lane"]] == devices[lane]).any():
        return 0
    starts, ends = dmas["transfer_ns"][own], dmas["sent_ns"][own]
    first, last = starts.min(), ends.max()
    computes = (spans["lane"] == lane) & (spans["kind"] == SPAN_KINDS.index("compute"))
    began, ended = (spans[name][computes].clip(first, last) for name in ("start_ns", "end_ns"))
    return last - first - max((ended - began).sum(), _covered_ns(starts, ends))


def _stalls(catalog: dict[str, Any], dmas: Columns, spans: Columns) -> Iterator[Finding]:
    """Looks at the last core to finish. A stall is put down to the DMA whose end ended it."""
    lane = max(range(len(catalog["lanes"])), key=lambda n: catalog["lanes"][n]["end_ns"])
    waits = (spans["lane"] == lane) & np.isin(
        spans["kind"], [SPAN_KINDS.index(k) for k in ("dma wait", "peer wait")]
    )
    computes = (spans["lane"] == lane) & (spans["kind"] == SPAN_KINDS.index("compute"))
    began = dict(
        zip(spans["end_ns"][waits].tolist(), spans["start_ns"][waits].tolist(), strict=True)
    )
    slack_ns = _slack_ns(catalog, dmas, spans, lane)
    by_line = collections.defaultdict(list)
    for row in np.flatnonzero(dmas["lane"] == lane).tolist():
        site = catalog["sites"][dmas["site"][row]]
        by_line[str(site["frames"][:1]), site["role"]].append(row)
    for (_, role), rows in by_line.items():
        start, transfer, sent, end, size = (
            dmas[c][rows] for c in ("start_ns", "transfer_ns", "sent_ns", "end_ns", "size_bytes")
        )
        waited_from = np.array(
            [
                began.get(a, began.get(b, b))
                for a, b in zip(sent.tolist(), end.tolist(), strict=True)
            ]
        )
        exposed, site_number = (end - waited_from).sum(), int(dmas["site"][rows[0]])
        latency = catalog["totals"]["dma_latency_ns"]
        if len(rows) < _FEW_COPIES:
            continue
        gain_ns = min(exposed, slack_ns)
        copies = plural(len(rows), "copy")
        at_once = not role and np.median(waited_from - start) < 0.1 * latency
        hidden_ns = gain_ns
        if at_once and dmas["peer"][rows[0]] != lane:
            # A ring forwards what it has just received, so only compute could hide the wait.
            between = computes & (spans["start_ns"] > start.min()) & (spans["end_ns"] < end.max())
            busy = (spans["end_ns"] - spans["start_ns"])[between].sum()
            hidden_ns = min(gain_ns, busy)
        if at_once:
            message = (
                f"{copies} are awaited as soon as they start, which costs "
                f"{time_text(exposed * 1e-9)}"
            )
            hint = "Start the next copy before you work on the current one, with a second buffer."
            yield from _warning(
                catalog, "copy-awaited-at-once", site_number, message, hint, hidden_ns
            )
        if np.median(sent - transfer) < latency / 2:
            message = (
                f"{copies} of {size_text(np.median(size))} spend more time starting than moving "
                "data"
            )
            hint = "Use larger blocks, or keep more copies in flight."
            yield from _warning(catalog, "small-dma", site_number, message, hint, gain_ns)


def physical_ring(chips: Sequence[int], links: Sequence[Sequence[int]]) -> list[int] | None:
    """An order of these chips in which each is linked to the next and the last to the first."""
    near: dict[int, set[int]] = {chip: set() for chip in chips}
    for a, b in links:
        if a in near and b in near:
            near[a].add(b)
    path, left, choices = [min(chips)], set(chips) - {min(chips)}, []

    def options() -> Iterator[int]:  # The chip with the fewest ways out goes first.
        return iter(sorted(near[path[-1]] & left, key=lambda chip: (len(near[chip] & left), chip)))

    choices.append(options())
    for _ in range(_MOST_SEARCH_STEPS):
        if not left and path[0] in near[path[-1]]:
            return path
        following = next(choices[-1], None) if near[path[0]] & left else None
        if following is not None:
            path.append(following)
            left.remove(following)
            choices.append(options())
        elif len(path) == 1:
            break
        else:
            left.add(path.pop())
            choices.pop()
    return None


def _detour_ns(catalog: dict[str, Any], dmas: Columns, spans: Columns) -> float:
    """The waiting that would go if each copy took one hop, over a link of its own."""
    hops = np.array([*map(len, catalog["routes"]), 0])[dmas["route"]]
    far = {name: values[hops > 0] for name, values in dmas.items()}
    travel_ns, latency_ns = far["end_ns"] - far["sent_ns"], far["transfer_ns"] - far["start_ns"]
    direct_ns = latency_ns.min() + far["sent_ns"] - far["transfer_ns"] + travel_ns / hops[hops > 0]
    taken, ideal = (
        np.bincount(far["lane"], ns) for ns in (far["end_ns"] - far["start_ns"], direct_ns)
    )
    waits = spans["kind"] == SPAN_KINDS.index("peer wait")
    waited = np.bincount(spans["lane"][waits], (spans["end_ns"] - spans["start_ns"])[waits], 1)
    return waited.max() * (1 - ideal[taken.argmax()] / taken.max())


def _rings(catalog: dict[str, Any], dmas: Columns, spans: Columns) -> Iterator[Finding]:
    lanes = catalog["lanes"]
    peers: dict[int, set[int]] = collections.defaultdict(set)
    farthest = (0, 0)
    columns = np.stack([dmas[name] for name in ("lane", "peer", "route", "site")], 1)
    for lane, peer, route, site in np.unique(columns[dmas["route"] >= 0], axis=0).tolist():
        if (a := lanes[lane]["chip"]) != (b := lanes[peer]["chip"]):
            peers[a].add(b)
            peers[b].add(a)
            farthest = max(farthest, (len(catalog["routes"][route]), site))
    hops, site = farthest
    logical = [(a, b) for a in peers for b in peers[a]]
    if hops < 2 or any(len(near) != 2 for near in peers.values()):
        return
    order = (
        physical_ring(list(peers), catalog["topology"]["links"])
        if physical_ring(list(peers), logical)
        else None
    )
    hint = "No order of these chips is a ring: use an axis that wraps round, or send both ways."
    if order:
        ids = {
            chip: sorted({one["device"] for one in lanes if one["chip"] == chip}) for chip in order
        }
        devices = list(itertools.chain.from_iterable(ids.values()))
        hint = (
            "This order is one: topology.mesh(shape, devices=[topology.devices[i] for i in "
            f"{devices}])."
        )
    yield from _warning(
        catalog,
        "ring-not-physical",
        site,
        f"the ring is not a physical one: some neighbours are {hops} hops apart",
        hint,
        _detour_ns(catalog, dmas, spans),
    )


def advise(catalog: dict[str, Any], tables: dict[str, Columns]) -> list[Finding]:
    # A BlockSpec that serves an input and an output would be warned of twice.
    stalls = {(f.kind, f.locations): f for f in _stalls(catalog, tables["dmas"], tables["spans"])}
    return [*stalls.values(), *_rings(catalog, tables["dmas"], tables["spans"])]
