"""Times large bfloat16 kernels, with every check on, beside XLA's plain version on the CPU.

    python benchmarks/arithmetic.py

Each side has the best of three calls. Exits 1 if a kernel takes over 1.5 times as long.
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

BLOCK, SCALE = 512, 128**-0.5


def plain_matmul(x: Any, y: Any) -> Any:
    return jnp.dot(x, y, preferred_element_type=np.float32).astype(x.dtype)


def plain_attention(q: Any, k: Any, v: Any) -> Any:
    logits = jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=np.float32)
    weights = jax.nn.softmax(SCALE * logits).astype(v.dtype)
    return jnp.einsum("bhqk,bhkd->bhqd", weights, v, preferred_element_type=np.float32)


def attention(block: int) -> Callable[..., Any]:
    sizes = flash.BlockSizes(block_q=block, block_k_major=block, block_k=block, block_b=1)
    return functools.partial(flash.flash_attention, sm_scale=SCALE, block_sizes=sizes)


CASES = {
    "Matmul of 4096³": (matmul(4096, BLOCK, BLOCK, BLOCK), plain_matmul, (2, 4096, 4096)),
    "Attention, 8 heads of 4,096": (attention(BLOCK), plain_attention, (3, 1, 8, 4096, 128)),
    "The same in blocks of 128": (attention(128), plain_attention, (3, 1, 8, 4096, 128)),
}


def best(call: Callable[[], Any]) -> tuple[float, np.ndarray]:
    seconds = []
    for _ in range(3):
        last_run.held, start = None, time.perf_counter()
        result = jax.block_until_ready(call())
        seconds.append(time.perf_counter() - start)
    return min(seconds), np.asarray(result, np.float32)


def ratio(name: str) -> float:
    kernel, plain, shape = CASES[name]
    args = np.random.default_rng(0).standard_normal(shape, np.float32).astype(jnp.bfloat16)
    ours, found = best(lambda: lab.simulate(kernel, *args).raise_on_error().outputs)
    theirs, expected = best(functools.partial(jax.jit(plain), *map(jnp.asarray, args)))
    np.testing.assert_allclose(found, expected, 0.02, 0.02)
    print(f"{name:28} {time_text(ours)} against {time_text(theirs)}: {ours / theirs:.2f}x")
    return ours / theirs


if __name__ == "__main__":
    sys.exit(max([ratio(name) for name in CASES if "".join(sys.argv[1:]) in name]) > 1.5)
