import getpass
import json
import socket
import subprocess
import sys
import threading
import urllib.error

import pytest

from pallas_lab.launch import server
from tests.browser import DEADLINE_S, Jupyter
from tests.launch.parts import lay_out_chips

REQUESTS = [
    ("GET", "views/debugger"),
    ("GET", "runs/a.plrun"),
    ("GET", "targets"),
    ("GET", "hosts"),
    ("POST", "hosts"),
    ("GET", "hosts/a"),
    ("PUT", "hosts/a"),
    ("GET", "hosts/a/install"),
    ("POST", "hosts/a/install"),
    ("DELETE", "hosts/a"),
    ("POST", "hosts/a/preflight"),
    ("POST", "cloud-tpus"),
    ("POST", "tutorials"),
]


def status(jupyter, method, route, body=None, **options):
    try:
        jupyter.api(f"pallas-lab/{route}", method, body, **options)
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()
    return 200, ""


def test_the_server_never_imports_jax():
    code = (
        "import sys, pallas_lab.cli.main; from pallas_lab.launch import server, local, remote;"
        "server.overview.overview([]); assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_route_needs_a_login_and_permission(tmp_path):
    methods = [name for route in server.ROUTES.values() for name in vars(route)]
    assert len(REQUESTS) == sum(name in ("get", "post", "put", "delete") for name in methods)
    (tmp_path / "strict.py").write_text(
        "from jupyter_server.auth import Authorizer\n"
        "class KernelsOnly(Authorizer):\n"
        "    def is_authorized(self, handler, user, action, resource):\n"
        "        return resource == 'kernels'\n"
    )
    arguments = ["--ServerApp.authorizer_class=strict.KernelsOnly"]
    jupyter = Jupyter(tmp_path, {"PYTHONPATH": tmp_path}, arguments)
    try:
        for method, route in REQUESTS:
            assert status(jupyter, method, route, authenticated=False)[0] == 403
            code, text = status(jupyter, method, route)
            assert (code, "not authorized" in text) == (403, True), route
    finally:
        jupyter.stop()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"name": "a", "ssh": "-oProxyCommand=x"}, "must be an alias"),
        ({"name": "../a", "ssh": "a"}, "must be letters"),
        ({"name": 3}, "must be letters"),
        (["a"], "JSON object"),
    ],
)
def test_a_bad_host_is_refused(jupyter, body, message):
    code, text = status(jupyter, "POST", "hosts", body)
    assert code == 400
    assert message in json.loads(text)["message"]
    assert [t["kind"] for t in jupyter.api("pallas-lab/targets")["targets"]] == ["simulator"]


def test_a_host_that_never_answers_holds_up_nothing_else(jupyter):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(DEADLINE_S)
        host = {"ssh": f"{getpass.getuser()}@127.0.0.1", "port": silent.getsockname()[1]}
        jupyter.api("pallas-lab/hosts", "POST", {"name": "slow", **host})
        checks = []
        checking = threading.Thread(
            target=lambda: checks.extend(jupyter.api("pallas-lab/hosts/slow/preflight", "POST"))
        )
        checking.start()
        with silent.accept()[0]:
            assert jupyter.api("pallas-lab/targets")["targets"][-1]["host"] == "slow"
            assert not checks
        checking.join()
    jupyter.api("pallas-lab/hosts/slow", "DELETE")
    assert [(check["name"], check["status"]) for check in checks] == [("login", "error")]


def test_a_refused_launch_gives_its_reason_and_the_server_still_stops(tmp_path):
    lay_out_chips(tmp_path / "system", count=1)
    jupyter = Jupyter(tmp_path)

    def open_notebook(path):
        session = {"path": path, "name": path, "type": "notebook"}
        jupyter.api("api/sessions", "POST", session | {"kernel": {"name": "pallas-chips-1"}})

    try:
        open_notebook("first.ipynb")
        with pytest.raises(urllib.error.HTTPError) as refusal:
            open_notebook("second.ipynb")
        with refusal.value as error:
            assert "No group of 1 chip is free" in error.read().decode()
        jupyter.process.terminate()
        assert jupyter.process.wait(DEADLINE_S) == 0
    finally:
        jupyter.process.kill()
