"""tokamax's attention and grouped-matmul kernels, and the times of the latter on v5p."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from measured.points import Point, rows

import pallas_lab as lab

TOKAMAX = "tokamax==0.0.18"
TOOLS = Path(__file__).resolve().parents[2] / ".tools"


@functools.cache
def download(requirement: str, *options: str) -> Path:
    """Into a folder of its own, so that the environment stays as it is."""
    folder = TOOLS / requirement.replace("==", "-")
    if not (folder / "tokamax").exists():
        uv = shutil.which("uv") or shutil.which("uv", path=TOOLS / "bin")
        pip = (
            [uv, "pip", "install", "--python", sys.executable]
            if uv
            else [sys.executable, "-m", "pip", "install"]
        )
        subprocess.run([*pip, "--quiet", "--target", folder, *options, requirement], check=True)
    return folder


@functools.cache
def install() -> Path:
    folder = download(TOKAMAX)
    sys.path.append(str(folder))
    # tokamax imports flax 0.12.12, which imports a name that JAX 0.12.2 dropped.
    vars(sys.modules["jax._src.tree_util"]).setdefault("_registry", {})
    return folder / "tokamax"


def _bf16(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def grouped_matmul(row: dict[str, str]) -> tuple[Any, ...]:
    from tokamax._src.ops.ragged_dot import pallas_mosaic_tpu as ops

    m, k, n, groups, bm, bk, bn = (
        int(row[key]) for key in ("m", "k", "n", "groups", "bm", "bk", "bn")
    )
    sizes = np.bincount(np.random.default_rng(0).choice(groups, m), minlength=groups)
    if "/" in row["group_sizes"]:
        sizes = np.array(row["group_sizes"].split("/"), int)
    config = ops.Config(tile_m=bm, tile_k=bk, tile_n=bn, input_buffer_count=int(row["lhs_buffers"]))
    op = ops.PallasMosaicTpuRaggedDot(config=config, bypass_device_check=True)
    return lambda a, b, sizes: op(a, b, group_sizes=sizes), _bf16(m, k), _bf16(groups, k, n), sizes


def attention(row: dict[str, str]) -> tuple[Any, ...]:
    from tokamax._src.ops.attention import pallas_mosaic_tpu as ops

    config = ops.Config(
        **{
            key: int(row[key]) for key in row if key.startswith("block_") or key.endswith("_layout")
        },
        **{key: row[key] == "True" for key in row if key.startswith("use_")},
    )
    op = ops.PallasMosaicTpuFlashAttention(config=config, bypass_device_check=True)
    inputs = (_bf16(*map(int, row[name].split("x"))) for name in "qkv")
    flags = {"is_causal": row["causal"] == "True", "return_residuals": row["residuals"] == "True"}
    return functools.partial(op, **flags), *inputs


def estimate(build: Any, chip: str, row: dict[str, str], compiler: bool) -> float:
    run = lab.estimate(*build(row), topology=chip, compiler=compiler)
    return run.raise_on_error().estimated_seconds


def points() -> list[Point]:
    install()
    return [
        Point(
            "v5p grouped matmuls",
            row["shapes"].partition(" group_sizes")[0],
            float(row["measured_seconds"]),
            functools.partial(estimate, grouped_matmul, "v5p", row),
        )
        for row in rows("grouped_matmul")
    ]
