"""The local process that owns a slice's engines, one on each host, and their controller.

The controller listens on loopback, and the engines reach it through their SSH links. When one
engine ends, or the notebook does, all are ended. Lines of JSON on stdout give the client's
connection details, the workers whose links are down, and then the reason for the end.
"""

import asyncio
import contextlib
import functools
import json
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from pallas_lab.errors import PallasLabError
from pallas_lab.launch import gcloud
from pallas_lab.launch.file_service import FileService
from pallas_lab.launch.hosts import Host, find_host
from pallas_lab.launch.job import RemoteJob, follow_parent

_PORTS = ("registration", "control", "mux", "task", "iopub", "hb_ping", "hb_pong")


def _say(**message: Any) -> None:
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(message), flush=True)


async def _connection_file(path: Path, controller: asyncio.subprocess.Process) -> dict[str, Any]:
    while controller.returncode is None:
        with contextlib.suppress(OSError, ValueError):
            return json.loads(path.read_text())
        await asyncio.sleep(0.05)
    raise PallasLabError(f"The ipyparallel controller did not start. {_log_tail(path.parents[1])}")


def _log_tail(profile: Path) -> str:
    return (profile / "output").read_text(errors="replace").strip()[-1000:]


async def _run_engine(job: RemoteJob, connection: dict[str, Any]) -> None:
    ports = [connection[name] for name in _PORTS] + connection["broadcast"]
    remote = connection | {"interface": f"ipc://{job.directory}/port"}
    await job.start(
        [
            *("-m", "ipyparallel.engine", f"--file={job.directory}/engine.json"),
            f"--profile-dir={job.directory}",
            f"--IPEngine.id={job.worker}",
            "--IPEngine.enable_nanny=False",
            "--IPEngine.max_heartbeat_misses=0",
            "--IPEngine.timeout=120",
            "--log-level=WARN",
        ],
        files={"engine.json": json.dumps(remote)},
        env={},
        local_ports={f"port:{port}": port for port in ports},
    )
    reason = await asyncio.shield(job.ended)
    where = job.host.ssh[job.worker]
    raise PallasLabError(f"The engine of worker {job.worker} ({where}) is gone. {reason}")


async def _run_group(jobs: list[RemoteJob], profile: Path) -> None:
    # The controller and ssh would otherwise print into the notebook's cells.
    with (profile / "output").open("ab") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    controller = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "ipyparallel.controller", f"--profile-dir={profile}"),
        *("--ip=127.0.0.1", "--location=127.0.0.1", "--nodb", "--log-level=CRITICAL"),
        "--IPController.broadcast_scheduler_depth=0",
        "--IPController.registration_timeout=120",
        "--TaskScheduler.scheme_name=pure",
        # The links tell a dead engine from a dropped connection; heartbeats cannot.
        "--HeartMonitor.period=500",
        "--HeartMonitor.max_heartmonitor_misses=1000000",
        stdin=asyncio.subprocess.DEVNULL,
        stdout=sys.stderr,
    )

    async def watch_controller() -> None:
        status = await controller.wait()
        raise PallasLabError(f"The controller ended with status {status}. {_log_tail(profile)}")

    engine = await _connection_file(profile / "security/ipcontroller-engine.json", controller)
    client = await _connection_file(profile / "security/ipcontroller-client.json", controller)
    _say(client=client)
    await asyncio.gather(watch_controller(), *(_run_engine(job, engine) for job in jobs))


async def _own(host: Host, profile: Path) -> None:
    files = FileService(host, Path.cwd())
    down: set[str] = set()

    def on_link(where: str, is_up: bool) -> None:
        (down.discard if is_up else down.add)(where)
        _say(down=sorted(down))

    jobs = [
        RemoteJob(host, worker, files, functools.partial(on_link, where))
        for worker, where in enumerate(host.ssh)
    ]

    def send(name: str) -> None:
        for job in jobs:
            job.signal(name)

    group = asyncio.create_task(_run_group(jobs, profile))
    await asyncio.wait([group, follow_parent(send)], return_when="FIRST_COMPLETED")
    if group.done():
        _say(error=str(group.exception()))
    group.cancel()
    await asyncio.gather(*(job.stop() for job in jobs))


if __name__ == "__main__":
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            name, hosts_file = sys.argv[1], Path(sys.argv[2])
            host = gcloud.introduced(find_host(name, hosts_file), hosts_file)
            asyncio.new_event_loop().run_until_complete(_own(host, Path(directory)))
    except PallasLabError as error:
        _say(error=str(error))
    finally:
        # This process leads a group of its own, which holds the controller and its schedulers.
        os.killpg(os.getpid(), signal.SIGKILL)
