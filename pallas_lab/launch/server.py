"""The Jupyter server extension: authenticated routes under `/pallas-lab/`."""

import asyncio
import concurrent.futures
import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jupyter_core.utils import ensure_async
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.utils import url_path_join
from tornado import web

from pallas_lab.errors import PallasLabError
from pallas_lab.launch import (
    gcloud,
    hosts,
    installing,
    overview,
    preflight,
    ssh,
    targets,
    tutorials,
)

_VIEWS = Path(__file__).parents[1] / "views" / "static"
_READ_DEADLINE_S = 300

# Slow hosts queue among themselves, and hold up neither Jupyter nor the list of targets.
_NETWORK_POOL = concurrent.futures.ThreadPoolExecutor(16, "pallas-lab")


class _Route(APIHandler):
    auth_resource = "pallas-lab"

    async def respond(self, work: Callable[[], Any], *, network: bool = False) -> None:
        """Does `work` on a thread, and sends its result, or its error's message, as JSON."""
        try:
            loop = asyncio.get_running_loop()
            result = await loop.run_in_executor(_NETWORK_POOL if network else None, work)
        except PallasLabError as error:
            self.set_status(400)
            result = {"message": str(error)}
        self.finish(json.dumps(result, default=dataclasses.asdict))

    def body(self) -> dict[str, Any]:
        body = self.get_json_body() or {}
        if not isinstance(body, dict):
            raise web.HTTPError(400, "The body must be a JSON object.")
        return body


class ViewScript(_Route):
    auth_resource = "contents"

    @web.authenticated
    @authorized
    def get(self, kind: str) -> None:
        path = _VIEWS / f"{kind}.js"
        if not path.is_file():
            raise web.HTTPError(404, "This version of Pallas Lab has no such view.")
        self.finish(path.read_bytes(), set_content_type="text/javascript")


class SavedRun(_Route):
    auth_resource = "contents"

    @web.authenticated
    @authorized
    async def get(self, path: str) -> None:
        """The debugger of a saved run, in the form that a notebook stores."""
        # The contents manager refuses what is hidden, missing or outside the server's root.
        model = await ensure_async(self.contents_manager.get(path, content=False, type="file"))
        file = Path(self.contents_manager.root_dir, model["path"])
        await self.respond(lambda: _read_run(file))


def _read_run(file: Path) -> Any:
    """In a process of its own, which may import JAX and takes a large run's memory with it."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "pallas_lab.views.debugger", str(file.absolute())],
            env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONIOENCODING": "utf-8"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            timeout=_READ_DEADLINE_S,
        )
    except subprocess.TimeoutExpired:
        raise PallasLabError(f"{file.name} was not read within {_READ_DEADLINE_S} s.") from None
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise PallasLabError(reason or f"Reading {file.name} ended with code {done.returncode}.")
    return json.loads(done.stdout)


class Targets(_Route):
    _track_activity = False  # The sidebar polls this, which must not keep an idle server alive.

    @web.authenticated
    @authorized
    async def get(self) -> None:
        kernels = await overview.kernels_of(self)
        await self.respond(lambda: overview.overview(kernels))


class Hosts(_Route):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        """What the form for a new host can offer."""
        await self.respond(lambda: {"aliases": ssh.aliases(), "gcloud": bool(gcloud.find_gcloud())})

    # A host names a program for SSH to run, so adding one takes the right to run code.
    @web.authenticated
    @authorized(action="execute")
    async def post(self) -> None:
        settings = self.body()
        name = settings.pop("name", "")
        await self.respond(lambda: hosts.add_host(hosts.Host.parse(name, settings)))


class OneHost(_Route):
    @web.authenticated
    @authorized
    async def get(self, name: str) -> None:
        """The settings that differ from the default."""
        await self.respond(lambda: hosts.find_host(name).settings())

    @web.authenticated
    @authorized(action="execute")
    async def put(self, name: str) -> None:
        changes = self.body()
        await self.respond(lambda: hosts.edit_host(name, changes).settings())

    @web.authenticated
    @authorized
    async def delete(self, name: str) -> None:
        await self.respond(lambda: hosts.remove_host(name))


class Preflight(_Route):
    @web.authenticated
    @authorized(action="execute")
    async def post(self, name: str) -> None:
        await self.respond(lambda: preflight.check_host(hosts.find_host(name)), network=True)


class Install(_Route):
    @web.authenticated
    @authorized
    async def get(self, name: str) -> None:
        """What `post` would run, and where."""
        await self.respond(
            lambda: {"script": installing.script(), "workers": hosts.find_host(name).ssh}
        )

    @web.authenticated
    @authorized(action="execute")
    async def post(self, name: str) -> None:
        await self.respond(lambda: installing.install(hosts.find_host(name)), network=True)


class CloudTpus(_Route):
    @web.authenticated
    @authorized(action="execute")
    async def post(self) -> None:
        zone, project = (str(self.body().get(key, "")) for key in ("zone", "project"))
        await self.respond(lambda: gcloud.list_tpus(zone, project), network=True)


class Tutorials(_Route):
    auth_resource = "contents"

    @web.authenticated
    @authorized
    async def post(self) -> None:
        root = Path(self.contents_manager.root_dir)
        directory = root if (root / tutorials.FIRST).exists() else root / tutorials.DIRECTORY
        await self.respond(
            lambda: {"path": tutorials.copy_tutorials(directory).relative_to(root).as_posix()}
        )


ROUTES = {
    "views/([a-z][a-z0-9_-]*)": ViewScript,
    "runs/(.+)": SavedRun,
    "targets": Targets,
    "hosts": Hosts,
    "hosts/([^/]+)": OneHost,
    "hosts/([^/]+)/preflight": Preflight,
    "hosts/([^/]+)/install": Install,
    "cloud-tpus": CloudTpus,
    "tutorials": Tutorials,
}


def _load_jupyter_server_extension(server: Any) -> None:
    base = url_path_join(server.web_app.settings["base_url"], "pallas-lab")
    server.web_app.add_handlers(".*$", [(f"{base}/{path}", to) for path, to in ROUTES.items()])
    if problem := targets.refresh_targets()[1]:
        server.log.warning("Pallas Lab: %s", problem)
