"""Samples of what events loaded, stored or copied, from replays of the run."""

import collections
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pallas_lab.results.saving import Values

Stamp = tuple[int, int]
_CACHE_BYTES = 64 << 20


def real(array: np.ndarray) -> np.ndarray | None:
    """The array in a type that a browser has, or None if it does not hold real numbers."""
    if array.dtype.kind in "cOSU" or array.dtype.names:
        return None
    return array if array.dtype.kind in "biuf" else array.astype(np.float32)


def plane(array: np.ndarray) -> np.ndarray:
    """With all the leading axes as rows."""
    return array.reshape(-1, array.shape[-1] if array.ndim else 1)


def spread(size: int, most: int) -> np.ndarray:
    """Evenly spaced indices."""
    return np.arange(min(size, most)) * size // min(size, most)


class Sampler:
    """Remembers the latest values, so that moving the cursor seldom needs a replay."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._known: collections.OrderedDict[Stamp, np.ndarray] = collections.OrderedDict()
        self._lock = threading.Lock()

    def _look_up(self, stamps: set[Stamp]) -> dict[Stamp, np.ndarray]:
        with self._lock:
            if missing := stamps - self._known.keys():
                self._known.update(self._values(missing))
            found = {stamp: self._known[stamp] for stamp in stamps & self._known.keys()}
            for stamp in found:
                self._known.move_to_end(stamp)
            size_bytes = sum(array.nbytes for array in self._known.values())
            while size_bytes > _CACHE_BYTES:
                size_bytes -= self._known.popitem(last=False)[1].nbytes
            return found

    def sample(self, picks: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
        """Each pick's `rows` and `columns`, with the leading axes of its event's box as rows.

        The keys are positions in `picks`. One whose values are not to be had is left out.
        """
        found = self._look_up({(pick["lane"], pick["event"]) for pick in picks})
        samples = {}
        for n, pick in enumerate(picks):
            box = found.get((pick["lane"], pick["event"]))
            picked = np.ix_(pick["rows"], pick["columns"])
            if box is not None and (sample := real(plane(box)[picked])) is not None:
                samples[str(n)] = sample
        return samples
