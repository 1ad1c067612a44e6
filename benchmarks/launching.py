"""What a remote kernel costs over a local one, with a real sshd on loopback.

python3 dev.py run python -m benchmarks.launching
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pallas_lab.launch.hosts import Host, add_host
from pallas_lab.launch.targets import refresh_targets
from pallas_lab.text import table_text, time_text
from tests.launch.parts import Kernel, Sshd, write_files


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def measure(name):
    kernel = Kernel(name)
    try:
        cases = {
            "Restart": (kernel.restart, 3),
            "Empty cell": (lambda: kernel.run("pass"), 50),
            "16 MB of output": (lambda: kernel.run("print('x' * 16_000_000)"), 5),
        }
        return {
            case: statistics.median(seconds(action) for _ in range(repeats))
            for case, (action, repeats) in cases.items()
        }
    finally:
        kernel.stop()


def main():
    with tempfile.TemporaryDirectory() as directory:
        sshd = Sshd(Path(directory))
        os.environ.update(
            PALLAS_LAB_HOSTS=f"{directory}/hosts.ini",
            PALLAS_LAB_SSH_CONFIG=str(sshd.config),
            JUPYTER_DATA_DIR=f"{directory}/data",
        )
        notebooks = Path(directory, "notebooks")
        write_files(notebooks, {f"module_{n}.py": "x = 1\n" * 1000 for n in range(20)})
        subprocess.run(["git", "init", "-q", notebooks], check=True)
        os.chdir(notebooks)
        add_host(Host("tpu", ("tpu",), python=sys.executable))
        refresh_targets()
        try:
            local, remote = measure("pallas-simulator"), measure("pallas-host-tpu")
        finally:
            sshd.stop()
    rows = [
        (case, time_text(time), time_text(remote[case]), f"{remote[case] / time:.2f}")
        for case, time in local.items()
    ]
    print(table_text([("Median", "Local", "Over SSH", "Ratio"), *rows], right=(1, 2, 3)))


if __name__ == "__main__":
    main()
