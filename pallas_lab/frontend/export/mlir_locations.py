"""Reads MLIR's source locations."""

import functools
import re

from pallas_lab.program.ir import Frame

FILE_LINE = re.compile(r'"((?:[^"\\\n]|\\.)+)":(\d+):')


@functools.lru_cache(maxsize=256)
def unescape(path: str) -> str:
    """MLIR writes each byte outside ASCII, and each quote, as a backslash and two hex digits."""
    raw = re.sub(
        rb"\\([0-9A-Fa-f]{2}|\\)",
        lambda match: b"\\" if match[1] == b"\\" else bytes([int(match[1], 16)]),
        path.encode(),
    )
    return raw.decode(errors="replace")


def frames_in(text: str) -> list[Frame]:
    """Each distinct `(file, line)` that the text mentions, in order."""
    return list(dict.fromkeys((unescape(m[1]), int(m[2])) for m in FILE_LINE.finditer(text)))
