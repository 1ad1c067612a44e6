"""Finds what a host lacks before a kernel is started there, and says how to fix it."""

import concurrent.futures
import dataclasses
import hashlib
import json
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any, Literal

import pallas_lab
from pallas_lab.errors import PallasLabError
from pallas_lab.launch import gcloud, ssh
from pallas_lab.launch.hosts import Host

_DEADLINE_S = 60
_MARK = "pallas-lab-probe "

# Runs on any Python 3, and imports neither JAX nor libtpu, so it takes no chip.
_PROBE = """
import hashlib, importlib.util, json, os, pathlib, sys
found = {name: bool(importlib.util.find_spec(name)) for name in ("libtpu", "ipyparallel")}
found["python"] = sys.version_info[:3]
found["directory"] = os.path.isdir(os.path.expanduser(sys.argv[1]))
try:
    import ipykernel, pallas_lab
    from pallas_lab.launch import chips
    present = chips.find_chips()
    found["chips"] = [chip.generation for chip in present]
    found["busy"] = chips.busy_text(chips.find_holders(present))
    sources = pathlib.Path(pallas_lab.__file__).parent.rglob("*.py")
    digests = sorted(hashlib.sha256(path.read_bytes()).digest() for path in sources)
    found["build"] = hashlib.sha256(b"".join(digests)).hexdigest()
    found["pallas_lab"] = pallas_lab.__version__
except Exception as error:
    found["import_error"] = str(error)
print("\\n" + sys.argv[2] + json.dumps(found))
"""


@dataclasses.dataclass(frozen=True)
class Check:
    """A kernel cannot start after an `error`. After a `warning` it may find no TPU."""

    name: str
    status: Literal["ok", "warning", "error"]
    detail: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.name}: {self.detail}" + (f" Fix: {self.fix}" if self.fix else "")


def check_host(host: Host) -> list[Check]:
    """Of a slice, a check names its worker unless all agree."""
    return log_in(host)[1]


def log_in(host: Host) -> tuple[Host, list[Check]]:
    """Checks the host. If it is gcloud's and a login fails, gcloud is asked how to reach it now."""
    try:
        ssh.refuse_windows()
        checks = [] if host.awaits_gcloud else _check_workers(host)
        if host.awaits_gcloud or (host.gcloud and is_locked_out(checks)):
            host = gcloud.introduce(host)
            checks = _check_workers(host)
    except PallasLabError as error:
        checks = [Check("login", "error", str(error))]
    return host, checks


def is_locked_out(checks: list[Check]) -> bool:
    return any(check.name.startswith("login") and check.status == "error" for check in checks)


def _check_workers(host: Host) -> list[Check]:
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda worker: check_worker(host, worker), range(len(host.ssh))))
    common = [check for check in results[0] if all(check in checks for checks in results)]
    return common + [
        dataclasses.replace(check, name=f"{check.name} on {destination}")
        for destination, checks in zip(host.ssh, results, strict=True)
        for check in checks
        if check not in common
    ]


def check_worker(host: Host, worker: int) -> list[Check]:
    login = shlex.join(ssh.login_command(host, worker))
    try:
        done = subprocess.run(
            ssh.python_command(host, worker, "-", host.directory, _MARK),
            input=_PROBE,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_DEADLINE_S,
        )
    except FileNotFoundError:
        return [Check("login", "error", "This machine has no ssh. Install OpenSSH's client.")]
    except subprocess.TimeoutExpired:
        return [Check("login", "error", f"No answer within {_DEADLINE_S} s.", login)]
    complaint = (done.stderr.strip().splitlines() or [f"Status {done.returncode}."])[-1]
    if done.returncode == 255:
        failure = _login_failure(done.stderr, complaint, login)
        ask_gcloud = f"pallas-lab targets check {host.name}"
        return [dataclasses.replace(failure, fix=ask_gcloud) if host.gcloud else failure]
    logged_in = Check("login", "ok", "The host key is known, and the login works.")
    _, marked, report = done.stdout.rpartition(_MARK)
    if not marked:
        detail = f"{host.python} does not run ({complaint}). Install one, or set `python`."
        return [logged_in, Check("Python", "error", detail, _install_command(host))]
    return [logged_in, *_judge(json.loads(report.splitlines()[0]), host, login)]


def _login_failure(stderr: str, complaint: str, login: str) -> Check:
    if "IDENTIFICATION HAS CHANGED" in stderr:
        detail = "The host key has changed. Find out why before you remove the old one."
    elif "Host key verification failed" in stderr:
        detail = "The host key is not known yet. Log in once, and compare its fingerprint."
    elif "Permission denied" in stderr:
        detail = "The host refused your key. Install it there, or load it with ssh-add."
        return Check("login", "error", detail, "ssh-copy-id" + login.removeprefix("ssh"))
    else:
        detail = f"{complaint}. Is the host running?"
    return Check("login", "error", detail, login)


def _install_command(host: Host) -> str:
    return f"pallas-lab targets install {host.name}"


def _build() -> str:
    """As the probe works it out. Two copies can differ, and have one version number."""
    sources = Path(pallas_lab.__file__).parent.rglob("*.py")
    digests = sorted(hashlib.sha256(path.read_bytes()).digest() for path in sources)
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _judge(found: dict[str, Any], host: Host, login: str) -> list[Check]:
    install, is_slice = _install_command(host), len(host.ssh) > 1
    version = ".".join(map(str, found["python"]))
    if found["python"] < [3, 11]:
        return [Check("Python", "error", f"{version} is older than 3.11.", install)]
    if is_slice and found["python"][:2] != list(sys.version_info[:2]):
        here = "{}.{}".format(*sys.version_info)
        detail = f"{version} there, {here} here. %%px works, but tpu_slice.view needs them alike."
        checks = [Check("Python", "warning", detail, install)]
    else:
        checks = [Check("Python", "ok", version)]

    ours, theirs = pallas_lab.__version__, found.get("pallas_lab")
    if theirs is None:
        checks.append(Check("pallas_lab", "error", f"{found['import_error']}.", install))
    elif found["build"] == _build():
        checks.append(Check("pallas_lab", "ok", ours))
    else:
        there = f"Another build of {theirs}" if theirs == ours else f"{theirs} (not {ours})"
        detail = f"{there} is there, so results may differ. Upgrade it."
        checks.append(Check("pallas_lab", "warning", detail, install))
    if found["libtpu"]:
        checks.append(Check("libtpu", "ok", "Installed."))
    else:
        checks.append(Check("libtpu", "warning", "Not installed.", install))
    if is_slice and not found["ipyparallel"]:
        checks.append(Check("ipyparallel", "error", "A slice needs it on every host.", install))
    if not found["directory"]:
        make = f"mkdir -p {ssh.quoted(host.directory)}"
        fix = f"{login} {shlex.quote(make)}"
        checks.append(Check("directory", "error", f"{host.directory} does not exist.", fix))
    if chips := found.get("chips"):
        detail = f"{len(chips)} x {chips[0]}. {found['busy']}".strip()
        checks.append(Check("chips", "warning" if found["busy"] else "ok", detail))
    elif theirs:
        checks.append(Check("chips", "warning", "No TPU is attached to this host."))
    return checks
