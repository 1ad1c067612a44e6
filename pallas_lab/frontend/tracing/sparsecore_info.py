"""Lets a SparseCore mesh be built outside any kernel, on a machine with no TPU.

JAX asks for the chip as soon as one is made, and raises an error if there is none.
"""

from collections.abc import Callable
from typing import Any

from jax.experimental.pallas import tpu as pltpu

from pallas_lab import tpu_presence
from pallas_lab.frontend.patches import patch_for_good
from pallas_lab.frontend.private_jax import Point

_CHIPS = {"v5p": ("TPU_V5P", 2), "v6e": ("TPU_V6E", 1), "tpu7x": ("TPU_7X", 1)}


def _or_the_named_chips(_: Point, ask: Callable[[], Any]) -> Callable[[], Any]:
    def get_sparse_core_info() -> Any:
        try:
            return ask()
        except ValueError:  # The device is no TPU at all.
            named = (chip for chip in reversed(tpu_presence.NAMED_GENERATIONS) if chip in _CHIPS)
            version, cores = _CHIPS[next(named, "v6e")]
            return pltpu.get_tpu_info_for_chip(pltpu.ChipVersion[version], cores).sparse_core

    return get_sparse_core_info


patch_for_good("SparseCore info", _or_the_named_chips)
