"""`lab.fetch`, which runs on a host and sends files to `file_service`."""

import json
import os
import socket
from pathlib import Path
from typing import IO

from pallas_lab.errors import PallasLabError


def fetch(path: str | os.PathLike[str]) -> Path:
    """Brings a file or a folder, such as a saved run or a profile, from a host to the notebook.

    It goes into `from-HOST` in the notebook's folder, under a new name if its own is taken. In a
    kernel on the notebook's own machine nothing is copied, so the same cell runs anywhere.

    Returns:
      Where it is on the notebook's machine.
    """
    source = Path(os.path.abspath(os.path.expanduser(path)))
    if not (source.is_file() or source.is_dir()):
        raise PallasLabError(f"There is no file or folder {source}.")
    if (job := os.environ.get("PALLAS_LAB_JOB")) is None:
        return source
    try:
        with socket.socket(socket.AF_UNIX) as link, link.makefile("rb") as replies:
            link.connect(f"{job}/files")
            return _send(source, link, replies)
    except (OSError, PallasLabError) as error:
        raise PallasLabError(f"Cannot fetch {source}: {error}") from None


def _send(source: Path, link: socket.socket, replies: IO[bytes]) -> Path:
    paths = sorted(source.rglob("*")) if source.is_dir() else [source]
    sizes = {path: path.stat().st_size for path in paths if path.is_file()}
    files = [(path.relative_to(source.parent).as_posix(), size) for path, size in sizes.items()]
    request = {"want": "fetch", "name": source.name, "files": files}
    link.sendall(json.dumps(request).encode() + b"\n")
    _reply(replies)
    for path, size_bytes in sizes.items():
        with path.open("rb") as file:
            if size_bytes and link.sendfile(file, count=size_bytes) < size_bytes:
                raise PallasLabError(f"{path} shrank while it was being sent.")
    return Path(_reply(replies)["path"])


def _reply(replies: IO[bytes]) -> dict[str, str]:
    reply = json.loads(replies.readline() or '{"error": "The notebook hung up."}')
    if "error" in reply:
        raise PallasLabError(reply["error"])
    return reply
