"""libtpu gives the default layout of any shape with no hardware."""

import json
import os
import random
import subprocess
import sys

import jax.numpy as jnp
import pytest

from pallas_lab.sharding.layouts import layout_of

ASK = """
import json, sys, jax.numpy as jnp
from jax.experimental import topologies
cases = json.load(sys.stdin)
for name in sys.argv[1:]:
    chip = topologies.get_topology_desc(name, "tpu").devices[0]
    layouts = [chip.client.get_default_layout(jnp.dtype(d), s, chip) for d, s in cases]
    print(json.dumps(list(map(str, layouts))))
"""
OFF_A_TPU = {
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_LOG_DIR": "disabled",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
}


@pytest.mark.libtpu
def test_default_layouts_are_those_of_libtpu():
    choose = random.Random(0).choice
    dtypes = ["float32", "int32", "bfloat16", "int8", "float8_e4m3fn", "bool", "int4"]
    sizes = [1, 2, 3, 4, 5, 8, 9, 12, 16, 28, 32, 60, 64, 100, 128, 200, 256, 1000, 1024]
    cases = [(choose(dtypes), [choose(sizes) for _ in range(n % 5)]) for n in range(1000)]
    chips = ["v4:2x2x1", "v5e:2x2", "v5p:2x2x1", "v6e:2x2", "tpu7x:2x2x1"]
    answer = subprocess.run(
        [sys.executable, "-c", ASK, *chips],
        input=json.dumps(cases),
        env=os.environ | OFF_A_TPU,
        capture_output=True,
        text=True,
    )
    assert answer.returncode == 0, answer.stderr
    ours = [str(layout_of(shape, jnp.dtype(dtype))) for dtype, shape in cases]
    assert list(map(json.loads, answer.stdout.splitlines())) == [ours] * len(chips)
