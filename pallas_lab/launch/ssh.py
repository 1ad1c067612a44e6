"""OpenSSH command lines, and the aliases in the user's SSH configuration."""

import glob
import os
import re
import shlex
import sys
from pathlib import Path

from pallas_lab.errors import PallasLabError
from pallas_lab.launch import gcloud
from pallas_lab.launch.hosts import Host, is_destination

_OPTIONS = (
    "BatchMode=yes",
    "StrictHostKeyChecking=yes",
    "ConnectTimeout=15",
    # A shared connection that has gone silent would swallow every attempt to reconnect.
    "ControlPath=none",
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
)


def refuse_windows() -> None:
    if sys.platform == "win32":
        raise PallasLabError(
            "Remote hosts do not work from Windows, which lacks the Unix sockets and process "
            "groups that they need. Run Jupyter under WSL."
        )


def login_command(host: Host, worker: int = 0) -> list[str]:
    """What the user would type to log in."""
    command = ["ssh"]
    if config := os.environ.get("PALLAS_LAB_SSH_CONFIG"):
        command += ["-F", config]
    if host.port:
        command += ["-p", str(host.port)]
    if host.identity_file:
        command += ["-i", os.path.expanduser(host.identity_file)]
    if host.host_key_alias:
        command += ["-o", f"HostKeyAlias={host.host_key_alias[worker]}", "-o", "CheckHostIP=no"]
    if host.known_hosts:
        quoted = re.sub(r'["\\]', r"\\\g<0>", host.known_hosts).replace("%", "%%")
        command += ["-o", f'UserKnownHostsFile="{quoted}"']
    if host.gcloud and host.identity_file:
        command += ["-o", "IdentitiesOnly=yes"]
    if host.iap_instance:
        command += ["-o", f"ProxyCommand={gcloud.tunnel_command(host, worker)}"]
    return [*command, host.ssh[worker]]


def quoted(path: str) -> str:
    """A path as one word of a remote shell command, in which only `~/` is special."""
    return "~/" + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)


def command(host: Host, worker: int, program: str, *arguments: str) -> list[str]:
    """Runs a program there, with no prompts, and only if the host key is already known."""
    *login, destination = login_command(host, worker)
    options = [word for option in _OPTIONS for word in ("-o", option)]
    return [*login, "-T", *options, "--", destination, f"{quoted(program)} {shlex.join(arguments)}"]


def python_command(host: Host, worker: int, *arguments: str) -> list[str]:
    return command(host, worker, host.python, *arguments)


def aliases() -> list[str]:
    """The names, other than patterns, on `Host` lines of the configuration and its includes."""
    pending = [Path(os.environ.get("PALLAS_LAB_SSH_CONFIG") or Path.home() / ".ssh/config")]
    names: list[str] = []
    for path in pending:
        try:
            text = path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError:
            continue
        for keyword, rest in re.findall(r"(?im)^[ \t]*(host|include)[ \t=]+([^#\n]*)", text):
            words = rest.replace('"', "").split()
            if keyword.lower() == "host":
                names += filter(is_destination, words)
                continue
            for word in words:
                matches = glob.glob(str(pending[0].parent / os.path.expanduser(word)))
                included = [Path(match).resolve() for match in sorted(matches)]
                pending += [each for each in included if each not in pending]
    return list(dict.fromkeys(names))
