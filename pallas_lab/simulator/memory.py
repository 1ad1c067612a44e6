"""All the memory of a run: allocation, and garbage."""

import math
from collections.abc import Hashable

import numpy as np

from pallas_lab.program.ir import Scope, Var
from pallas_lab.simulator.buffers import Buffer, Semaphore
from pallas_lab.simulator.code import ProgramCode
from pallas_lab.simulator.conditions import Conditions, Value
from pallas_lab.simulator.garbage import garbage


class Memory:
    """Attributes:
    in_flight: By core and by the identity of an array, the buffers that DMAs may still be using
      after their kernel has ended.
    """

    def __init__(self, code: ProgramCode, conditions: Conditions) -> None:
        self._code, self._conditions = code, conditions
        self.buffers: list[Buffer] = []
        self.semaphores: list[Semaphore] = []
        self.in_flight: dict[tuple[int, int], Buffer] = {}
        self._addresses: dict[tuple[int, Hashable], Buffer] = {}

    def find(self, core: int, key: Hashable, var: Var, scope: Scope) -> Buffer:
        """The buffer of this name on this core, as it is."""
        buffer = self._addresses.get((core, key))
        if buffer is None:
            buffer = self._addresses[core, key] = Buffer(len(self.buffers), key, var, core, scope)
            buffer.shared = self._code.mode.plain or scope is Scope.SPARSECORE
            self.buffers.append(buffer)
            if var.semaphore:
                first, count = len(self.semaphores), math.prod(var.shape)
                buffer.semaphores = [Semaphore(first + n, var, n, core) for n in range(count)]
                self.semaphores += buffer.semaphores
        return buffer

    def retire(self, buffer: Buffer) -> None:
        """The next allocation of this name gets a new buffer."""
        del self._addresses[buffer.core, buffer.key]

    def garbage_for(self, var: Var, core: int, kind: str = "", *, rows: bool = False) -> np.ndarray:
        """Garbage for a variable, or with `rows` for one index of its first axis."""
        conditions = self._conditions
        kind = kind or conditions.garbage_in.get(var.number, conditions.garbage)
        return garbage(var.shape[rows:], var.dtype, kind, 7 * var.number + 3 * core)

    def fill(self, buffer: Buffer, var: Var) -> bool:
        """Gives a buffer fresh garbage, if the values of `var` are computed at all."""
        if var.semaphore or not self._code.wants(var):
            return False
        buffer.data = self.garbage_for(buffer.var, buffer.core)
        if self._code.mode.arithmetic:
            buffer.forget()
        return True

    def repaint(self, buffer: Buffer, site: int) -> None:
        """Gives the unwritten elements the garbage that this site is to see."""
        if (chosen := self._conditions.garbage_at) and chosen[1] is buffer.var:
            sites, _, kind = chosen
            fresh = self.garbage_for(buffer.var, buffer.core, kind if site in sites else "")
            buffer.data = np.where(buffer.written_mask(), buffer.data, fresh)

    def data_of(self, buffer: int) -> Value:
        return self.buffers[buffer].data
