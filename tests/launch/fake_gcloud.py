"""Stands in for gcloud. Its output has the form of the Cloud SDK's `tpu_vm/ssh.py` and `ssh.py`.

The folder of the calling script holds its state. Logins go to the test's own sshd, whose port is
in `sshd.json` there, and without that file they fail.
"""

import contextlib
import getpass
import json
import os
import socket
import sys
import threading
from pathlib import Path

ZONE = "us-east5-b"


def node(name, endpoints, **more):
    return {
        "name": f"projects/p/locations/{ZONE}/nodes/{name}",
        "acceleratorType": "v5litepod-16",
        "state": "READY",
        "networkEndpoints": [
            {"ipAddress": inner, "accessConfig": {"externalIp": outer} if outer else {}}
            for inner, outer in endpoints
        ],
        **more,
    }


NODES = [
    node("pod", [("192.0.2.1", "203.0.113.1"), ("192.0.2.2", None)]),
    {"name": f"projects/p/locations/{ZONE}/nodes/idle", "state": "STOPPED"},
    node("solo", [("192.0.2.3", "203.0.113.3")]),
    node(
        "two-nics",
        [(f"192.0.2.{n}", None if n % 2 else f"203.0.113.{n}") for n in (4, 5, 6, 7)],
        networkConfigs=[{"network": "first"}, {"network": "second"}],
    ),
]


def ssh(folder, words):
    is_alpha, name = words[0] == "alpha", words[words.index("ssh") + 1]
    if "--tunnel-through-iap" in words and not is_alpha:
        sys.exit("ERROR: unrecognized arguments: --tunnel-through-iap")
    if "--command=true" not in words:
        sys.exit("ERROR: cannot target multiple workers without the `--command` flag.")
    sshd = json.loads((folder / "sshd.json").read_text())
    found = next(each for each in NODES if each["name"].endswith(f"/{name}"))
    endpoints = found["networkEndpoints"][:: len(found.get("networkConfigs", [1]))]
    known = folder / "my keys/google_compute_known_hosts"
    for worker, endpoint in enumerate(endpoints):
        alias = f"tpu.{sshd['id']}-{worker}-Ab3/x+"
        address = endpoint["accessConfig"].get("externalIp")
        address = endpoint["ipAddress"] if "--internal-ip" in words or not address else address
        if "--dry-run" not in words:
            known.parent.mkdir(exist_ok=True)
            with known.open("a") as file:
                file.write(f"{alias} {sshd['key']}")
            continue
        proxy = (
            f" -o ProxyCommand /usr/bin/python3 -S /sdk/lib/gcloud.py alpha compute"
            f" start-iap-tunnel 't1v-n-1a2b-w-{worker}' '%p' --listen-on-stdin --project=p"
            f" --zone={ZONE} --verbosity=warning -o ProxyUseFdpass=no"
        ) * ("--tunnel-through-iap" in words)
        print(
            "/usr/bin/ssh -T -i /home/me/.ssh/google_compute_engine -o CheckHostIP=no"
            f" -o HashKnownHosts=no -o HostKeyAlias={alias} -o IdentitiesOnly=yes"
            f" -o StrictHostKeyChecking=yes -o UserKnownHostsFile={known}{proxy}"
            f" {getpass.getuser()}@{address} -- true"
        )


def tunnel(folder):
    port = json.loads((folder / "sshd.json").read_text())["port"]
    link = socket.create_connection(("127.0.0.1", port))

    def inward():
        with contextlib.suppress(OSError):
            while data := os.read(0, 2**16):
                link.sendall(data)
        os._exit(0)

    threading.Thread(target=inward, daemon=True).start()
    while data := link.recv(2**16):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    folder, words = Path(sys.argv[1]), sys.argv[2:]
    with (folder / "gcloud.log").open("a") as log:
        print(*words, file=log)
    if f"--zone={ZONE}" not in words:
        sys.exit("ERROR: unknown zone")
    if words[:4] == ["compute", "tpus", "tpu-vm", "list"] and "--format=json" in words:
        print(json.dumps(NODES))
    elif "start-iap-tunnel" in words and "--listen-on-stdin" in words:
        tunnel(folder)
    else:
        ssh(folder, words)
