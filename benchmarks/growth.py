"""How time and memory grow with the number of events, on the patterns that strain the checks.

    python benchmarks/growth.py [PART OF A NAME]

A run has every check on, and makes its summary. Each pattern runs at two sizes in one process, once
for CPU time and once under tracemalloc. The ratios are scaled to ten times the events. Exits 1 past
15 times the time or 12 times the memory, or if a whole pod takes 4 GB.
"""

import functools
import os
import sys
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from scale import apart, peak_bytes

import pallas_lab as lab
from pallas_lab.dispatch.last_run import last_run
from pallas_lab.text import size_text, time_text

HBM, DMA = pl.BlockSpec(memory_space=pl.ANY), pltpu.SemaphoreType.DMA
TILE = np.ones((8, 128), np.float32)
Call = Callable[[], lab.Run]


def on_chips(name: str, body: Callable[..., Any], rows: int) -> Call:
    topology = lab.Topology(name)
    mesh, spec = topology.mesh({"i": len(topology.devices)}), jax.P("i")
    fn = jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return functools.partial(lab.simulate, fn, np.ones((rows * mesh.size, 1, 128), np.float32))


def exchange(kernel: Callable[..., None]) -> Callable[..., Any]:
    options = {"in_specs": [HBM], "out_specs": HBM, "scratch_shapes": [DMA, DMA]}
    return lambda x: pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), **options)(x)


def all_to_all(name: str) -> Call:
    chips = len(lab.Topology(name).devices)

    def kernel(x: Any, out: Any, sent: Any, received: Any) -> None:
        def copy(hop: Any) -> Any:
            me = lax.axis_index("i")
            peer = (me + hop) % chips
            return pltpu.make_async_remote_copy(x.at[peer], out.at[me], sent, received, (peer,))

        pl.loop(0, chips)(lambda hop: copy(hop).start())
        pl.loop(0, chips)(lambda hop: copy(hop).wait())

    return on_chips(name, exchange(kernel), chips)


def shift(name: str, *, stuck: bool = False, summed: bool = False) -> Call:
    def kernel(x: Any, out: Any, sent: Any, received: Any) -> None:
        right = (lax.axis_index("i") + 1) % lax.axis_size("i")
        copy = pltpu.make_async_remote_copy(x, out, sent, received, (right,))
        for step in (copy.wait, copy.start) if stuck else (copy.start, copy.wait):
            step()

    def body(x: Any) -> Any:
        shifted = exchange(kernel)(x)
        return lax.psum(shifted, "i") if summed else shifted

    return on_chips(name, body, 1)


def filling(kernel: Callable[..., None], rows: int, **options: Any) -> Call:
    x = np.ones((rows, 128), np.float32)
    scratch = [pltpu.VMEM(x.shape, x.dtype), DMA]
    fn = pl.pallas_call(kernel, TILE, in_specs=[HBM], scratch_shapes=scratch)
    return functools.partial(lab.simulate, fn, x, topology="v6e:1x1", **options)


def strided_loads(count: int) -> Call:
    def kernel(x: Any, out: Any, buffer: Any, done: Any) -> None:
        pltpu.async_copy(x, buffer, done).wait()

        @pl.loop(0, count)
        def _(i: Any) -> None:
            out[...] = buffer[pl.ds(i, 8, stride=count), :]

    return filling(kernel, 8 * count)


def ragged_copies(count: int) -> Call:
    def kernel(x: Any, out: Any, buffer: Any, done: Any) -> None:
        @pl.loop(0, count)
        def _(i: Any) -> None:
            rows = pl.ds(i, 8 + i * 7 % count)
            pltpu.async_copy(x.at[rows], buffer.at[rows], done).wait()
            out[...] = buffer[pl.ds(i, 8), :]

    return filling(kernel, 2 * count + 8)


def page_copies(count: int, dma_order: str = "any") -> Call:
    def kernel(x: Any, out: Any, buffer: Any, done: Any) -> None:
        def copy(i: Any) -> Any:
            return pltpu.make_async_copy(x.at[pl.ds(8 * i, 8)], buffer.at[pl.ds(8 * i, 8)], done)

        pl.loop(0, count)(lambda i: copy(i).start())

        @pl.loop(0, count)
        def _(i: Any) -> None:
            copy(i).wait()
            out[...] = buffer[pl.ds(8 * i, 8), :]

    return filling(kernel, 8 * count, dma_order=dma_order)


PATTERNS: dict[str, tuple[Callable[[Any], Call], Any, Any, list[str]]] = {
    "All-to-all on one semaphore": (all_to_all, "v5e:4x8", "v5e:8x16", []),
    "Strided loads": (strided_loads, 2000, 20_000, []),
    "Ragged DMAs": (ragged_copies, 300, 3000, []),
    "Page DMAs, racy": (page_copies, 1000, 10_000, ["race"]),
    "Page DMAs, fifo": (functools.partial(page_copies, dma_order="fifo"), 1000, 10_000, []),
    "A deadlocked ring": (
        functools.partial(shift, stuck=True),
        *("v5p:8x8x8", "v5p:16x16x20", ["deadlock"]),
    ),
    "A ring shift": (shift, "v5p:8x8x8", "v5p:16x16x20", []),
    "A shift and a psum": (functools.partial(shift, summed=True), "v5p:8x8x8", "v5p:16x16x20", []),
}
PODS = [(all_to_all, "v5e:16x16"), (shift, "v5p:16x20x28")]


def finish(call: Call, errors: list[str]) -> tuple[float, int]:
    """CPU seconds, and events."""
    last_run.held, start = None, time.process_time()
    repr(run := call())
    seconds = time.process_time() - start
    assert sorted({f.kind for f in run.findings if f.severity == "error"}) == errors, run
    return seconds, sum(len(log.events) for log in run._inspector.record.cores)


def measure(call: Call, errors: list[str]) -> tuple[float, int, int]:
    seconds, events = min(finish(call, errors) for _ in range(2))
    last_run.held = None
    tracemalloc.start()
    finish(call, errors)
    size_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, size_bytes, events


def pod(build: Callable[[str], Call], name: str) -> tuple[float, int]:
    return finish(build(name), [])[0], peak_bytes()


def main() -> None:
    chosen, is_met = "".join(sys.argv[1:]), True
    for name, (build, *sizes, errors) in PATTERNS.items():
        if chosen in name:
            small, large = (measure(build(size), errors) for size in sizes)
            slower, larger, more = (b / a for a, b in zip(small, large, strict=True))
            slower, larger = 10 * slower / more, 10 * larger / more
            is_met &= slower <= 15 and larger <= 12
            print(
                f"{name:28} {small[2]:,} events in {time_text(small[0])}, {large[2]:,} in "
                f"{time_text(large[0])}: {slower:.1f}x the time, {larger:.1f}x the memory",
                flush=True,
            )
    for build, name in PODS if chosen in "pods" else ():
        seconds, size_bytes = apart(pod, build, name)
        is_met &= size_bytes < 4e9
        print(f"{build.__name__} on {name}: {time_text(seconds)}, {size_text(size_bytes)}")
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
