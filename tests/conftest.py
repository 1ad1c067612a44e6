"""Keeps every test on the CPU, with eight devices, and provides the browser fixtures."""

import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"

pytest_plugins = ["pytester", "tests.browser", "tests.compiler_marker"]
