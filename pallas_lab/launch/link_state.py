"""What is wrong with a kernel's link to its host, kept in a file beside its connection file.

The processes that hold the links write it, and the Jupyter server reads it for the status bar.
"""

import contextlib
import dataclasses
import json
import time
from pathlib import Path
from typing import Literal

from pallas_lab.errors import PallasLabError
from pallas_lab.files import replacing

_LOSS_SHOWN_S = 300


@dataclasses.dataclass(frozen=True)
class Trouble:
    """`lost` means that the last kernel went; `failed`, that no new one could be started."""

    state: Literal["reconnecting", "lost", "failed"]
    message: str


def outage(*hosts: str) -> Trouble | None:
    """The trouble when the links to these hosts are down."""
    message = f"The link to {', '.join(hosts)} is down. Reconnecting."
    return Trouble("reconnecting", message) if hosts else None


def record(connection_file: str, trouble: Trouble | None) -> None:
    path = Path(f"{connection_file}.link")
    with contextlib.suppress(OSError, PallasLabError):  # A kernel matters more than its status.
        if trouble is None:
            path.unlink()
        else:
            with replacing(path) as file:  # Half a file would read as no trouble.
                file.write(json.dumps(dataclasses.asdict(trouble)).encode())


def read(connection_file: str) -> Trouble | None:
    path = Path(f"{connection_file}.link")
    with contextlib.suppress(OSError, ValueError):
        trouble = Trouble(**json.loads(path.read_text()))
        if trouble.state != "lost" or time.time() - path.stat().st_mtime < _LOSS_SHOWN_S:
            return trouble
    return None
