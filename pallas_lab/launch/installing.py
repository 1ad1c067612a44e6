"""Installs this very Pallas Lab on a host, in an environment of its own."""

import base64
import concurrent.futures
import hashlib
import importlib.metadata
import io
import subprocess
import sys
import zipfile
from pathlib import Path

import pallas_lab
from pallas_lab.errors import PallasLabError
from pallas_lab.launch import preflight, ssh
from pallas_lab.launch.hosts import Host, edit_host

_DEADLINE_S = 1800
_PACKAGE = Path(pallas_lab.__file__).parent
_WHEEL = f"pallas_lab-{pallas_lab.__version__}-py3-none-any.whl"
_PYTHON = "{}.{}".format(*sys.version_info)
_NO_LIBTPU = "Going on without libtpu."
_FOLDER = "~/.local/share/pallas-lab"
_ENVIRONMENT = f"env-{_PYTHON}"


def script() -> str:
    """What runs on each worker. It takes this machine's versions of Python and JAX."""
    install = f'"$uv" pip install --python {_ENVIRONMENT} --constraints versions.txt'
    return f"""\
set -e
mkdir -p {_FOLDER}
cd {_FOLDER}
cat > {_WHEEL}  # This machine's Pallas Lab, sent over SSH.
echo jax=={importlib.metadata.version("jax")} > versions.txt
uv=$(command -v uv || echo uv/bin/uv)
[ -x "$uv" ] || python3 -m pip install --target uv uv
"$uv" venv --allow-existing --python {_PYTHON} {_ENVIRONMENT}
{install} --reinstall-package pallas-lab './{_WHEEL}[cluster]'
{install} './{_WHEEL}[tpu]' pip ||
  echo '{_NO_LIBTPU}'
"""


def install(host: Host) -> list[preflight.Check]:
    """Runs `script` on every worker, points the host's `python` at the result, and checks it."""
    host, checks = preflight.log_in(host)
    if preflight.is_locked_out(checks):
        return checks
    wheel = _wheel()
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        said = set(pool.map(lambda worker: _install_on(host, worker, wheel), range(len(host.ssh))))
    python = f"{_FOLDER}/{_ENVIRONMENT}/bin/python"
    warnings = [preflight.Check("install", "warning", text) for text in said if text]
    return preflight.check_host(edit_host(host.name, {"python": python})) + warnings[:1]


def _install_on(host: Host, worker: int, wheel: bytes) -> str | None:
    """Returns why libtpu could not be installed, if it could not."""
    command = ssh.command(host, worker, "sh", "-c", script())
    try:
        done = subprocess.run(command, input=wheel, capture_output=True, timeout=_DEADLINE_S)
        reason = done.stderr.decode(errors="replace").strip()[-1500:]
        if not done.returncode:
            return f"{_NO_LIBTPU} {reason[-400:]}" if _NO_LIBTPU.encode() in done.stdout else None
    except subprocess.TimeoutExpired:
        reason = f"It did not end within {_DEADLINE_S // 60} minutes."
    raise PallasLabError(
        f"Installing on {host.ssh[worker]} failed. The host's settings are unchanged.\n{reason}"
    )


def _wheel() -> bytes:
    """Made from the installed package, since this machine may have no clone and no Node."""
    files = {
        path.relative_to(_PACKAGE.parent).as_posix(): path.read_bytes()
        for path in sorted(_PACKAGE.rglob("*"))
        if path.is_file()
        and not {"__pycache__", "labextension"} & set(path.relative_to(_PACKAGE).parts)
    }
    info = f"pallas_lab-{pallas_lab.__version__}.dist-info"
    installed = importlib.metadata.distribution("pallas-lab")
    for name in ("METADATA", "WHEEL", "entry_points.txt"):
        files[f"{info}/{name}"] = (installed.read_text(name) or "").encode()
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return wheel.getvalue()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
