"""Gathers and scatters: DMAs that pick rows by their ids, at a cost that follows those rows."""

import math

import numpy as np

from pallas_lab.program.ir import bits
from pallas_lab.record.faults import Fault, stop, unsupported
from pallas_lab.simulator.buffers import Buffer, Semaphore
from pallas_lab.simulator.core import Core
from pallas_lab.simulator.dma_engine import start_copy
from pallas_lab.simulator.windows import Steps, Window, address


class Rows:
    """Some indices along the first axis of a view, which may repeat."""

    def __init__(self, site: int, view: Window, rows: np.ndarray) -> None:
        if (strided := view.as_strided()) is None:
            raise unsupported(site, "an indirect DMA through this reshape or bitcast")
        self.buffer, self._strided, self._rows, self._dtype = view.buffer, strided, rows, view.dtype
        self._shape = (len(rows), *view.shape[1:])
        self.region = strided.region_of_rows(rows, view.buffer.var.shape)

    def _data(self) -> np.ndarray:
        self.buffer.data = np.ascontiguousarray(self.buffer.data)
        return self.buffer.data

    def peek(self) -> np.ndarray:
        return self._strided.read(self._data(), self._dtype, self._rows)

    def put(self, values: np.ndarray) -> None:
        self._strided.write(self._data(), values, self._rows)
        self.buffer.cover(self.region)

    def add(self, values: np.ndarray) -> None:
        """Rows with one id all count."""
        _, first, same = np.unique(self._rows, return_index=True, return_inverse=True)
        totals = self.peek()[first]
        np.add.at(totals, same, values.reshape(self._shape))
        self.put(totals[same])


def regular(site: int, buffer: Buffer, steps: Steps) -> Window:
    """A view by its strides even in the plain mode, which could not list a whole table."""
    return Window(buffer, address(buffer.var, site, steps))


def _check_ids(site: int, table: Window, ids: np.ndarray, local: Window) -> None:
    if ids.shape != local.shape[:1] or math.prod(table.shape[1:]) != math.prod(local.shape[1:]):
        message = (
            f"an indirect DMA moves {ids.size} rows of {list(table.shape[1:])} to or from "
            f"{list(local.shape)} of {local.buffer.var.name}"
        )
        raise stop("out-of-bounds", site, message, "Give the VMEM side one row for each id.")


def _check_range(site: int, table: Window, ids: np.ndarray) -> None:
    if (outside := ids[(ids < 0) | (ids >= table.shape[0])]).size:
        message = (
            f"the id {outside[0]} is outside the {table.shape[0]:,} rows of {table.buffer.var.name}"
        )
        hint = (
            "Ids are neither clamped nor wrapped. Skip padding with plsc.Indices(ignored_value=)."
        )
        raise stop("out-of-bounds", site, message, hint)


def _check_repeats(core: Core, site: int, ids: np.ndarray, source: Rows) -> None:
    _, first, same = np.unique(ids, return_index=True, return_inverse=True)
    if first.size < ids.size and source.buffer.data is not None:
        rows = source.peek()
        if rows.tobytes() != rows[first[same]].tobytes():
            message = (
                "one scatter sends different rows to the same id\nNothing says which one stays."
            )
            hint = "Merge rows with one id first, or add them with add=True."
            core.report(Fault("race", site, message, hint, severity="warning"))


def start_indirect(
    core: Core,
    site: int,
    table: Window,
    local: Window,
    listed: Window | np.ndarray,
    ignored: int | None,
    received: Semaphore,
    is_gather: bool,
    adds: bool,
) -> None:
    """`local` is the VMEM side. Rows that are ignored stay as they are, but count as bytes."""
    reading = None
    if isinstance(listed, Window):
        listed.buffer.shared, reading = True, (listed.buffer.id, listed.region)
        core.touch(site, listed.buffer, listed.region, "read")
    ids = listed.read() if isinstance(listed, Window) else listed
    _check_ids(site, table, ids, local)
    kept = np.arange(ids.size) if ignored is None else np.flatnonzero(ids != ignored)
    _check_range(site, table, ids := ids[kept])
    far, near = Rows(site, table, ids), Rows(site, local, kept)
    if not is_gather and not adds:
        _check_repeats(core, site, ids, near)
    source, target = (far, near) if is_gather else (near, far)
    size_bytes = math.prod(local.shape) * bits(local.dtype) // 8
    start_copy(core, site, source, target, size_bytes, None, received, adds, reading)
