"""The local process that stands in for a remote kernel.

It listens on the loopback ports that Jupyter chose for the kernel, carries them over SSH, and ends
when the kernel does. It prints one line of JSON: `{}` once the kernel runs, or the error.
"""

import asyncio
import functools
import json
import os
import sys
from pathlib import Path

from pallas_lab.errors import PallasLabError
from pallas_lab.launch import gcloud, link_state
from pallas_lab.launch.file_service import FileService
from pallas_lab.launch.hosts import find_host
from pallas_lab.launch.job import MIRROR, RemoteJob, follow_parent

_PORTS = ("shell_port", "iopub_port", "stdin_port", "control_port", "hb_port")


async def _start(job: RemoteJob, connection_file: str) -> None:
    local = json.loads(Path(connection_file).read_text())
    numbers = {port: number for number, port in enumerate(_PORTS, 1)}
    remote = local | numbers | {"transport": "ipc", "ip": f"{job.directory}/kernel"}
    for port, number in numbers.items():
        joiner = functools.partial(job.channel.open, f"kernel-{number}")
        if local["transport"] == "ipc":
            await asyncio.start_unix_server(joiner, f"{local['ip']}-{local[port]}")
        else:
            await asyncio.start_server(joiner, local["ip"], local[port])
    await job.start(
        [f"{job.directory}/{MIRROR}", "-f", f"{job.directory}/kernel.json"],
        files={"kernel.json": json.dumps(remote)},
        env={
            "JPY_SESSION_NAME": os.environ.get("JPY_SESSION_NAME", ""),
            "PALLAS_LAB_SEND_MODULES": "1" if job.host.send_modules else "",
        },
        expect=[f"kernel-{number}" for number in numbers.values()],
    )


async def _relay(name: str, hosts_file: str, connection_file: str) -> int:
    def on_link(is_up: bool) -> None:
        link_state.record(connection_file, None if is_up else link_state.outage(name))

    try:
        host = gcloud.introduced(find_host(name, Path(hosts_file)), Path(hosts_file))
        # Jupyter starts a kernel, and so this process, in the notebook's folder.
        job = RemoteJob(host, 0, FileService(host, Path.cwd()), on_link)
        dismissed = follow_parent(job.signal)
        await _start(job, connection_file)
    except (PallasLabError, OSError) as error:
        print(json.dumps({"error": str(error)}), flush=True)
        return 1
    try:
        print("{}", flush=True)
        outcomes: list[asyncio.Future] = [dismissed, job.ended]
        await asyncio.wait(outcomes, return_when="FIRST_COMPLETED")
        if job.ended.done() and job.status != 0:
            loss = f"The kernel on {name} was lost, with its variables. {job.ended.result()}"
            link_state.record(connection_file, link_state.Trouble("lost", loss))
            print(loss, file=sys.stderr)
    finally:
        await job.stop()
    return 0 if job.status == 0 else 1


if __name__ == "__main__":
    # Not `asyncio.run`, whose shutdown would wait on the connections that Jupyter keeps open.
    os._exit(asyncio.new_event_loop().run_until_complete(_relay(*sys.argv[1:])))
