"""Whether this machine has a TPU, found out without JAX or libtpu."""

import importlib.util
import os
import sys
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
