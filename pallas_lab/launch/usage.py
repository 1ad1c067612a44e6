"""HBM use and duty cycle of chips, from tpu-info.

It runs as a child process, because tpu-info's calls have no deadline.
"""

import importlib.util
import json
import subprocess
import sys
from collections.abc import Mapping, Sequence

from pallas_lab.launch.chips import Holder, LocalChip

Usage = dict[str, float]


def read_usage(
    chips: Sequence[LocalChip], holders: Mapping[int, Holder], deadline_s: float = 5
) -> dict[int, Usage]:
    """By chip index, for the chips whose holder answers. libtpu serves it only while it runs."""
    served: dict[int, list[int]] = {}
    for index, holder in sorted(holders.items()):
        if holder.metrics_port:
            served.setdefault(holder.metrics_port, []).append(index)
    if not served or importlib.util.find_spec("tpu_info") is None:
        return {}
    command = [sys.executable, "-P", "-m", __name__, chips[0].generation, json.dumps(served)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=deadline_s)
        return {int(index): usage for index, usage in json.loads(done.stdout).items()}
    except (subprocess.TimeoutExpired, ValueError):
        return {}


def _query(generation: str, served: Mapping[str, list[int]]) -> dict[int, Usage]:
    import grpc
    from tpu_info import device, metrics

    model = next((chip for chip in device.TpuChip if chip.value.name == generation), None)
    if model is None:
        return {}
    # A tpu7x reports a duty cycle for each device, and older chips one for the chip.
    read = metrics.get_chip_usage_new if generation == "7x" else metrics.get_chip_usage
    cores = model.value.devices_per_chip
    found = {}
    for port, indices in served.items():
        try:
            rows = read(model, f"127.0.0.1:{port}")
        except (grpc.RpcError, AssertionError):  # No program is running, or it is just starting.
            continue
        if len(rows) != cores * len(indices):
            continue
        for n, index in enumerate(indices):
            own = rows[n * cores : (n + 1) * cores]
            found[index] = {
                "hbm_used_bytes": sum(row.memory_usage for row in own),
                "hbm_total_bytes": sum(row.total_memory for row in own),
                "duty_cycle_percent": sum(row.duty_cycle_pct for row in own) / cores,
            }
    return found


if __name__ == "__main__":
    print(json.dumps(_query(sys.argv[1], json.loads(sys.argv[2]))))
