"""Finds Cloud TPU VMs, and how to log in to them, with the user's own gcloud.

It follows the Cloud SDK's `tpus/tpu_vm/ssh.py` and `util/ssh/ssh.py`.
"""

import dataclasses
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

from pallas_lab.errors import PallasLabError
from pallas_lab.launch.hosts import Host, edit_host

_LIST_DEADLINE_S = 60
_LOGIN_DEADLINE_S = 300  # A new key takes a while to reach the workers, and gcloud retries.
_ROUTE_FLAGS = {"external": [], "internal": ["--internal-ip"], "iap": ["--tunnel-through-iap"]}
# A dry run prints each worker's ssh command with no quoting, so it cannot be split into words.
_PRINTED = {
    "ssh": r" (\S+@\S+)(?: --)? true$",
    "host_key_alias": r" -o HostKeyAlias=(\S+)",
    "known_hosts": r" -o UserKnownHostsFile=(.+?)(?= -o | \S+@\S+(?: --)? true$)",
}
_PRINTED_INSTANCE = r" start-iap-tunnel '?([\w.-]+)"


@dataclasses.dataclass(frozen=True)
class CloudTpu:
    """`settings` are those of a `Host`. Their `ssh` is empty while the VM has no address."""

    name: str
    accelerator: str
    state: str
    settings: dict[str, str]


def find_gcloud() -> str | None:
    return shutil.which(os.environ.get("PALLAS_LAB_GCLOUD", "gcloud"))


def list_tpus(zone: str = "", project: str = "") -> list[CloudTpu]:
    """An empty zone or project is left to gcloud's own configuration."""
    command = ["compute", "tpus", "tpu-vm", "list", "--format=json", "--quiet"]
    for option, value in (("zone", zone.strip()), ("project", project.strip())):
        if value and not re.fullmatch(r"[a-z0-9][a-z0-9.:-]*", value):
            raise PallasLabError(f"{value!r} is not the name of a {option}.")
        command += [f"--{option}={value}"] if value else []
    printed = _run(command, _LIST_DEADLINE_S)
    try:
        return [_read_node(node) for node in json.loads(printed)]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise PallasLabError(f"gcloud printed no list of TPUs: {printed[:200]!r}") from None


def introduce(host: Host, hosts_file: Path | None = None) -> Host:
    """Lets gcloud log in to every worker once, and saves how it did that.

    That installs the user's key, and records the host keys. Later logins are plain `ssh`.
    """
    name, where = _node(host)
    command = ["compute", "tpus", "tpu-vm", "ssh", name, *where, *_ROUTE_FLAGS[host.route]]
    command += ["--worker=all", "--command=true", "--quiet"]
    if host.identity_file:
        command.append(f"--ssh-key-file={os.path.expanduser(host.identity_file)}")
    patterns = _PRINTED
    if host.route == "iap":
        command.insert(0, "alpha")
        patterns = patterns | {"iap_instance": _PRINTED_INSTANCE}
    _run(command, _LOGIN_DEADLINE_S)
    lines = _run([*command, "--dry-run"], _LIST_DEADLINE_S).strip().splitlines()
    settings = {"iap_instance": ""}
    for key, pattern in patterns.items():
        found = [match[1] for line in lines if (match := re.search(pattern, line))]
        if not found or len(found) != len(lines):
            raise PallasLabError(f"gcloud printed no ssh command that we can read: {lines[:1]}")
        settings[key] = found[0] if key == "known_hosts" else ", ".join(found)
    return edit_host(host.name, settings | {"gcloud": host.gcloud}, hosts_file)


def introduced(host: Host, hosts_file: Path | None = None) -> Host:
    return introduce(host, hosts_file) if host.awaits_gcloud else host


def tunnel_command(host: Host, worker: int) -> str:
    """An SSH `ProxyCommand` through Identity-Aware Proxy."""
    program = (find_gcloud() or "gcloud").replace("%", "%%")
    tunnel = ["alpha", "compute", "start-iap-tunnel", host.iap_instance[worker], "%p"]
    return shlex.join([program, *tunnel, "--listen-on-stdin", *_node(host)[1]])


def _node(host: Host) -> tuple[str, list[str]]:
    _, project, _, zone, _, name = str(host.gcloud).split("/")
    return name, [f"--project={project}", f"--zone={zone}"]


def _run(arguments: list[str], deadline_s: int) -> str:
    program = find_gcloud()
    if program is None:
        raise PallasLabError("gcloud is not installed. Add the host by its address instead.")
    try:
        done = subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=deadline_s,
        )
    except subprocess.TimeoutExpired:
        raise PallasLabError(f"gcloud did not answer within {deadline_s} s.") from None
    if done.returncode:
        raise PallasLabError(f"gcloud failed: {done.stderr.strip()[-1000:]}")
    return done.stdout


def _read_node(node: dict[str, Any]) -> CloudTpu:
    # A worker has an endpoint on each network, and the first is its primary one.
    workers = node.get("networkEndpoints", [])[:: len(node.get("networkConfigs", ())) or 1]
    external = [worker.get("accessConfig", {}).get("externalIp") for worker in workers]
    addresses = [ip or each.get("ipAddress") for ip, each in zip(external, workers, strict=True)]
    return CloudTpu(
        name=node["name"].rpartition("/")[2],
        accelerator=node.get("acceleratorType", ""),
        state=node.get("state", "UNKNOWN"),
        settings={
            "ssh": ", ".join(addresses) if all(addresses) else "",
            "identity_file": "~/.ssh/google_compute_engine",
            "gcloud": node["name"],
            "route": "external" if all(external) else "iap",
        },
    )
