"""Simulate, debug, compile and launch JAX Pallas TPU kernels from a notebook.

Names load on first use, so that the Jupyter server can import `pallas_lab.launch` without JAX.
"""

import importlib
from typing import Any

import lazy_loader

from pallas_lab import collector as _collector
from pallas_lab import tpu_presence as _tpu_presence

__version__ = "0.1.0"

_load, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = _collector.without_collection()(_load)
__all__ = [name for name in _names if name not in ("examples", "strategies", "transfer")]

_tpu_presence.keep_libtpu_unloaded()
_tpu_presence.allow_sparsecore_meshes()


def load_ipython_extension(shell: Any) -> None:
    """Registers the cell magics, for `%load_ext pallas_lab`."""
    importlib.import_module(f"{__name__}.dispatch.magics").register(shell)


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": "pallas_lab.launch.server"}]


def _jupyter_labextension_paths() -> list[dict[str, str]]:
    return [{"src": "labextension", "dest": "pallas-lab"}]
