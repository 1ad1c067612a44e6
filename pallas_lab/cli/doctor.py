"""`pallas-lab doctor`: whether this installation can do each of its jobs."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import click
from jupyter_core.paths import jupyter_config_path, jupyter_path

import pallas_lab
from pallas_lab.cli.host_commands import report
from pallas_lab.errors import PallasLabError
from pallas_lab.launch import chips, gcloud, hosts
from pallas_lab.launch.preflight import Check
from pallas_lab.text import plural

_REINSTALL = "pip install --force-reinstall --no-deps .  (in a clone of Pallas Lab)"
_DEADLINE_S = 180
_SELF_TEST = """
from pallas_lab.dispatch import self_test
from pallas_lab.dispatch.simulation import simulate_unproved
for part in (self_test.verdicts, self_test.interception):
    self_test.run_part(part, simulate_unproved)
"""
_COMPILE = """
import jax, pallas_lab as lab
from jax.experimental import pallas as pl
def kernel(x_ref, out_ref):
    out_ref[...] = x_ref[...] + 1
x = jax.ShapeDtypeStruct((8, 128), "float32")
lab.compile(pl.pallas_call(kernel, out_shape=x), x, topology="v5e:2x2").raise_on_error()
"""


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _package(name: str, needed_for: str | None = None) -> Check:
    if version := _version(name):
        return Check(name, "ok", version)
    if needed_for:
        return Check(name, "warning", f"Needed for {needed_for}.", f"pip install {name}")
    return Check(name, "error", "Not installed.", f"pip install {name}")


def _chips() -> Check:
    present = chips.find_chips()
    if not present:
        return Check("chips", "ok", "No TPU here. The simulator and remote hosts need none.")
    busy = chips.busy_text(chips.find_holders(present))
    detail = f"{len(present)} x {present[0].generation}. {busy}".strip()
    return Check("chips", "warning" if busy else "ok", detail)


def _failure(script: str) -> str | None:
    """The last line of a script's error. It runs apart, since a broken JAX may end the process."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", script],
            env=os.environ | {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"},
            capture_output=True,
            text=True,
            timeout=_DEADLINE_S,
        )
    except subprocess.TimeoutExpired:
        return f"No result within {_DEADLINE_S} s."
    last = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
    return last.removeprefix("pallas_lab.errors.PallasLabError: ") if done.returncode else None


def _self_test() -> Check:
    if reason := _failure(_SELF_TEST):
        return Check("self-test", "error", reason)
    return Check("self-test", "ok", "Known faulty and correct kernels got their verdicts.")


def _compiler() -> Check:
    version = _version("libtpu")
    if version is None:
        lost = "Without it, lab.compile gives lint's answer, and estimates come from counts."
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            return Check("compiler", "warning", f"libtpu exists only for Linux on x86-64. {lost}")
        fix = f"pip install 'jax[tpu]=={_version('jax')}'"
        return Check("compiler", "warning", f"libtpu is not installed. {lost}", fix)
    if reason := _failure(_COMPILE):
        detail = f"libtpu {version} failed on a small kernel: {reason}"
        return Check("compiler", "error", detail, f"pip install 'jax[tpu]=={_version('jax')}'")
    return Check("compiler", "ok", f"libtpu {version} compiled a small kernel for v5e.")


def _lab_extension() -> Check:
    for directory in jupyter_path("labextensions"):
        if Path(directory, "pallas-lab/package.json").is_file():
            return Check("lab extension", "ok", str(Path(directory, "pallas-lab")))
    return Check("lab extension", "error", "JupyterLab cannot find it.", _REINSTALL)


def _server_extension() -> Check:
    from jupyter_server.extension.config import ExtensionConfigManager

    manager = ExtensionConfigManager(read_config_path=jupyter_config_path())
    if manager.get_jpserver_extensions().get("pallas_lab"):
        return Check("server extension", "ok", "Enabled.")
    fix = "jupyter server extension enable pallas_lab"
    return Check("server extension", "error", "Not enabled.", fix)


def _hosts() -> Check:
    try:
        count = len(hosts.read_hosts())
    except PallasLabError as error:
        return Check("hosts", "error", str(error))
    return Check("hosts", "ok", f"{plural(count, 'host')} in {hosts.hosts_path()}")


@click.command()
def doctor() -> None:
    """Run the self-test, and report chips, the compiler and the extension. Exits 1 on an error."""
    ssh = shutil.which("ssh")
    report(
        [
            Check("pallas-lab", "ok", pallas_lab.__version__),
            Check("Python", "ok", f"{platform.python_version()} ({sys.executable})"),
            *map(_package, ("jax", "jaxlib", "jupyterlab", "anywidget")),
            _package("ipyparallel", "multi-host slices"),
            _self_test(),
            _chips(),
            _compiler(),
            _lab_extension(),
            _server_extension(),
            Check("ssh", "ok" if ssh else "warning", ssh or "Needed for remote hosts."),
            Check("gcloud", "ok", gcloud.find_gcloud() or "Not installed, and optional."),
            _hosts(),
        ]
    )
