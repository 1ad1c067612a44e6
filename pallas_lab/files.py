"""Writes a file whole or not at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pallas_lab.errors import PallasLabError


def file_path(path: object) -> Path:
    """A path that the user gave."""
    if not isinstance(path, str | os.PathLike) or not (text := os.fsdecode(path)) or "\0" in text:
        raise PallasLabError(f"Expected the path of a file, not {path!r}.")
    return Path(text).expanduser()


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has ended without an exception.

    It has the permissions of the file that it replaces.
    """
    target = file_path(path)
    partial = target.parent / f".{uuid.uuid4().hex}.partial"
    try:
        try:
            with partial.open("xb") as file:
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    shutil.copymode(target, partial)  # Some mounted drives refuse.
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise PallasLabError(f"Cannot write {target}: {error.strerror}.") from None
