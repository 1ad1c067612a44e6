"""This machine's TPU chips, who holds them, and how a process is given some of them.

PCI ids and chip bounds follow JAX's `hardware_utils.py` and `test_multiprocess.py`.
"""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from pallas_lab.errors import PallasLabError
from pallas_lab.text import plural
from pallas_lab.tpu_presence import tpu_cards

_METRICS_PORT = 8431
_PROCESS_PORT = 8476


@dataclasses.dataclass(frozen=True)
class LocalChip:
    """`pci` is its sysfs directory, on which a kernel that reserves it holds a lock."""

    index: int
    generation: str
    pci: Path
    device: Path | None


@dataclasses.dataclass(frozen=True)
class Holder:
    """A process that has a chip. `metrics_port` is None while it has only reserved it.

    `kernel_id` is set for a kernel of the Jupyter server that asks, which knows its notebook's
    present name.
    """

    pid: int
    command: str
    notebook: str | None
    metrics_port: int | None
    kernel_id: str | None = None

    def __str__(self) -> str:
        if self.notebook and self.kernel_id:
            return f"the notebook {self.notebook} (process {self.pid})"
        if self.notebook:
            return f"the notebook {self.notebook} (its name when process {self.pid} started)"
        return f"process {self.pid} ({self.command})"


def find_chips() -> list[LocalChip]:
    root = Path(os.environ.get("PALLAS_LAB_SYSTEM_ROOT", "/")).resolve()
    chips: list[LocalChip] = []
    for pci, generation in tpu_cards(root / "sys/bus/pci/devices"):
        device = None
        if generation in ("v2", "v3", "v4"):
            device = root / f"dev/accel{len(chips)}"
        elif (pci / "iommu_group").is_symlink():
            device = root / "dev/vfio" / (pci / "iommu_group").readlink().name
        chips.append(LocalChip(len(chips), generation, pci.resolve(), device))
    return chips


def find_holders(chips: Sequence[LocalChip]) -> dict[int, Holder]:
    """By chip index. Only root can see into other users' processes."""
    devices = {str(chip.device): chip.index for chip in chips if chip.device}
    reservations = {str(chip.pci): chip.index for chip in chips}
    reserved: dict[int, Holder] = {}
    opened: dict[int, Holder] = {}
    for pid in psutil.pids() if chips else ():
        files = _open_files(pid)
        with contextlib.suppress(psutil.Error):
            for path in files & devices.keys():
                opened.setdefault(devices[path], _describe(pid, running=True))
            # The server has a reservation open for a moment, while it hands it to a kernel.
            for path in files & reservations.keys() if pid != os.getpid() else ():
                reserved.setdefault(reservations[path], _describe(pid, running=False))
    return reserved | opened


def _open_files(pid: int) -> set[str]:
    files = set()
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                files.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return files


def _describe(pid: int, *, running: bool) -> Holder:
    process = psutil.Process(pid)
    environment = process.environ()
    ports = environment.get("TPU_RUNTIME_METRICS_PORTS", "").split(",")
    port = int(ports[0]) if ports[0].isdecimal() else _METRICS_PORT
    # Arguments can hold secrets, so only the program and a script's name are shown.
    scripts = [Path(word).name for word in process.cmdline()[1:2] if word.endswith(".py")]
    notebook = Path(environment.get("JPY_SESSION_NAME", "")).name
    command = " ".join([process.name(), *scripts])
    return Holder(pid, command, notebook or None, port if running else None)


def _aligned_groups(total: int, size: int) -> list[tuple[int, ...]]:
    """Those among the chips to which this process was itself confined, if it was."""
    groups = [tuple(range(first, first + size)) for first in range(0, total, size)]
    listed = os.environ.get("TPU_VISIBLE_CHIPS", "").replace(",", " ").split()
    return [group for group in groups if not listed or set(map(str, group)) <= set(listed)]


def subset_sizes(total: int) -> list[int]:
    sizes = [size for size in (1, 2, 4) if size < total and total % size == 0] + [total]
    return [size for size in sizes if size and _aligned_groups(total, size)]


def subsets(total: int, size: int) -> list[tuple[int, ...]]:
    """The groups of `size` chips that can form a mesh of their own."""
    if size not in subset_sizes(total):
        sizes = " or ".join(map(str, subset_sizes(total))) or "none"
        confined = " With TPU_VISIBLE_CHIPS set, only those count." * (
            "TPU_VISIBLE_CHIPS" in os.environ
        )
        raise PallasLabError(
            f"Of {plural(total, 'chip')}, a kernel can take {sizes}, not {size}.{confined}"
        )
    return _aligned_groups(total, size)


def _bounds(generation: str, total: int, size: int) -> str:
    if generation == "8i":  # Its hosts are a row of chips.
        return f"{size},1,1"
    if size == 2:
        return "2,1,1" if total == 2 and generation not in ("v5p", "8t") else "1,2,1"
    if size == 8:
        return {"v6e": "2,4,1", "v4": "2,2,2", "7x": "2,2,2"}.get(generation, "4,2,1")
    return "2,2,1" if size == 4 else f"{size},1,1"


def chip_variables(present: Sequence[LocalChip], subset: Sequence[int]) -> dict[str, str]:
    """What makes a process use exactly these chips, and wait for no other host of its slice."""
    port = _PROCESS_PORT + subset[0]
    variables = {
        "TPU_VISIBLE_CHIPS": ",".join(map(str, subset)),
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": _bounds(present[0].generation, len(present), len(subset)),
        "TPU_PROCESS_ADDRESSES": f"localhost:{port}",
        "TPU_PROCESS_PORT": str(port),
        "CLOUD_TPU_TASK_ID": "0",
        "TPU_RUNTIME_METRICS_PORTS": str(_METRICS_PORT + subset[0]),
    }
    if len(subset) < len(present):
        # Our reservations stand in for libtpu's one lock on the whole host.
        variables["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"
    return variables


def lone_host_variables() -> dict[str, str]:
    """For a process that has this host to itself. A choice of chips in the environment stands."""
    present = find_chips()
    if not present or os.environ.keys() & {"TPU_VISIBLE_CHIPS", "TPU_PROCESS_BOUNDS"}:
        return {}
    return chip_variables(present, range(len(present)))


def busy_text(holders: Mapping[int, object]) -> str:
    """`Chips 0, 1: held by the notebook a.ipynb (process 7).`"""
    held: dict[str, list[str]] = {}
    for index, holder in sorted(holders.items()):
        held.setdefault(str(holder), []).append(str(index))
    return " ".join(
        f"Chip{'s' * (len(indices) > 1)} {', '.join(indices)}: held by {holder}."
        for holder, indices in held.items()
    )
