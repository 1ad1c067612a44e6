"""A program as generated Python, with what the machine needs to know to run it."""

import dataclasses
import traceback
from collections.abc import Callable, Generator
from typing import Any

from pallas_lab.errors import Crash, PallasLabError
from pallas_lab.program.ir import Frame, Kernel, Op, Program, Var
from pallas_lab.record.faults import Fault, StopError, internal_error
from pallas_lab.record.sites import Branch, Site
from pallas_lab.simulator.conditions import Mode

Coroutine = Generator[Any, Any, Any]
"""Yields whenever it must wait; `scheduler.py` says what."""

ORIGINS = "origins"
"""The global of generated code that gives each line's operation and the frames to blame."""

_RUN_THE_AUTHORS_CODE = ("callback", "custom", "debug_print")


@dataclasses.dataclass(frozen=True)
class CallSites:
    enter: int
    exit: int
    step: int
    device_barrier: int
    core_barrier: int
    subcore_launch: int
    join: int


@dataclasses.dataclass(frozen=True)
class KernelCode:
    """A kernel, ready to run.

    Attributes:
      bodies: Coroutines of the core, the grid's extents, the step, the core's position, the refs.
      index_maps: Gives each operand's block index, from the core, the untiled refs and the step.
      maps_may_change: The kernel writes to a ref that its index maps read.
      arrays: Describes the array behind each operand, under the name of its ref.
      operand_sites: For each operand, the site of its copies and of its waits.
    """

    kernel: Kernel
    bodies: list[Callable[..., Coroutine]]
    index_maps: Callable[..., tuple[tuple[int, ...], ...]]
    maps_may_change: bool
    arrays: list[Var]
    sites: CallSites
    operand_sites: list[tuple[int, int]]


@dataclasses.dataclass(frozen=True)
class ProgramCode:
    """A program, ready to run.

    Attributes:
      devices: Those of the topology that it uses.
      wants: Whether a variable's values are computed.
      source: The text of all its functions.
    """

    program: Program
    mode: Mode
    main: Callable[..., Coroutine]
    sites: list[Site]
    branches: list[Branch]
    devices: tuple[int, ...]
    wants: Callable[[Var], bool]
    source: str


def as_fault(error: Exception) -> Fault:
    """Blames a failure of the simulator on the operation that it ran. Raises the author's own."""
    if isinstance(error, StopError):
        return error.fault
    origins: list[tuple[Op, tuple[Frame, ...]]] = [
        frame.f_globals[ORIGINS][line]
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename.startswith("<pallas_lab") and line in frame.f_globals[ORIGINS]
    ]
    if not origins or isinstance(error, PallasLabError | MemoryError):
        raise error
    op, frames = origins[-1]
    if op.name in _RUN_THE_AUTHORS_CODE:
        raise error
    return internal_error(0, Crash.of(op.name, error), frames).fault
