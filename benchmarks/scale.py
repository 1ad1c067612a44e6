"""How the simulator's time and memory grow with the slice and with the grid.

    python benchmarks/scale.py

Each case runs in a process of its own. A simulation has every check on and builds the table of
DMAs, reusing no earlier analysis; its time is the least of its warm runs, and its memory is the
process's peak. Exits 1 if a bound is missed.
"""

import concurrent.futures
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
import psutil
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from measured.matmuls import matmul

import pallas_lab as lab
from pallas_lab.dispatch.last_run import last_run
from pallas_lab.text import size_text, time_text

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.kernels import cases

LONG_GRID = 50_000


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def simulated(fn: Any, args: Any, repeats: int) -> float:
    def call() -> None:
        last_run.held = None
        assert len(lab.simulate(fn, *args).raise_on_error().trace.dmas)

    return min(seconds(call) for _ in range(repeats))


def ring(side: int, repeats: int) -> tuple[float, int]:
    """Seconds for each remote copy, and peak bytes."""
    case, chips = cases.load(cases.HERE / "speed/ring_all_reduce.py"), side * side
    fn, args = case.build(lab.Topology(f"v5e:{side}x{side}").mesh({"x": chips}))
    cases.assert_matches(case, args, lab.simulate(fn, *args).outputs)
    return simulated(fn, args, repeats) / (chips * (chips - 1)), peak_bytes()


def grid(steps: int) -> tuple[float, int]:
    """Seconds, and the bytes that the runs add to the process."""

    def kernel(x: Any, out: Any) -> None:
        out[...] = 2 * x[...] + 1

    def doubled(x: Any) -> Any:
        block = pl.BlockSpec((8, 128), lambda i: (i, 0))
        return pl.pallas_call(kernel, x, grid=(len(x) // 8,), in_specs=[block], out_specs=block)(x)

    simulated(doubled, [np.ones((16, 128), np.float32)], 1)
    before = psutil.Process().memory_info().rss
    args, calls = [np.ones((8 * steps, 128), np.float32)], LONG_GRID // steps
    # A short run alone can fall in a lucky moment, so both sizes are timed over as many steps.
    rounds = (sum(simulated(doubled, args, 1) for _ in range(calls)) / calls for _ in range(4))
    return min(rounds), peak_bytes() - before


def long_estimate() -> tuple[float, int]:
    x = jax.ShapeDtypeStruct((8192, 8192), "bfloat16")
    fn = matmul(8192, 128, 128, 128)
    return seconds(lambda: lab.estimate(fn, x, x).estimated_seconds), peak_bytes()


def race_check_ratio() -> float:
    """An estimate of 32,768 steps with `races=True`, against a plain one."""
    x, fn = jax.ShapeDtypeStruct((4096, 4096), "bfloat16"), matmul(4096, 128, 128, 128)

    def estimate(races: bool) -> float:
        last_run.held = None
        return seconds(lambda: lab.estimate(fn, x, x, compiler=False, races=races).summary())

    plain, checked = map(
        min, zip(*((estimate(False), estimate(True)) for _ in range(3)), strict=True)
    )
    return checked / plain


def interpreted() -> float:
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True)):
        fn, args = cases.load(cases.HERE / "speed/tiled_matmul.py").build(None)
        jitted = jax.jit(fn)
        return min(seconds(lambda: jitted(*args).block_until_ready()) for _ in range(2))


def apart(function: Callable[..., Any], *args: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    (small, _), (large, pod_bytes) = apart(ring, 4, 20), apart(ring, 16, 3)
    print(
        f"Ring all-reduce: {time_text(small)} a copy on 16 chips, "
        f"{time_text(large)} on 256 ({large / small:.2f}x), in {size_text(pod_bytes)}"
    )
    short, long = apart(grid, LONG_GRID // 10), apart(grid, LONG_GRID)
    growth = [b / a for a, b in zip(short, long, strict=True)]
    print(
        f"A grid of 50,000 steps against 5,000: {growth[0]:.1f}x the time, "
        f"{growth[1]:.1f}x the memory"
    )
    (estimate, estimate_bytes), peer = apart(long_estimate), apart(interpreted)
    print(
        f"Estimating 262,144 steps: {time_text(estimate)} in {size_text(estimate_bytes)}; "
        f"JAX interprets 512 in {time_text(peer)}"
    )
    print(f"Estimating 32,768 steps with races=True: {(races := apart(race_check_ratio)):.1f}x")
    sys.exit(
        large > 2 * small
        or races > 4
        or pod_bytes > 2e9
        or max(growth) > 12
        or estimate > peer
        or estimate_bytes > 1e9
    )


if __name__ == "__main__":
    main()
