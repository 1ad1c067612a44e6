"""How quickly the debugger answers a step in flash attention with a grid of 512 steps.

    python benchmarks/stepping.py

A step is the page's two requests: the next line with its variables, and one of them in full. They
are timed from the first, the middle and the last grid step, in both directions, for long enough to
leave the lines whose values are held. Exits with 1 if one takes more than 300 ms.
"""

import os
import statistics
import sys
import time
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

import numpy as np
from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

import pallas_lab as lab
from pallas_lab.text import table_text, time_text

MOST_SECONDS, STEPS = 0.3, 700


def step(view: Any, stop: dict[str, Any], direction: int) -> dict[str, Any]:
    go = {"how": "into", "direction": direction, "lane": stop["lane"], "time": stop["time"]}
    answer = view.answer({"go": go})
    answer.pack()
    stop = answer.data["stop"]
    rows = [row for frame in stop["frames"] for row in frame["rows"]]
    view.answer({"value": {"row": [*stop["made"], *rows, *stop["refs"]][0]}}).pack()
    return stop


def main() -> int:
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 8, 1024, 128), np.float32)
    lab.simulate(flash_attention, q, k, v)
    began = time.perf_counter()
    run = lab.simulate(flash_attention, q, k, v)
    run_seconds = time.perf_counter() - began
    assert (run.trace.spans.kind == "step").sum() == 512
    view, end_ns = run._view(), run.trace.spans.end_ns.max()
    rows = [("from", "going there", "median step", "slowest step", "slowest / a run")]
    slowest = 0.0
    for name, share, direction in (("first", 0, 1), ("middle", 0.5, -1), ("last", 0.97, -1)):
        began = time.perf_counter()
        stop = view.answer({"go": {"how": "stay", "lane": 0, "time_ns": share * end_ns}}).data[
            "stop"
        ]
        seconds = [time.perf_counter() - began]
        for _ in range(STEPS):
            began = time.perf_counter()
            stop = step(view, stop, direction)
            seconds.append(time.perf_counter() - began)
        worst = max(seconds[1:])
        figures = map(time_text, (seconds[0], statistics.median(seconds[1:]), worst))
        rows.append((name, *figures, f"{worst / run_seconds:.2f}"))
        slowest = max(slowest, worst)
    print(f"An ordinary run takes {time_text(run_seconds)}.")
    print(table_text(rows, right=range(1, 5)))
    return 0 if slowest <= MOST_SECONDS else 1


if __name__ == "__main__":
    sys.exit(main())
