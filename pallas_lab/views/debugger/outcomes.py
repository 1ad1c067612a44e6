"""A witness's outputs beside those of the run that it came from."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pallas_lab.results.named_value import differing_elements
from pallas_lab.views.debugger.values import plane, real, spread

_PICTURE = (64, 128)
_MOST_OUTPUTS = 3


def _leaves(tree: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    """As a saved run has them, which is opened without JAX."""
    if isinstance(tree, dict | tuple | list):
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _leaves(item, f"{name}[{key!r}]")
    elif isinstance(tree, np.ndarray) and tree.size:
        yield name, tree


def outcomes(usual: Any, outputs: Any) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
    """Each output that changed, and pictures of it: `usual.0`, `witness.0` and `changed.0`."""
    listed: list[dict[str, Any]] = []
    arrays: dict[str, np.ndarray] = {}
    pairs = zip(_leaves(usual, "output"), _leaves(outputs, "output"), strict=False)
    for (name, before), (_, after) in pairs:
        changed = plane(differing_elements(before, after))
        if not changed.any() or len(listed) == _MOST_OUTPUTS:
            continue
        rows, columns = map(spread, changed.shape, _PICTURE)
        pictures = {
            "usual": real(plane(before)[np.ix_(rows, columns)]),
            "witness": real(plane(after)[np.ix_(rows, columns)]),
            "changed": np.logical_or.reduceat(np.logical_or.reduceat(changed, rows), columns, 1),
        }
        arrays |= {f"{key}.{len(listed)}": one for key, one in pictures.items() if one is not None}
        listed.append({"name": name, "changed": int(changed.sum()), "size": changed.size})
    return listed, arrays
