"""Code that computes as an ordinary run's does, and tells a recorder of each point and value."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence

import numpy as np

from pallas_lab.primitives.emitter import Emitter
from pallas_lab.primitives.generation import generate
from pallas_lab.program.ir import Block, Op, Program, Var
from pallas_lab.record.events import Event
from pallas_lab.record.run_record import Moment
from pallas_lab.simulator.code import ProgramCode
from pallas_lab.simulator.conditions import Mode, Value
from pallas_lab.simulator.core import Core
from pallas_lab.stepping.points import Point, Points, variables

_LISTENER = "core.world.conditions.listener"
Made = Sequence[tuple[Var, int]]
"""Variables, each with how many points ago the kernel made it. Arithmetic is computed late."""


class SeenEnough(BaseException):
    """A recorder has all that it was asked for, so the run need not go on."""


class Recorder:
    """It is the run's listener."""

    def __call__(
        self, at: Moment, event: Event, data_of: Callable[[int], np.ndarray | None]
    ) -> None:
        """An event is about to be recorded."""

    def begin(self, core: Core, step: tuple[int, ...]) -> None:
        """A kernel's body begins."""

    def skips(self, core: Core) -> bool:
        """Whether the body that is about to begin is left out."""
        return False

    def reach(self, core: Core, point: int, pending: Collection[Var]) -> None:
        """The core has come to a point. It has made `pending`, which have yet to be computed."""

    def keep(self, core: Core, made: Made, values: Sequence[Value]) -> None:
        """These variables have new values."""


@dataclasses.dataclass(frozen=True, eq=False)
class SteppedCode:
    code: ProgramCode
    points: Sequence[Point]

    @functools.cached_property
    def makers(self) -> dict[Var, Op]:
        """For the inputs of a loop's body, that loop."""
        ops = list(self.code.program.main.walk())
        loops = (op for op in ops if op.name in ("scan", "while"))
        carried = {var: op for op in loops for var in op.blocks[-1].inputs}
        return carried | {var: op for op in ops for var in op.outputs}

    @functools.cached_property
    def refs_at(self) -> list[set[Var]]:
        """The arrays' refs that can be seen at each point."""
        return [{v for _, v in point.variables() if v.space and v.dtype} for point in self.points]

    @functools.cached_property
    def names(self) -> dict[Var, str]:
        """The first name that the author gave each variable."""
        assigned = (one for point in reversed(self.points) for one in reversed(point.assigned))
        given = (pair for one in assigned for pair in variables(one.name, one.meaning))
        seen = (pair for point in self.points for pair in point.variables() if pair[1].space)
        return {var: name for name, var in (*seen, *given)}


def stepped_code(program: Program, points: Points, mode: Mode) -> SteppedCode:
    class Stepping(Emitter):
        def __init__(self, *args: object) -> None:
            super().__init__(*args)  # type: ignore[arg-type]
            self._reached = 0
            self._unkept: list[tuple[Var, int]] = []

        @property
        def _is_stepped(self) -> bool:
            return self.kernel is not None and not self.silent

        def _tell(self, method: Callable[..., None], *arguments: object) -> None:
            listed = ", ".join(map(str, arguments))
            self.line(f"{_LISTENER}.{method.__name__}(core, {listed})")

        def _pass(self, anchor: Op | Block) -> None:
            for point in points.before.get(anchor, ()) if self._is_stepped else ():
                self._note(())
                self._tell(Recorder.reach, point, self.hold({var for var, _ in self._unkept}))
                self._reached += 1

        def _note(self, variables: Sequence[Var]) -> None:
            self._unkept += [(var, self._reached) for var in variables if self._is_stepped]
            ready = [one for one in self._unkept if one[0] not in self._promised]
            self._unkept = [one for one in self._unkept if one[0] in self._promised]
            if ready:
                made = self.hold([(var, self._reached - at) for var, at in ready], "made")
                self._tell(Recorder.keep, made, self.names([var for var, _ in ready]))

        def flush(self, *, everything: bool = False) -> None:
            super().flush(everything=everything or self._is_stepped)

        def boundary(self) -> None:
            super().boundary()
            self._note(())

        def operation(self, op: Op) -> None:
            self._pass(op)
            super().operation(op)
            if op.compute and op.outputs and op.outputs[0] in self._promised and self._is_stepped:
                self._unkept += [(var, self._reached) for var in op.outputs]
            else:
                self._note(op.outputs)

        def block(self, block: Block) -> None:
            if self.kernel is not None and self._is_stepped:
                kernel = self.kernel.params["kernel"]
                if body := next((one for one in kernel.bodies if one.block is block), None):
                    self.line(f"if {_LISTENER}.{Recorder.skips.__name__}(core): return ()")
                    self._tell(Recorder.begin, self.names(kernel.step))
                    self._note([*kernel.step, *kernel.extent, *body.position, *kernel.refs])
                else:
                    self._note(block.inputs)
            super().block(block)
            self._pass(block)

    return SteppedCode(generate(program, mode, Stepping), points.listed)
