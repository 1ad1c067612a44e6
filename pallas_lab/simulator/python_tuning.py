"""Settings of the host process that make a run faster while it lasts."""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator

import threadpoolctl

from pallas_lab.program.ir import Block

_SMALL_OPERAND_ELEMENTS = 256 * 128
_changing_threads = threading.Lock()
_blas = functools.cache(lambda: threadpoolctl.ThreadpoolController().select(user_api="blas"))


def has_only_small_matmuls(main: Block) -> bool:
    operands = [var for op in main.walk() if op.name == "dot_general" for var in op.inputs]
    return 0 < max((math.prod(var.shape) for var in operands), default=0) <= _SMALL_OPERAND_ELEMENTS


@contextlib.contextmanager
def on_one_thread(wanted: bool) -> Iterator[None]:
    """Waking BLAS's other threads for a small matmul costs more than they save."""
    if not wanted or not _changing_threads.acquire(blocking=False):
        yield
        return
    try:
        with _blas().limit(limits=1):
            yield
    finally:
        _changing_threads.release()
