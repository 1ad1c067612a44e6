"""How much memory this process may still take."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

# For cgroup v2 and v1: the folder, the limit, the use, and the part of it that can be dropped.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """Under the limit of this process's group and of each group above it."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            mount, limit, use, cached = _CGROUP_FILES[controller]
            own = Path(group.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / mount / part for part in (own, *own.parents)):
                with contextlib.suppress(OSError, ValueError):  # Not mounted here, or "max".
                    room = int((folder / limit).read_text()) - int((folder / use).read_text())
                    yield room + _statistic(folder, cached)


def _statistic(folder: Path, name: str) -> int:
    file = folder / "memory.stat"
    rows = file.read_text().splitlines() if file.exists() else []
    return int(dict(map(str.split, rows)).get(name, 0))


def free_bytes(root: Path = Path("/")) -> int:
    """The machine's free memory, or less if a container's limit leaves less."""
    import psutil  # Slow to import, and small runs never ask.

    limits = list(_room_in_cgroups(root)) if (root / "proc/self/cgroup").exists() else []
    return max(min([psutil.virtual_memory().available, *limits]), 0)
