import os

import pytest

from tests.browser import Jupyter
from tests.launch.parts import Kernel, Sshd, lay_out_chips, write_gcloud


@pytest.fixture(autouse=True)
def private_settings(tmp_path, monkeypatch):
    """No test sees the user's hosts, keys, chips, gcloud or kernel specs."""
    monkeypatch.setenv("PALLAS_LAB_HOSTS", str(tmp_path / "hosts.ini"))
    monkeypatch.setenv("PALLAS_LAB_SSH_CONFIG", os.devnull)
    monkeypatch.setenv("PALLAS_LAB_SYSTEM_ROOT", str(tmp_path / "system"))
    monkeypatch.setenv("PALLAS_LAB_GCLOUD", str(tmp_path / "gcloud"))
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))


@pytest.fixture(autouse=True)
def folder(tmp_path_factory, monkeypatch):
    """The notebook's folder, in which kernels are started. It is no folder of the host's."""
    path = tmp_path_factory.mktemp("notebook") / "my 'work'"
    path.mkdir()
    monkeypatch.chdir(path)
    return path


@pytest.fixture
def sshd(tmp_path_factory, monkeypatch, private_settings):
    server = Sshd(tmp_path_factory.mktemp("host"))
    monkeypatch.setenv("PALLAS_LAB_SSH_CONFIG", str(server.config))
    yield server
    server.stop()


@pytest.fixture
def lab(tmp_path, sshd):
    lay_out_chips(tmp_path / "system")
    gcloud = write_gcloud(tmp_path / "gcloud")
    server = Jupyter(tmp_path, {"PALLAS_LAB_SSH_CONFIG": sshd.config, "PALLAS_LAB_GCLOUD": gcloud})
    yield server
    server.stop()


@pytest.fixture
def start_kernel():
    started = []

    def start(*arguments, **options):
        started.append(Kernel(*arguments, **options))
        return started[-1]

    yield start
    for kernel in started:
        kernel.stop()
