"""Times `lab.simulate` beside JAX's TPU interpret mode with race detection.

    python benchmarks/speed.py

Cold is the first call of a kernel, with JAX's caches empty, which is what follows an edit. Warm is
the next, on new values. Our side traces each time, has every check on and builds the table of DMAs.
A small kernel goes first on both sides, and takes the time of the imports. Exits 1 below 40 times
cold or 60 times warm, as geometric means.
"""

import gc
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import pallas_lab as lab

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.kernels import cases

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 16)
FIRST = "correct/manual_double_buffering"
NAMES = [
    "speed/ring_all_reduce",
    "speed/streamed_add",
    "speed/tiled_matmul",
    "production/flash_attention",
]


def timed(case: Any, call: Callable[..., Any], args: Any) -> list[float]:
    jax.clear_caches()
    gc.collect()  # Else one side may pay for a collection that the other made due.
    seconds = []
    for scale in (1, 0.5):
        values = [scale * arg for arg in args]
        start = time.perf_counter()
        outputs = jax.block_until_ready(call(*values))
        seconds.append(time.perf_counter() - start)
        cases.assert_matches(case, values, outputs)
    return seconds


def ours(case: Any) -> list[float]:
    topology = lab.Topology(case.TOPOLOGY)
    fn, args = case.build(topology.mesh(case.MESH) if case.MESH else None)

    def call(*values: Any) -> Any:
        run = lab.simulate(fn, *values, topology=topology).raise_on_error()
        assert len(run.trace.dmas)
        return run.outputs

    return timed(case, call, args)


def theirs(case: Any) -> list[float]:
    mesh = None
    context = jax.sharding.use_abstract_mesh(
        AbstractMesh((), (), abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))
    )
    if case.MESH:
        mesh = jax.make_mesh(tuple(case.MESH.values()), tuple(case.MESH), (AxisType.Auto,))
        context = jax.set_mesh(mesh)
    with context, pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True)):
        fn, args = case.build(mesh)
        return timed(case, jax.jit(fn), args)


def ratios(name: str) -> list[float]:
    sides = (side(cases.load(cases.HERE / f"{name}.py")) for side in (ours, theirs))
    pairs = list(zip(*sides, strict=True))
    cells = (f"{a:7.3f} s against {b:6.2f} s ({b / a:4.0f}x)" for a, b in pairs)
    print(f"{name:32}", *cells, flush=True)
    return [b / a for a, b in pairs]


def main() -> None:
    ratios(FIRST)
    cold, warm = map(statistics.geometric_mean, zip(*map(ratios, NAMES), strict=True))
    print(f"JAX {jax.__version__}: {cold:.1f} times faster cold, and {warm:.0f} times warm")
    sys.exit(cold < 40 or warm < 60)


if __name__ == "__main__":
    main()
