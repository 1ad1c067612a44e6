"""Checks that a trace read from a file hangs together."""

from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from pallas_lab.results import schema
from pallas_lab.results.trace import Columns


def _within(what: str, values: Iterable[int], low: int, count: int) -> None:
    array = values if isinstance(values, np.ndarray) else np.array(list(values), np.int64)
    if array.size and not low <= array.min() <= array.max() < count:
        raise ValueError(f"{what} points outside its list")


def check_trace(catalog: dict[str, Any], tables: dict[str, Columns]) -> None:
    """Raises ValueError, KeyError, TypeError or `msgspec.ValidationError` if it does not."""
    msgspec.convert(catalog, schema.Catalog)
    for name, table in tables.items():
        if len({values.shape for values in table.values()}) != 1 or table["lane"].ndim != 1:
            raise ValueError(f"the columns of {name} differ in length")
        for column, values in table.items():
            last = column.rpartition("_")[2]
            if listing := schema.POINTERS.get(last) or schema.OPTIONAL_POINTERS.get(last, ""):
                _within(column, values, -(last in schema.OPTIONAL_POINTERS), len(catalog[listing]))
            elif column in ("operation", "kind"):
                _within(column, values, 0, len(schema.CODES[name]))
            elif not np.isfinite(values).all():
                raise ValueError(f"{column} is not finite")
    topology = catalog["topology"]
    _within(
        "a frame",
        (file for site in catalog["sites"] for file, _ in site["frames"]),
        0,
        len(catalog["files"]),
    )
    _within(
        "a route",
        (link for route in catalog["routes"] for link in route),
        0,
        len(topology["links"]),
    )
    chips = [
        *(lane["chip"] for lane in catalog["lanes"]),
        *(c for link in topology["links"] for c in link),
    ]
    _within("a chip", chips, 0, len(topology["chips"]))
    scattered = (one["region"] for one in catalog.get("scattered", ()))
    _within("a list of cells", scattered, 0, len(catalog["regions"]))
    owned = (*catalog["buffers"], *catalog["semaphores"], *catalog["blocked"])
    _within("an owner", (entry["lane"] for entry in owned), 0, len(catalog["lanes"]))
