"""The author's lines behind an equation."""

import dis
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import jax

from pallas_lab.frontend.private_jax import PIPELINE_STAGES, pipeline, xla_client
from pallas_lab.program.ir import Frame

_JAX = os.path.dirname(jax.__file__) + os.sep
_SHIPPED_KERNELS = os.path.join(_JAX, "experimental", "pallas", "ops") + os.sep
_LAB = str(Path(__file__).parents[2]) + os.sep
_STANDARD_LIBRARY = os.path.dirname(functools.__file__)
_REMEMBERED_TRACEBACKS = 1 << 12
_CACHE = dis.opmap["CACHE"]
_TRACERS = tuple(
    os.path.join(_LAB, "frontend", *parts)
    for parts in (("tracing", "tracer.py"), ("conversion", "converter.py"))
)


@functools.cache
def is_authors(file: str) -> bool:
    """Whether a file holds kernels or their callers, and not the machinery that traces them."""
    if file.startswith(_JAX):
        return file.startswith(_SHIPPED_KERNELS)
    if file.startswith(_LAB):
        return file.startswith(os.path.join(_LAB, "examples"))
    return os.path.dirname(file) != _STANDARD_LIBRARY and not file.startswith("<frozen")


def _stack(traceback: Any) -> Iterator[tuple[CodeType, int]]:
    return zip(*traceback.raw_frames(), strict=True) if traceback is not None else iter(())


def _instruction(code: CodeType, offset: int) -> int:
    """Once Python has specialised an instruction, it gives an offset in the caches behind it."""
    while offset > 0 and code.co_code[offset] == _CACHE:
        offset -= 2
    return offset


class _Part(NamedTuple):
    calls: tuple[tuple[CodeType, int], ...]
    frames: tuple[Frame, ...]


@functools.lru_cache(maxsize=_REMEMBERED_TRACEBACKS)
def _authors_part(traceback: Any) -> _Part:
    calls, line = [], xla_client.Traceback.code_addr2line
    for code, offset in _stack(traceback):
        if (file := code.co_filename) in _TRACERS:
            break
        if is_authors(file):
            calls.append((code, _instruction(code, offset)))
    return _Part(tuple(calls), tuple([(c.co_filename, max(line(c, at), 0)) for c, at in calls]))


def authors_calls(equation: Any) -> tuple[tuple[CodeType, int], ...]:
    """The author's code behind an equation, innermost first, with the offset in each."""
    return _authors_part(equation.source_info.traceback).calls


def frames(equation: Any, enclosing: tuple[Frame, ...] = ()) -> tuple[Frame, ...]:
    """The author's `(file, line)` frames, innermost first.

    A traceback stops at its own jaxpr, so `enclosing` gives those of the equations around it.
    """
    found = _authors_part(equation.source_info.traceback).frames
    return (*found, *[frame for frame in enclosing if frame not in found]) if found else enclosing


def pipeline_stage(equation: Any) -> str:
    """`fetch`, `write-back` or `end` if that part of `emit_pipeline` made the equation."""
    stack = _stack(equation.source_info.traceback)
    codes = (code for code, _ in stack if code.co_filename == pipeline.__file__)
    return next(filter(None, map(PIPELINE_STAGES.get, codes)), "")


def definition(jaxpr: Any) -> Frame | None:
    """Where the function behind a jaxpr was defined, if the author wrote it."""
    match = re.search(r" at (.+):(\d+)$", jaxpr.debug_info.func_src_info or "")
    return (match[1], int(match[2])) if match and is_authors(match[1]) else None
