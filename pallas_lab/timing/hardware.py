"""The constants of the time model, each with its source and status."""

import dataclasses
import functools

GENERATIONS = ("v4", "v5e", "v5p", "v6e", "tpu7x")

_CORPUS = "SJTU-IFS/pallas-kernel-corpus (SparseCore gathers)"
_JAX = "JAX, pltpu.get_tpu_info"
_BOOK = "jax-ml/scaling-book"
_V4 = "ayaka14732/tpu-v4-latency-numbers"
_TOKAMAX = "tokamax's timings"
_MATMULS = "the v5e matmul timings"


@dataclasses.dataclass(frozen=True)
class Constant:
    """A value for each generation, and a letter for each: Published, Measured, Fitted, Assumed."""

    values: tuple[float, ...]
    status: str
    source: str


def _all(value: float, status: str, source: str) -> Constant:
    return Constant((value,) * len(GENERATIONS), status, source)


TABLE = {
    "clock_ghz": Constant(
        (1.05, 1.5, 1.75, 1.75, 1.9), "MPAAF", f"{_V4}; {_BOOK}; tokamax's tpu7x timings"
    ),
    "core_tflops": Constant((137, 197, 229.5, 920, 1155), "PPPPP", f"{_JAX} (bfloat16)"),
    "int8_speedup": Constant((1, 2, 2, 2, 1), "PPPPP", _JAX),
    "int4_speedup": Constant((1, 4, 4, 4, 1), "PPPPP", _JAX),
    "fp8_speedup": Constant((1, 1, 1, 1, 2), "PPPPP", _JAX),
    "mxu_width": Constant((128, 128, 128, 256, 256), "PPPPP", _JAX),
    "mxu_count": Constant((4, 4, 4, 2, 2), "PPPPP", _JAX),
    "mxu_latency_cycles": _all(170, "AFAAA", _MATMULS),
    "matmul_hold_cycles": Constant(
        (16, 16, 16, 8, 8), "AAAAA", "for each bfloat16 vmatmul, from the peak rate"
    ),
    "vector_slots": Constant((2, 4, 4, 4, 4), "APPAA", _BOOK),
    "load_slots": Constant((1, 3, 3, 3, 3), "AAPAA", _BOOK),
    "store_slots": Constant((1, 1, 1, 2, 2), "AAAFF", _TOKAMAX),
    "vector_registers": Constant((32, 64, 64, 64, 64), "AAAAA", "for each core"),
    "has_packed_arithmetic": Constant(
        (0, 0, 0, 1, 1), "PPPPP", "Mosaic widens bfloat16 before v6e"
    ),
    "has_accumulators": Constant((0, 0, 0, 0, 1), "PPPPP", "JAX's tests of the explicit MXU calls"),
    "spilled_share": Constant((0.5, 0.5, 0.5, 1, 0.5), "AAFFA", _TOKAMAX),
    "overlap_power": Constant((6, 6, 6, 5, 3), "AAFFF", _TOKAMAX),
    "mxu_efficiency": Constant((1, 1, 1, 1, 0.78), "AAAAF", _TOKAMAX),
    "cross_lane_latency_cycles": _all(100, "AAAAA", "for each reduction or shuffle in a chain"),
    "transcendental_cycles": Constant(
        (1, 1, 1, 0.5, 0.5), "AAAFA", f"for each register; {_TOKAMAX}"
    ),
    "cross_lane_cycles": Constant((3, 3, 3, 1, 1), "AAFFA", f"for each register; {_TOKAMAX}"),
    "step_cycles": _all(30, "AFAAA", _MATMULS),
    "issue_cycles": _all(10, "AAAAA", "for each DMA, wait and signal"),
    "launch_ns": _all(500, "AAAAA", "for each kernel and each run of XLA operations"),
    "subcore_launch_ns": _all(20_000, "AAAFA", _CORPUS),
    "subcore_issue_ns": _all(12.7, "AAAFA", f"for each DMA that a subcore starts; {_CORPUS}"),
    "subcore_operation_ns": _all(0.12, "AAAFA", f"for each vector; {_CORPUS}"),
    "hbm_gb_s": Constant((1230, 820, 2765, 1640, 7400), "PPPPP", f"{_JAX}; Cloud TPU docs for v5p"),
    "hbm_efficiency": _all(0.87, "AFAAA", _MATMULS),
    "hbm_turnaround_ns": Constant(
        (230, 0, 0, 0, 0), "FAAAA", "ayaka14732/pallas-tpu-tutorial (between reads and writes)"
    ),
    "core_dma_gb_s": Constant(
        (990, 820, 2765, 1640, 3200), "MAAAM", f"{_V4}; AI-Hypercomputer/tpu-recipes"
    ),
    "dma_latency_ns": Constant((430, 450, 450, 450, 450), "MFAAA", f"{_V4}; {_MATMULS}"),
    "ici_gb_s": Constant((43.4, 42.75, 90, 90, 90), "MMPPA", f"{_V4}; {_BOOK}"),
    "hop_ns": _all(470, "MAAAA", _V4),
    "remote_latency_ns": _all(790, "MAAAA", _V4),
    "signal_ns": _all(300, "MAAAA", _V4),
    "collective_step_ns": _all(2000, "FAAAA", "ayaka14732/pallas-tpu-tutorial (XLA's psum)"),
    "dcn_gb_s": Constant((6.25, 3.125, 6.25, 12.5, 12.5), "PPPPP", _BOOK),
    "pcie_gb_s": Constant(
        (16, 16, 16, 32, 32), "AAAAA", "PCIe 4 and 5, 16 lanes, at half their rate"
    ),
    "dcn_latency_ns": _all(50_000, "AAAAA", "a data-centre round trip"),
}


class Hardware:
    """One generation's column of the table. A rate in GB/s is also one in bytes a nanosecond."""

    def __init__(self, generation: str) -> None:
        column = GENERATIONS.index(generation)
        vars(self).update({name: constant.values[column] for name, constant in TABLE.items()})

    def __getattr__(self, name: str) -> float:
        raise AttributeError(name)


hardware_of = functools.cache(Hardware)
