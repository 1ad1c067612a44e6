"""Where a run's estimated time goes."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from pallas_lab.results.accuracy import basis_text, is_subcore
from pallas_lab.results.advice import advise
from pallas_lab.results.finding import Finding
from pallas_lab.results.schema import SPAN_KINDS
from pallas_lab.results.trace import Columns, Trace
from pallas_lab.text import size_text, table_text, time_text

if TYPE_CHECKING:
    import pandas as pd

_SATURATED = 0.7
_AT_THE_LIMIT = 0.8  # Of the peak; HBM is taken to reach 87% of it.
_BUSY = 0.9
_MOSTLY = 0.5


@dataclasses.dataclass(frozen=True)
class Link:
    """An ICI link in one direction, between chips given by their coordinates."""

    source: tuple[int, ...]
    target: tuple[int, ...]
    size_bytes: int
    busy_fraction: float


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """Estimates. The three parts of the time are those of the last core to finish.

    Attributes:
      bound: `compute`, `memory`, `latency`, `network` or `peers`. Empty if it did not finish.
      total_seconds: None if it did not finish. The parts are then those before it stopped.
      model, basis: `counts` or `bundles`; and in words, with the error measured for the chip.
      verdict: What bounds the kernel, in a sentence.
      flops: Of matmuls, for each device.
      hbm_bytes: Moved by DMAs and by XLA's operations, for each device.
      flops_fraction, hbm_fraction: Of the device's peak rates: its position on the roofline.
      ridge_flops_per_byte: The intensity above which a kernel can be bound by compute.
      critical_path: Seconds on the critical path, by kind and source line.
    """

    total_seconds: float | None
    compute_seconds: float
    exposed_dma_seconds: float
    peer_wait_seconds: float
    bound: str
    verdict: str
    flops: float
    hbm_bytes: float
    flops_fraction: float
    hbm_fraction: float
    ridge_flops_per_byte: float
    busiest_link: Link | None
    critical_path: "pd.DataFrame"
    warnings: list[Finding]
    model: str
    basis: str

    def rows(self) -> list[tuple[str, str]]:
        """The figures as labelled text."""

        def share(seconds: float) -> str:
            return f"{time_text(seconds)} ({seconds / (self.total_seconds or 1):.0%})"

        if self.total_seconds is None:
            return []
        intensity = self.flops / (self.hbm_bytes or 1)
        rows = [
            ("Estimated time", f"{time_text(self.total_seconds)} from {self.model}"),
            ("Compute", share(self.compute_seconds)),
            ("Exposed DMA", share(self.exposed_dma_seconds)),
            ("Waiting for peers", share(self.peer_wait_seconds)),
            ("Of peak FLOP/s", f"{self.flops_fraction:.0%}"),
            ("Of HBM bandwidth", f"{self.hbm_fraction:.0%}"),
            ("FLOPs per byte", f"{intensity:,.0f} (ridge {self.ridge_flops_per_byte:,.0f})"),
        ]
        if link := self.busiest_link:
            load = f"{size_text(link.size_bytes)}, busy {link.busy_fraction:.0%}"
            rows.append(("Busiest link", f"{link.source} to {link.target}: {load}"))
        return rows

    def __repr__(self) -> str:
        if self.total_seconds is None:
            return self.verdict
        path = [
            (
                "",
                time_text(row.seconds),
                row.kind,
                f"{row.file}, line {row.line}" if row.line else "",
            )
            for row in self.critical_path.head(5).itertuples()
        ]
        critical = "Critical path:\n" + table_text(path, right=[1])
        return "\n\n".join(
            [self.verdict, table_text(self.rows()), critical, self.basis, *map(str, self.warnings)]
        )


def _busiest_link(catalog: dict[str, Any], dmas: Columns) -> Link | None:
    topology, routed = catalog["topology"], dmas["route"] >= 0
    loads = np.zeros((len(topology["links"]), 2))
    amounts = dmas["size_bytes"], dmas["sent_ns"] - dmas["transfer_ns"]
    sums = [
        np.bincount(dmas["route"][routed], each[routed], len(catalog["routes"])) for each in amounts
    ]
    for route, *load in zip(catalog["routes"], *sums, strict=True):
        loads[route] += load
    if not loads.any():
        return None
    busiest = int(loads[:, 1].argmax())
    source, target = (
        tuple(topology["chips"][c]["coords"][: len(topology["shape"])])
        for c in topology["links"][busiest]
    )
    return Link(
        source, target, int(loads[busiest, 0]), loads[busiest, 1] / catalog["totals"]["end_ns"]
    )


def _critical_path(trace: Trace) -> "pd.DataFrame":
    """A critical stall is counted from when the path reaches it, which is after its cause."""
    spans = trace._table("spans")
    chosen = {name: values[spans["critical"] > 0] for name, values in spans.items()}
    table = trace._frame(chosen, {"kind": np.array(SPAN_KINDS)[chosen["kind"]]}).sort_values(
        "end_ns"
    )
    table["seconds"] = np.diff(table["end_ns"], prepend=0) * 1e-9
    total = (
        table.fillna({"file": ""})
        .groupby(["kind", "file", "line"], as_index=False)["seconds"]
        .sum()
    )
    return total.sort_values("seconds", ascending=False, ignore_index=True)


def _subcores_share(catalog: dict[str, Any], spans: Columns) -> float:
    """Of the critical path, counted as `_critical_path` does."""
    critical = np.flatnonzero(spans["critical"])
    critical = critical[np.argsort(spans["end_ns"][critical])]
    lengths_ns = np.diff(spans["end_ns"][critical], prepend=0)
    subcores = np.array(list(map(is_subcore, catalog["lanes"])))
    return float(lengths_ns[subcores[spans["lane"][critical]]].sum() / (lengths_ns.sum() or 1))


def _parts(seconds: dict[str, float]) -> dict[str, float]:
    kinds = {
        "compute": ("compute", "delay"),
        "dma": ("dma wait",),
        "peers": ("peer wait", "collective"),
    }
    return {part: sum(seconds.get(kind, 0.0) for kind in own) for part, own in kinds.items()}


def _bound(
    largest: str,
    parts: dict[str, float],
    total: float,
    mxu: float,
    hbm: float,
    link: Link | None,
    peers: str,
) -> tuple[str, str]:
    """`largest` is the part with most of the critical path."""
    share = f"{parts[largest] / total:.0%} of the time"
    waits_for_hbm = hbm > _SATURATED and parts["compute"] < _BUSY * total
    if largest != "peers" and (waits_for_hbm or hbm > max(_AT_THE_LIMIT, mxu)):
        return "memory", f"Bound by HBM bandwidth: it moves data at {hbm:.0%} of the peak rate."
    if largest == "compute":
        return "compute", f"Bound by compute: the core works {share}, at {mxu:.0%} of peak FLOP/s."
    if largest == "dma":
        return (
            "latency",
            f"Bound by DMA latency: the core waits for its copies {share}, with HBM at {hbm:.0%} "
            "of its peak rate.",
        )
    if link and link.busy_fraction > _SATURATED:
        return (
            "network",
            f"Bound by the links: the busiest is in use {link.busy_fraction:.0%} of the time.",
        )
    return "peers", f"Bound by waiting for {peers}, {share}."


def summarize(trace: Trace, finished: bool = True) -> Summary:
    tables = {name: trace._table(name) for name in ("dmas", "spans")}
    catalog, spans = trace._catalog, tables["spans"]
    totals, lanes = catalog["totals"], catalog["lanes"]
    total = totals["end_ns"] * 1e-9
    last = spans["lane"] == max(range(len(lanes)), key=lambda n: lanes[n]["end_ns"])
    sums = np.bincount(
        spans["kind"][last], (spans["end_ns"] - spans["start_ns"])[last], len(SPAN_KINDS)
    )
    parts = _parts(dict(zip(SPAN_KINDS, (sums * 1e-9).tolist(), strict=True)))
    path = _critical_path(trace)
    critical = _parts(path.groupby("kind")["seconds"].sum().to_dict())
    # Work that hides nearly every copy bounds the kernel, whichever of the two ends last.
    is_busy = parts["compute"] >= _BUSY * total
    largest = "compute" if is_busy else max(critical, key=critical.__getitem__)
    devices, span = len({lane["device"] for lane in lanes}), total or 1
    flops, hbm_bytes = totals["flops"] / devices, totals["hbm_bytes"] / devices
    mxu, hbm = flops / span / totals["peak_flops"], hbm_bytes / span / totals["peak_hbm_bytes"]
    link = _busiest_link(catalog, tables["dmas"])
    peers = "other devices" if devices > 1 else "the chip's other cores"
    bound, verdict = _bound(largest, parts, span, mxu, hbm, link, peers)
    if bound != "memory" and (share := _subcores_share(catalog, spans)) > _MOSTLY:
        bound, verdict = (
            "peers",
            f"Bound by the SparseCore: with its launch, {share:.0%} of the time.",
        )
    finished = finished and totals.get("finished", not catalog["blocked"])
    if not finished:
        bound, verdict = "", "The run did not finish, so it has no estimated time."
    basis = basis_text(catalog)
    if not totals.get("has_xla_collectives", True):
        basis += " They leave out the collectives that XLA adds, which lab.estimate counts."
    return Summary(
        total_seconds=total if finished else None,
        compute_seconds=parts["compute"],
        exposed_dma_seconds=parts["dma"],
        peer_wait_seconds=parts["peers"],
        bound=bound,
        verdict=verdict,
        flops=flops,
        hbm_bytes=hbm_bytes,
        flops_fraction=mxu,
        hbm_fraction=hbm,
        ridge_flops_per_byte=totals["peak_flops"] / totals["peak_hbm_bytes"],
        busiest_link=link,
        critical_path=path,
        warnings=advise(catalog, tables) if finished else [],
        model=totals["model"],
        basis=basis,
    )
