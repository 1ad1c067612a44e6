"""One core's share of a kernel call: its own memory, and its steps of the grid."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence

from pallas_lab.program.ir import Scope
from pallas_lab.record.events import Step
from pallas_lab.record.faults import Fault
from pallas_lab.simulator.buffers import Buffer
from pallas_lab.simulator.code import Coroutine, KernelCode
from pallas_lab.simulator.core import Core
from pallas_lab.simulator.output_blocks import LeftBlocks
from pallas_lab.simulator.pipeline import Index, Stream


@dataclasses.dataclass
class Share:
    """Attributes:
    position: The core's index in its mesh of cores.
    streams: Each with the position of its operand.
    """

    core: Core
    code: KernelCode
    body: Callable[..., Coroutine]
    extents: Sequence[int]
    grid: list[range]
    position: tuple[int, ...] = ()
    refs: list[Buffer] = dataclasses.field(default_factory=list)
    streams: list[tuple[int, Stream]] = dataclasses.field(default_factory=list)
    owned: list[Buffer] = dataclasses.field(default_factory=list)

    def open(self, arrays: list[Buffer]) -> Coroutine:
        """Allocates the core's own memory, and loads the operands that are not pipelined."""
        core, code, call = self.core, self.code, self.core.device.call
        operands = code.kernel.operands
        aliased = {operand.alias for operand in operands if not operand.tiling}
        for n, (operand, array) in enumerate(zip(operands, arrays, strict=True)):
            ref = operand.ref
            if operand.tiling:
                stream = Stream(
                    core, operand, array, code.operand_sites[n], ref in code.kernel.stored_refs
                )
                self.streams.append((n, stream))
                self.owned += stream.slots
                array = stream.slot
            elif ref.semaphore:
                array = core.buffer(array.key, array.var)
            elif ref.space == "smem" and not (
                operand.is_output or operand.array.space or n in aliased
            ):
                if array.origin:
                    core.load(code.operand_sites[n][0], array, array.whole)
                data = None if array.data is None else array.data.copy()
                array = core.holding((call, ref.number), ref, data)
            self.refs.append(array)
        scratch = [core.buffer((call, ref.number), ref, ref.scope) for ref in code.kernel.scratch]
        self.refs += scratch
        self.owned += (buffer for buffer in scratch if buffer.scope is Scope.CORE)
        for n, stream, origin in self._whole():
            if not stream.is_output:
                stream.fetch(origin, ())
            elif operands[n].alias is not None:
                yield from stream.preload(origin)
        for _, stream, origin in self._whole():
            yield from stream.advance(origin)

    def _whole(self) -> list[tuple[int, Stream, Index]]:
        return [
            (n, stream, (0,) * len(stream.tiling.index_map.outputs))
            for n, stream in self.streams
            if stream.tiling.whole
        ]

    def close(self) -> Coroutine:
        for _, stream, origin in self._whole():
            if stream.is_output:
                stream.write_back(origin)
        for _, stream in self.streams:
            yield from stream.drain()
        for buffer in self.owned:
            buffer.release()
        self.core.unit(LeftBlocks).clear()

    def run_grid(self) -> Coroutine:
        core, code, refs, body = self.core, self.code, self.refs, self.body
        world, site, leading = core.world, code.sites.step, (core, *self.extents, *self.position)
        piped = [(k, n, s) for k, (n, s) in enumerate(self.streams) if not s.tiling.whole]
        inputs = [(k, stream, stream.ahead) for k, _, stream in piped if not stream.is_output]
        outputs = [(k, stream) for k, _, stream in piped if stream.is_output]
        untiled = [ref for ref, o in zip(refs, code.kernel.operands, strict=False) if not o.tiling]
        mapped = core, *untiled, *self.extents
        upcoming = (
            (step, code.index_maps(*mapped, *step)) for step in itertools.product(*self.grid)
        )
        window = collections.deque(itertools.islice(upcoming, max([1, *(a for _, _, a in inputs)])))
        nothing: Sequence[Index | None] = (None,) * len(self.streams)
        previous, fetched = nothing, list(nothing)
        for k, stream, ahead in inputs:
            for step, indices in itertools.islice(window, ahead):
                if indices[k] != fetched[k]:
                    stream.fetch(indices[k], step)
                    fetched[k] = indices[k]
        unsplit = [n for n in code.kernel.parallel if len(self.grid[n]) == self.extents[n] > 1]
        while window:
            step, indices = window[0]
            if step:
                core.record(Step(site, step))
            if code.maps_may_change:
                self._check_maps(indices, code.index_maps(*mapped, *step))
            if (later := next(upcoming, None)) is not None:
                window.append(later)
            for k, stream, ahead in inputs:
                if ahead < len(window) and (index := window[ahead][1][k]) != fetched[k]:
                    stream.fetch(index, window[ahead][0])
                    fetched[k] = index
            for k, n, stream in piped:
                if indices[k] != previous[k]:
                    yield from stream.advance(indices[k])
                    refs[n] = stream.slot
            yield from body(*leading, *step, *refs)
            window.popleft()
            previous, following = indices, window[0][1] if window else nothing
            for k, stream in outputs:
                if indices[k] != following[k]:
                    stream.write_back(indices[k])
                elif unsplit:
                    self._check_parallel(stream, unsplit, step, window[0][0])
            world.steps_done += 1
            core.tick(site)
        for _, stream in outputs:
            yield from stream.drain()

    def _check_maps(self, ahead: Sequence[Index], now: Sequence[Index]) -> None:
        for (_, stream), early, late in zip(self.streams, ahead, now, strict=True):
            if early != late:
                message = (
                    f"the index map of {stream.ref.name} reads a value that the kernel changes\n"
                    f"It gave block {list(early)} ahead of this step, and gives {list(late)} now."
                )
                hint = "Index maps run ahead of the body, so do not write to the refs they read."
                self.core.report(Fault("race", stream.copy_site, message, hint))

    def _check_parallel(
        self, stream: Stream, axes: list[int], step: Index, following: Index
    ) -> None:
        """Two steps share an output block, so they must not differ along a parallel axis."""
        for axis in axes:
            if step[axis] != following[axis] and stream.ref in self.code.kernel.stored_refs:
                two_cores = self.core.world.record.topology.generation.cores_per_device > 1
                effect = (
                    "The compiler may split that axis between the cores"
                    if two_cores
                    else "This chip has one core, but one with two may split that axis"
                )
                message = (
                    f'grid axis {axis} is "parallel", but its steps share a block of '
                    f"{stream.ref.name}\n{effect}, and each would write back its own part."
                )
                hint = 'Mark it "arbitrary" in dimension_semantics.'
                fault = Fault("false-promise", stream.copy_site, message, hint, severity="warning")
                self.core.report(Fault("race", fault.site, message, hint) if two_cores else fault)
