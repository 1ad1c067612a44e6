"""Buffers, semaphores, and which of a buffer's elements have been written."""

import functools
import math
from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_lab.primitives.faults import Fault
from pallas_lab.program.ir import Var
from pallas_lab.simulator import regions, windows
from pallas_lab.simulator.regions import Region
from pallas_lab.text import slice_text


@functools.cache
def garbage_value(dtype: Any, kind: str) -> Any:
    """What unwritten memory holds: `nan` (integers: the maximum), `high`, `low` or `zero`."""
    if kind == "zero" or dtype.kind == "b":
        return np.array(kind in ("nan", "high"), np.float32).astype(dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        low, high = int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
        return np.array(
            {"nan": high, "high": high // 2 - 1 | 1, "low": low // 2 + (low == 0) * 2}[kind]
        ).astype(dtype)
    large = min(float(jnp.finfo(dtype).max) / 2, 2.0**40)
    return np.array({"nan": np.nan, "high": large, "low": -large}[kind]).astype(dtype)


class Semaphore:
    """Counts bytes or signals. Only its own core waits on it."""

    __slots__ = ("buffer", "core", "counts_bytes", "position", "value", "waiter")

    def __init__(self, buffer: "Buffer", position: int) -> None:
        self.buffer, self.position, self.core = buffer, position, buffer.core
        self.value = 0
        self.waiter: Any = None
        self.counts_bytes = buffer.var.semaphore == "dma"

    def credit(self, size_bytes: int) -> int:
        """What a DMA adds. A regular semaphore gets one signal from a copy that is not empty."""
        return size_bytes if self.counts_bytes else min(size_bytes, 1)

    @property
    def kind(self) -> str:
        return self.buffer.var.semaphore or ""

    @property
    def name(self) -> str:
        var = self.buffer.var
        return var.name + _index_text(self.position, var.shape)


class Buffer:
    """An array or an array of semaphores, in the memory of one core.

    Attributes:
      key: The same for the same allocation on every core.
      core: The number of the core that owns it; for HBM, of the device's first core.
      data: None once released, or if its values are not computed.
      given: It began with values, as an operand does, and not with garbage.
      written: Regions known to be written, or None if all of it is.
      shared: Something other than its own core or grid pipeline reaches it, so it can race.
    """

    __slots__ = (
        "_mask",
        "_unmasked",
        "core",
        "data",
        "given",
        "key",
        "on_device",
        "shared",
        "var",
        "written",
    )

    def __init__(self, key: Hashable, var: Var, core: int, on_device: bool) -> None:
        self.key, self.var, self.core, self.on_device = key, var, core, on_device
        self.data: Any = None
        self.written: set[Region] | None = None
        self.shared = self.given = False
        self._mask: np.ndarray | None = None
        self._unmasked: list[Region] = []
        if var.semaphore:
            self.data = [Semaphore(self, position) for position in range(math.prod(var.shape))]

    def describe(self, region: Region) -> str:
        return self.var.name + slice_text(regions.bounds(region), self.var.shape)

    def window(self, site: int, steps: windows.Steps, mask: Any = None) -> windows.Window:
        """Raises an out-of-bounds fault if the view is not inside the buffer."""
        return windows.Window(self.data, windows.address(self.var, site, steps, mask))

    def semaphore_at(self, site: int, steps: windows.Steps) -> Semaphore:
        place = windows.address(self.var, site, steps)
        if math.prod(place.shape) != 1:
            message = f"{math.prod(place.shape)} semaphores of {self.var.name} are used as one"
            raise Fault("unsupported", site, message, "Pick one with .at[...].")
        starts = regions.bounds(place.region)[::2]
        return self.data[np.ravel_multi_index(starts, self.var.shape) if starts else 0]

    def release(self) -> None:
        self.data = self.written = self._mask = None
        self._unmasked = []

    def forget(self) -> None:
        """Marks every element as unwritten."""
        self.written, self._mask, self._unmasked = set(), None, []

    def forget_slot(self, slot: int) -> None:
        """Marks `buffer[slot]` as unwritten."""
        if self.written is None:
            self._mask, self.written = np.ones(self.var.shape, bool), set()
        if self._mask is not None or any(
            type(r) is not tuple or r[1] - r[0] > 1 for r in self.written
        ):
            self._written_mask()[slot] = False
            self.written.clear()
        else:
            self.written = {region for region in self.written if region[0] != slot}  # type: ignore[index]
            self._unmasked = list(self.written)

    def cover(self, region: Region) -> None:
        """Marks a region as written."""
        assert self.written is not None
        if region not in self.written:
            if region == regions.whole(self.var.shape):
                self.written = self._mask = None
            else:
                self.written.add(region)
                self._unmasked.append(region)

    def _written_mask(self) -> np.ndarray:
        if self._mask is None:
            self._mask = np.zeros(self.var.shape, bool)
        while self._unmasked:
            array, index = regions.within(self._mask, self._unmasked.pop())
            array[index] = True
        return self._mask

    def unwritten_in(self, region: Region) -> Region | None:
        """A box around the region's unwritten elements, or None if it has none."""
        if self.written is None:
            return None
        mask, index = regions.within(self._written_mask(), region)
        written = mask[index]
        if written.all():
            self.written.add(region)
            return None
        if not isinstance(region, tuple):
            return region
        box: list[int] = []
        for axis, start in enumerate(region[::2]):
            gaps = np.flatnonzero(~written.all(tuple(n for n in range(written.ndim) if n != axis)))
            box += [start + int(gaps[0]), start + int(gaps[-1]) + 1]
        return tuple(box)


@functools.lru_cache(maxsize=4096)
def _index_text(position: int, shape: tuple[int, ...]) -> str:
    return f"[{', '.join(map(str, np.unravel_index(position, shape)))}]" if shape else ""
