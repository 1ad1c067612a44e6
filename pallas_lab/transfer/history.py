"""The log of this process's transfers."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from pallas_lab.results.display import Viewed
from pallas_lab.text import plural, size_text, table_text, time_text

if TYPE_CHECKING:
    import pandas as pd

MOST_ENTRIES = 1000
COLUMNS = ("name", "direction", "peer", "arrays", "size", "time", "throughput", "result")
_ROWS_PRINTED = 30


@dataclasses.dataclass
class Transfer:
    """One tree sent or pulled. Its times are measured.

    Attributes:
      direction: `send` or `pull`.
      start_seconds: Since the epoch.
      seconds: From the first word to the last byte, or so far.
      setup_seconds: The part of that before any array moved.
      size_bytes: What was agreed on. A replicated shard counts once.
      arrived_bytes: How much of that is known to be there.
      status: `running`, `done` or `failed`.
    """

    direction: str
    name: str
    peer: str
    start_seconds: float = dataclasses.field(default_factory=time.time)
    seconds: float = 0.0
    setup_seconds: float | None = None
    arrays: int = 0
    size_bytes: int = 0
    arrived_bytes: int = 0
    status: str = "running"
    error: str = ""
    _began: float = dataclasses.field(default_factory=time.perf_counter, repr=False)

    @property
    def bytes_per_second(self) -> float | None:
        return self.size_bytes / self.seconds if self.status == "done" and self.seconds else None

    def elapsed(self) -> float:
        return time.perf_counter() - self._began if self.status == "running" else self.seconds

    def begin(self) -> None:
        self.setup_seconds = self.elapsed()

    def arrived(self, size_bytes: int) -> None:
        self.arrived_bytes += size_bytes

    def cells(self) -> tuple[str, ...]:
        """One for each of `COLUMNS`."""
        rate = f"{size_text(self.bytes_per_second)}/s" if self.bytes_per_second else ""
        amounts = f"{self.arrays:,}", size_text(self.size_bytes), time_text(self.seconds), rate
        return self.name, self.direction, self.peer, *amounts, self.error or self.status


_entries: collections.deque[Transfer] = collections.deque(maxlen=MOST_ENTRIES)


def describe(error: BaseException) -> str:
    return "Interrupted." if isinstance(error, KeyboardInterrupt) else str(error) or repr(error)


@contextlib.contextmanager
def recording(direction: str, name: str, peer: str) -> Iterator[Transfer]:
    entry = Transfer(direction, name, peer)
    _entries.append(entry)
    try:
        yield entry
    except BaseException as error:
        entry.seconds, entry.error, entry.status = entry.elapsed(), describe(error), "failed"
        raise
    entry.seconds, entry.arrived_bytes, entry.status = entry.elapsed(), entry.size_bytes, "done"


class TransferLog(Viewed):
    """A sequence of `Transfer`s, oldest first. At the end of a cell it displays as a timeline."""

    def __init__(self, entries: Sequence[Transfer]) -> None:
        self.entries = [dataclasses.replace(entry, seconds=entry.elapsed()) for entry in entries]

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, position: int) -> Transfer:
        return self.entries[position]

    @property
    def table(self) -> "pd.DataFrame":
        """One row a transfer."""
        import pandas as pd

        names = [f.name for f in dataclasses.fields(Transfer) if f.repr] + ["bytes_per_second"]
        return pd.DataFrame([[getattr(e, n) for n in names] for e in self.entries], columns=names)

    def headline(self) -> str:
        if not self.entries:
            return "No transfer yet"
        parts = [plural(len(self), "transfer")]
        for direction, word in (("send", "sent"), ("pull", "pulled")):
            if size := sum(e.arrived_bytes for e in self.entries if e.direction == direction):
                parts.append(f"{size_text(size)} {word}")
        if failed := sum(entry.status == "failed" for entry in self.entries):
            parts.append(f"{failed:,} failed")
        return ", ".join(parts)

    def __repr__(self) -> str:
        if not self.entries:
            return self.headline()
        rows = [entry.cells() for entry in self.entries[-_ROWS_PRINTED:]]
        cut = f"; the last {len(rows)}:" if len(rows) < len(self) else ""
        return f"{self.headline()}{cut}\n\n{table_text([COLUMNS, *rows], right=(3, 4, 5, 6))}"


def log(*, clear: bool = False) -> TransferLog:
    """The latest 1,000 transfers of this process, as they stand now. `clear` starts afresh."""
    found = TransferLog(list(_entries))
    if clear:
        _entries.clear()
    return found
