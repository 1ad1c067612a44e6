"""The places where a notebook can run, each as a Jupyter kernel spec."""

import contextlib
import dataclasses
import json
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from jupyter_core.paths import jupyter_data_dir

from pallas_lab.errors import PallasLabError
from pallas_lab.files import replacing
from pallas_lab.launch import chips
from pallas_lab.launch.hosts import Host, hosts_path, read_hosts
from pallas_lab.text import plural

_LOGO = Path(__file__).with_name("chip.svg")


@dataclasses.dataclass(frozen=True)
class Target:
    """`kernel` is the name of its kernel spec. Chips have a `count`, and the others a `host`."""

    kernel: str
    kind: Literal["simulator", "chips", "host", "slice"]
    title: str
    detail: str
    count: int = 0
    host: str = ""


SIMULATOR = Target("pallas-simulator", "simulator", "TPU simulator", "On the CPU; takes no chip")


def chip_targets(present: Sequence[chips.LocalChip]) -> list[Target]:
    return [
        Target(
            f"pallas-chips-{size}",
            "chips",
            f"TPU {present[0].generation}, {plural(size, 'chip')}",
            "All of this machine" if size == len(present) else "Shares this machine",
            count=size,
        )
        for size in reversed(chips.subset_sizes(len(present)))
    ]


def host_target(host: Host) -> Target:
    kernel, title = f"pallas-host-{host.name}", f"TPU on {host.name}"
    if len(host.ssh) == 1:
        return Target(kernel, "host", title, host.ssh[0], host=host.name)
    return Target(kernel, "slice", title, f"Slice of {len(host.ssh)} hosts", host=host.name)


def refresh_targets() -> tuple[list[Target], str | None]:
    """Brings the user's kernel specs up to date. Returns the targets, and any problem met."""
    targets = [SIMULATOR, *chip_targets(chips.find_chips())]
    problem = None
    try:
        targets += map(host_target, read_hosts().values())
    except PallasLabError as error:
        problem = str(error)
    try:
        _install(targets[1:], prune=problem is None)
    except OSError as error:
        problem = problem or f"Cannot write kernel specs to {error.filename}: {error.strerror}."
    except PallasLabError as error:
        problem = problem or str(error)
    return targets, problem


def kernel_spec(target: Target) -> dict[str, Any]:
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    metadata: dict[str, Any] = {
        "pallas_lab": {"version": 1, "kind": target.kind},
        "supported_encryption": ["curve"],
    }
    env = {}
    if target.kind == "slice":
        argv.append("--IPKernelApp.extra_extensions=pallas_lab.launch.slices")
        env = {
            "PALLAS_LAB_SLICE": target.host,
            "PALLAS_LAB_HOSTS": str(hosts_path()),
            "JAX_PLATFORMS": "cpu",
        }
    elif target.kind == "host":
        config = {"host": target.host, "hosts_file": str(hosts_path())}
        metadata["kernel_provisioner"] = {"provisioner_name": "pallas-lab-ssh", "config": config}
    else:
        metadata["kernel_provisioner"] = {
            "provisioner_name": "pallas-lab-chips",
            "config": {"count": target.count},
        }
    return {
        "argv": argv,
        "display_name": target.title,
        "language": "python",
        "env": env,
        "metadata": metadata,
    }


def _install(targets: Iterable[Target], *, prune: bool) -> None:
    kernels = Path(jupyter_data_dir(), "kernels")
    wanted = {target.kernel: json.dumps(kernel_spec(target), indent=1) for target in targets}
    for name, text in wanted.items():
        path = kernels / name / "kernel.json"
        if path.exists() and (path.read_text() == text or not _is_ours(path)):
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(_LOGO, path.with_name("logo-svg.svg"))
        with replacing(path) as file:
            file.write(text.encode())
    for path in kernels.glob("pallas-*/kernel.json") if prune else ():
        if path.parent.name not in wanted and _is_ours(path):
            shutil.rmtree(path.parent, ignore_errors=True)


def _is_ours(path: Path) -> bool:
    """A spec that the user wrote, or took our mark off, is theirs to keep."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return "pallas_lab" in json.loads(path.read_text())["metadata"]
    return False
