"""Whether this machine has a TPU, found out without JAX or libtpu."""

import importlib.util
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

# From JAX's `hardware_utils.py`. Google's network and disk controllers share the vendor.
_GOOGLE_PCI_VENDOR = "0x1ae0"
_V2_OR_V3 = "0x0027"
_GENERATIONS = {
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "7x",
    "0x0083": "8i",
    "0x007c": "8t",
}


def tpu_cards(pci_devices: Path) -> list[tuple[Path, str]]:
    """Each chip's folder in sysfs, and its generation. A chip's other functions are left out."""
    cards = []
    for pci in sorted(pci_devices.glob("*.0")):
        if _read(pci / "vendor") != _GOOGLE_PCI_VENDOR:
            continue
        model = _read(pci / "device")
        if model == _V2_OR_V3:
            cards.append((pci, "v2" if _read(pci / "subsystem_device") == "0x004e" else "v3"))
        elif model in _GENERATIONS:
            cards.append((pci, _GENERATIONS[model]))
    return cards


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def has_tpu(pci_devices: Path = Path("/sys/bus/pci/devices")) -> bool:
    """Whether a TPU chip is on the PCI bus."""
    return bool(tpu_cards(pci_devices))


def _prefer_cpu(config: Any) -> None:
    from importlib.metadata import entry_points

    if config.jax_platforms or "JAX_PLATFORMS" in os.environ:
        return
    if importlib.util.find_spec("libtpu") is None or has_tpu():
        return
    if not importlib.util.find_spec("jax_plugins") and not entry_points(group="jax_plugins"):
        config.update("jax_platforms", "cpu")


class _JaxWatch:
    """A finder that finds nothing. It acts once, at the first import after JAX has a config."""

    done = False

    def find_spec(self, *_: Any) -> None:
        if not self.done and (config := vars(sys.modules.get("jax", sys)).get("config")):
            self.done = True
            _prefer_cpu(config)


def keep_libtpu_unloaded() -> None:
    """Keeps JAX on the CPU where libtpu is installed only as a compiler.

    JAX otherwise loads libtpu at its first operation, which prints warnings and looks for Cloud's
    metadata server. A choice of platforms by the user stands, and so does any other accelerator.
    It imports no JAX, and sets no variable, which a Jupyter server would pass to all its kernels.
    """
    watch = _JaxWatch()
    watch.find_spec()
    if not watch.done:
        sys.meta_path.insert(0, watch)  # type: ignore[arg-type]


NAMED_GENERATIONS: dict[str, None] = {}
"""Those of the topologies made so far, the latest last."""

_SPARSECORE_API = "jax.experimental.pallas.tpu_sc"


def note_generation(name: str) -> None:
    NAMED_GENERATIONS.pop(name, None)
    NAMED_GENERATIONS[name] = None


def _allow_sparsecore_meshes() -> None:
    # If the frontend itself is what imports the API, it will do this when it has loaded.
    if not any(name.startswith("pallas_lab.frontend.") for name in list(sys.modules)):
        importlib.import_module("pallas_lab.frontend.tracing.sparsecore_info")


class _SparseCoreWatch:
    """A finder that acts once, just after the SparseCore's API has been imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != _SPARSECORE_API or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        load = loader.exec_module

        def load_and_allow(module: Any) -> None:
            load(module)
            _allow_sparsecore_meshes()

        loader.exec_module = load_and_allow
        return spec


def allow_sparsecore_meshes() -> None:
    """Lets them be built at module level, without importing JAX before the author does."""
    if _SPARSECORE_API in sys.modules:
        _allow_sparsecore_meshes()
    else:
        sys.meta_path.insert(0, _SparseCoreWatch())
