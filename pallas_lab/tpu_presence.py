"""Whether this machine has a TPU, found out without JAX or libtpu."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

_GOOGLE_PCI_VENDOR = "0x1ae0"
# From v2 to 8t. Google's network and disk controllers share the vendor.
_TPU_PCI_DEVICES = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x0083", "0x007c"}


def has_tpu(pci_devices: Path = Path("/sys/bus/pci/devices")) -> bool:
    """Whether a TPU chip is on the PCI bus."""
    for vendor in pci_devices.glob("*/vendor"):
        try:
            if (
                vendor.read_text().strip() == _GOOGLE_PCI_VENDOR
                and vendor.with_name("device").read_text().strip() in _TPU_PCI_DEVICES
            ):
                return True
        except OSError:
            continue
    return False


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
