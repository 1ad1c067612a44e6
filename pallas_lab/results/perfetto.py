"""The timeline in the Chrome trace format, which ui.perfetto.dev opens."""

import heapq
import json
import os
from collections.abc import Iterator
from typing import Any

from pallas_lab.files import replacing
from pallas_lab.results.trace import Trace

_TRACKS = {"kernel": "kernels", "step": "grid steps", "scope": "scopes", "print": "prints"}


class _Tracks:
    """A process for each device and a thread for each track, announced on first use."""

    def __init__(self) -> None:
        self._processes: dict[str, int] = {}
        self._threads: dict[tuple[str, str], int] = {}
        self._busy: dict[tuple[str, int], list[tuple[float, int]]] = {}
        self.metadata: list[dict[str, Any]] = []

    def process(self, device: str) -> int:
        if device not in self._processes:
            pid = self._processes[device] = len(self._processes) + 1
            self.metadata.append(
                {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": device}}
            )
        return self._processes[device]

    def ids(self, device: str, track: str) -> dict[str, int]:
        new = (device, track) not in self._threads
        ids = {
            "pid": self.process(device),
            "tid": self._threads.setdefault((device, track), len(self._threads) + 1),
        }
        if new:
            self.metadata.append({"ph": "M", "name": "thread_name", **ids, "args": {"name": track}})
        return ids

    def free_dma_track(self, row: Any) -> dict[str, int]:
        """Slices on one thread must nest, so DMAs that overlap take different threads."""
        busy = self._busy.setdefault((row.device, row.core), [])
        number = heapq.heappop(busy)[1] if busy and busy[0][0] <= row.start_ns else len(busy)
        heapq.heappush(busy, (row.end_ns, number))
        return self.ids(row.device, f"core {row.core} DMA {number}")


def _microseconds(time_ns: float) -> float:
    """Perfetto rounds each number to a nanosecond, so a length must come from rounded ends."""
    return round(time_ns) / 1e3


def _slice(row: Any, name: str, ids: dict[str, int], **details: Any) -> dict[str, Any]:
    length_ns = round(row.end_ns) - round(row.start_ns)
    times = {"ts": _microseconds(row.start_ns), "dur": _microseconds(length_ns)}
    source = {"line": f"{row.file}:{row.line}"} if row.line else {}
    return {"ph": "X", "name": name, "cat": row.kind, **ids, **times, "args": details | source}


def _events(trace: Trace, tracks: _Tracks) -> Iterator[dict[str, Any]]:
    row: Any
    for row in trace.spans.itertuples():
        ids = tracks.ids(row.device, f"core {row.core} {_TRACKS.get(row.kind, '')}".strip())
        yield _slice(
            row, row.name if row.kind in _TRACKS else f"{row.kind} {row.name}".strip(), ids
        )
    for number, row in enumerate(trace.dmas.itertuples()):
        name, ids = f"{row.source} -> {row.target}", tracks.free_dma_track(row)
        yield _slice(row, name, ids, bytes=row.size_bytes, to=row.target_device, hops=row.hops)
        if row.kind == "remote":
            arrival = {**tracks.ids(row.target_device, "arrivals"), "ts": _microseconds(row.end_ns)}
            flow = {"name": "remote copy", "cat": "remote", "id": number + 1}
            yield {"ph": "X", "name": row.target, "cat": "arrival", **arrival, "dur": 0.001}
            yield {"ph": "s", **flow, **ids, "ts": _microseconds(row.transfer_ns)}
            yield {"ph": "f", "bp": "e", **flow, **arrival}
    lanes = {lane["name"]: lane["device_name"] for lane in trace._catalog["lanes"]}
    for row in trace.semaphores.itertuples():
        name, pid = f"{row.semaphore} on {row.owner}", tracks.process(lanes[row.owner])
        yield {
            "ph": "C",
            "name": name,
            "pid": pid,
            "ts": _microseconds(row.end_ns),
            "args": {"count": row.value},
        }


def export(trace: Trace, path: str | os.PathLike[str]) -> None:
    tracks = _Tracks()
    with replacing(path) as file:
        file.write(
            b'{"displayTimeUnit": "ns", "otherData": {"times": "estimated"}, "traceEvents": [\n'
        )
        for event in _events(trace, tracks):
            file.write(json.dumps(event).encode() + b",\n")
        tracks.process("Pallas Lab (estimated times)")
        file.write(json.dumps(tracks.metadata)[1:].encode() + b"}\n")
