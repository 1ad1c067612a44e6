"""The timeline of a run, as tables. `schema.py` describes what lies underneath."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from pallas_lab.collector import without_collection
from pallas_lab.results.schema import ACCESS_OPERATIONS, SEMAPHORE_OPERATIONS, SPAN_KINDS, TABLES
from pallas_lab.text import slice_text

if TYPE_CHECKING:
    import pandas as pd

Columns = dict[str, np.ndarray]


class Source(Protocol):
    """Gives a table's columns; the catalog's lists may grow as it does."""

    catalog: dict[str, Any]

    def columns(self, table: str) -> Columns: ...


def _built_once(build: Callable[["Trace"], "pd.DataFrame"]) -> Callable[["Trace"], "pd.DataFrame"]:
    @functools.wraps(build)
    def copy(trace: "Trace") -> "pd.DataFrame":
        if build.__name__ not in trace._frames:
            trace._frames[build.__name__] = build(trace)
        return trace._frames[build.__name__].copy()

    return copy


class Trace:
    """What happened when, one row an event. The times are estimates.

    Each table is a `pandas.DataFrame`, built on first use.
    """

    def __init__(self, open_source: Callable[[], Source]) -> None:
        self._open_source = open_source
        self._columns: dict[str, Columns] = {}
        self._frames: dict[str, pd.DataFrame] = {}

    @functools.cached_property
    def _source(self) -> Source:
        return self._open_source()

    def _twin(self) -> "Trace":
        """Shares the work of building the tables, of which each holder gets a copy."""
        twin = Trace(lambda: self._source)
        twin._columns, twin._frames = self._columns, self._frames
        return twin

    @property
    def _catalog(self) -> dict[str, Any]:
        return self._source.catalog

    def _table(self, table: str) -> Columns:
        if table not in self._columns:
            self._columns[table] = self._source.columns(table)
        return self._columns[table]

    def _everything(self) -> tuple[dict[str, Any], dict[str, Columns]]:
        """The whole catalog and every table."""
        tables = {table: self._table(table) for table in TABLES}
        return self._catalog, tables

    def _names(self, listing: str, rows: np.ndarray, key: str = "name") -> np.ndarray:
        entries = self._catalog[listing]
        return np.array([*(entry[key] for entry in entries), None], object)[rows]

    def _parts(self, buffers: np.ndarray, regions: np.ndarray) -> np.ndarray:
        listed, boxes = self._catalog["buffers"], self._catalog["regions"]
        count = max(len(boxes), 1)
        pairs, positions = np.unique(buffers * np.int64(count) + regions, return_inverse=True)
        used = ((listed[pair // count], boxes[pair % count]) for pair in pairs.tolist())
        texts = [b["name"] + slice_text(box[: 2 * len(b["shape"])], b["shape"]) for b, box in used]
        return np.array(texts, object)[positions]

    def _grid_steps(self, table: Columns) -> np.ndarray:
        spans, labels = self._table("spans"), self._catalog["labels"]
        is_step = spans["kind"] == SPAN_KINDS.index("step")
        rows = np.flatnonzero(is_step | (spans["kind"] == SPAN_KINDS.index("kernel")))
        begun = (spans["lane"][rows].astype(np.int64) << 32) + spans["event"][rows]
        rows, begun = rows[np.argsort(begun)], np.sort(begun)
        steps = np.empty(len(rows) + 1, object)
        steps.fill(())
        for n in np.flatnonzero(is_step[rows]):
            steps[n] = tuple(map(int, labels[spans["label"][rows[n]]].strip("()").split(",")))
        moments = (table["lane"].astype(np.int64) << 32) + table["event"]
        latest = np.searchsorted(begun, moments, "right") - 1
        is_own = np.append(spans["lane"][rows], -1)[latest] == table["lane"]
        return steps[np.where(is_own, latest, -1)]

    @without_collection()
    def _frame(self, table: Columns, own: dict[str, Any]) -> "pd.DataFrame":
        import pandas as pd

        catalog, lane, site = self._catalog, table["lane"], table["site"]
        frames = [entry["frames"][0] if entry["frames"] else (-1, 0) for entry in catalog["sites"]]
        files, lines = np.array([*frames, (-1, 0)]).T
        times = {name: values for name, values in table.items() if name.endswith("_ns")}
        where = {
            "device": self._names("lanes", lane, "device_name"),
            "core": self._names("lanes", lane, "index").astype(int),
        }
        source = {"file": self._names("files", files[site], "label"), "line": lines[site]}
        order = np.argsort(table["start_ns"], kind="stable")
        return pd.DataFrame(
            {name: values[order] for name, values in (where | own | times | source).items()},
            copy=False,
        )

    @functools.cached_property
    @_built_once
    def dmas(self) -> "pd.DataFrame":
        """Every DMA, the grid pipeline's included."""
        table = self._table("dmas")
        hops = np.array([*map(len, self._catalog["routes"]), 0])[table["route"]]
        roles = self._names("sites", table["site"], "role")
        own = {
            "kind": np.where(
                table["peer"] != table["lane"], "remote", np.where(roles == "", "local", roles)
            ),
            "source": self._parts(table["source_buffer"], table["source_region"]),
            "target": self._parts(table["target_buffer"], table["target_region"]),
            "target_device": self._names("lanes", table["peer"], "device_name"),
            "semaphore": self._names("semaphores", table["receive_semaphore"]),
            "size_bytes": table["size_bytes"].astype(np.int64),
            "hops": hops,
            "critical": table["critical"].astype(bool),
        }
        return self._frame(table, own)

    @functools.cached_property
    @_built_once
    def semaphores(self) -> "pd.DataFrame":
        """Every signal, DMA credit and wait, with the count after it."""
        table = self._table("semaphores")
        owners = self._names("semaphores", table["semaphore"], "lane").astype(int)
        own = {
            "semaphore": self._names("semaphores", table["semaphore"]),
            "owner": self._names("lanes", owners),
            "operation": np.array(SEMAPHORE_OPERATIONS)[table["operation"]],
            "amount": table["amount"].astype(np.int64),
            "value": table["value"].astype(np.int64),
        }
        return self._frame(table, own)

    @functools.cached_property
    @_built_once
    def accesses(self) -> "pd.DataFrame":
        """Every load and store, and each time that a pipeline slot became garbage again.

        `step` is the grid indices, as a tuple that is empty outside a grid.
        """
        table = self._table("accesses")
        own = {
            "operation": np.array(ACCESS_OPERATIONS)[table["operation"]],
            "ref": self._parts(table["buffer"], table["region"]),
            "space": self._names("buffers", table["buffer"], "space"),
            "step": self._grid_steps(table),
        }
        return self._frame(table, own)

    @functools.cached_property
    @_built_once
    def spans(self) -> "pd.DataFrame":
        """Compute and stalls, and over them kernels, grid steps, named scopes and prints."""
        table = self._table("spans")
        own = {
            "kind": np.array(SPAN_KINDS)[table["kind"]],
            "name": np.array([*self._catalog["labels"], ""], object)[table["label"]],
            "critical": table["critical"].astype(bool),
        }
        return self._frame(table, own)

    def __repr__(self) -> str:
        return "Trace(dmas, semaphores, accesses, spans)"
