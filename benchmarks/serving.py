"""Times the first call of JAX's ragged paged attention, beside that of version 0.1.0.

    python benchmarks/serving.py

Each side has the best of seven new processes, taken in turn. The older source comes from git, and
must be able to run on this JAX. Exits 1 below 3 times as fast.
"""

import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as ops

ROOT, RELEASE = Path(__file__).resolve().parents[1], "218dff2"


def first_call() -> float:
    from pallas_lab import simulate

    rng, shapes = np.random.default_rng(0), [(512, 32, 128), (256, 16, 16, 128)]
    queries, pages = (rng.standard_normal(s, np.float32).astype(jnp.bfloat16) for s in shapes)
    steering = [328, 180, 255, 1000], np.arange(256).reshape(4, 64), [0, 192, 320, 384, 512], [4]
    args = queries, pages, *(np.array(values, np.int32) for values in steering)
    blocks = {"num_kv_pages_per_block": 8, "num_queries_per_block": 64}
    fn = functools.partial(ops.ragged_paged_attention, sm_scale=0.09, **blocks)
    start = time.perf_counter()
    run = simulate(fn, *args, topology="v6e:1x1").raise_on_error()
    seconds = time.perf_counter() - start
    expected = ops.ref_ragged_paged_attention(*map(jnp.asarray, args), sm_scale=0.09)
    np.testing.assert_allclose(np.float32(run.outputs), np.float32(expected), atol=0.05)
    return seconds


def in_new_process(source: Path | str) -> float:
    environment = os.environ | {"PYTHONPATH": str(source)}
    return float(subprocess.check_output([sys.executable, __file__, "--once"], env=environment))


def main() -> None:
    with tempfile.TemporaryDirectory() as released:
        archive = subprocess.check_output(["git", "archive", RELEASE, "pallas_lab"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", released], input=archive, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", released], check=True)
        rounds = [(in_new_process(ROOT), in_new_process(released)) for _ in range(7)]
    now, before = map(min, zip(*rounds, strict=True))
    print(f"{now:.2f} s against {before:.2f} s: {before / now:.1f} times as fast")
    sys.exit(before < 3 * now)


if __name__ == "__main__":
    if sys.argv[1:] == ["--once"]:
        print(first_call())
    else:
        main()
