"""Times `lab.simulate` beside JAX's TPU interpret mode with race detection.

    python benchmarks/speed.py

Cold is the first call, with tracing and compiling; warm is the next, on new values. Our side has
every check on and builds the table of DMAs. A warm call reuses the analysis of the one before, so a
third is timed with that forgotten. Exits 1 below 12 times cold or 100 times warm, as geometric
means.
"""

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
from pallas_lab.dispatch.last_run import last_run

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.kernels import cases

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 16)
NAMES = [
    "speed/ring_all_reduce",
    "speed/streamed_add",
    "speed/tiled_matmul",
    "production/flash_attention",
]


def timed(case: Any, call: Callable[..., Any], args: Any, scales: Any = (1, 0.5)) -> list[float]:
    seconds = []
    for scale in scales:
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

    jax.clear_caches()
    seconds = timed(case, call, args)
    last_run.held = None
    return seconds + timed(case, call, args, [0.25])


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
        jax.clear_caches()
        cold, warm = timed(case, jax.jit(fn), args)
    return [cold, warm, warm]


def main() -> None:
    ratios = []
    for name in NAMES:
        pairs = list(
            zip(
                *(side(cases.load(cases.HERE / f"{name}.py")) for side in (ours, theirs)),
                strict=True,
            )
        )
        ratios.append([b / a for a, b in pairs])
        print(
            f"{name:28}",
            *(f"{a:7.3f} s against {b:6.2f} s ({b / a:4.0f}x)" for a, b in pairs),
            flush=True,
        )
    cold, warm, anew = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"JAX {jax.__version__}: {cold:.1f} times faster cold, {warm:.0f} times warm, ", end="")
    print(f"{anew:.0f} times warm and analysed anew")
    sys.exit(cold < 12 or warm < 100)


if __name__ == "__main__":
    main()
