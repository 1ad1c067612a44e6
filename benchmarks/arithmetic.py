"""Times large bfloat16 kernels, with every check on, beside XLA's plain version on the CPU.

    python benchmarks/arithmetic.py

Each side has the best of five calls on the same JAX arrays. Attention has two plain versions. Exits
1 if a kernel takes over 1.5 times as long as the faster.
"""

import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import flash_attention as flash
from measured.matmuls import matmul

import pallas_lab as lab
from pallas_lab.dispatch.last_run import last_run
from pallas_lab.text import time_text

SCALE = 128**-0.5


def plain_matmul(x: Any, y: Any) -> Any:
    return jnp.dot(x, y, preferred_element_type=np.float32).astype(x.dtype)


def plain_attention(q: Any, k: Any, v: Any) -> Any:
    logits = jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=np.float32)
    weights = jax.nn.softmax(SCALE * logits).astype(v.dtype)
    return jnp.einsum("bhqk,bhkd->bhqd", weights, v, preferred_element_type=np.float32)


def library_attention(*arrays: Any) -> Any:
    return jax.nn.dot_product_attention(*(x.swapaxes(1, 2) for x in arrays)).swapaxes(1, 2)


def attention(block: int) -> Callable[..., Any]:
    sizes = flash.BlockSizes(block_q=block, block_k_major=block, block_k=block, block_b=1)
    return functools.partial(flash.flash_attention, sm_scale=SCALE, block_sizes=sizes)


MATMUL = {"jnp.dot": plain_matmul}, (2, 4096, 4096)
ATTENTION = {"einsum": plain_attention, "jax.nn": library_attention}, (3, 1, 8, 4096, 128)
CASES = {
    **{f"Matmul, blocks of {n}": (matmul(4096, n, n, n), *MATMUL) for n in (1024, 512)},
    **{f"Attention, blocks of {n}": (attention(n), *ATTENTION) for n in (1024, 512, 128)},
}


def best(call: Callable[[], Any]) -> tuple[float, np.ndarray]:
    seconds = []
    for _ in range(5):
        last_run.held, start = None, time.perf_counter()
        result = jax.block_until_ready(call())
        seconds.append(time.perf_counter() - start)
    return min(seconds), np.asarray(result, np.float32)


def ratio(name: str) -> float:
    kernel, plain_versions, shape = CASES[name]
    values = np.random.default_rng(0).standard_normal(shape, np.float32).astype(jnp.bfloat16)
    args = list(map(jnp.asarray, values))
    ours, found = best(lambda: lab.simulate(kernel, *args).raise_on_error().outputs)
    times = {}
    for label, plain in plain_versions.items():
        times[label], expected = best(functools.partial(jax.jit(plain), *args))
        np.testing.assert_allclose(found, expected, 0.02, 0.02)
    cells = (f"{ours / each:.2f}x {label}'s {time_text(each)}" for label, each in times.items())
    print(f"{name:26} {time_text(ours)}:", ", ".join(cells))
    return ours / min(times.values())


if __name__ == "__main__":
    sys.exit(max([ratio(name) for name in CASES if "".join(sys.argv[1:]) in name]) > 1.5)
