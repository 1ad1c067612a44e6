import getpass
import json
import sys

import pytest

from pallas_lab.errors import PallasLabError
from pallas_lab.launch import gcloud, preflight, targets
from pallas_lab.launch.hosts import Host, add_host, edit_host, find_host
from tests.launch.parts import write_gcloud


@pytest.fixture
def listed(tmp_path):
    write_gcloud(tmp_path / "gcloud")
    return {tpu.name: tpu for tpu in gcloud.list_tpus("us-east5-b")}


@pytest.fixture
def add_vm(sshd, listed, tmp_path):
    """SSH's own configuration leads every address to the sshd, and knows no key and no user."""
    sshd.config.write_text(
        f"HostName 127.0.0.1\nPort {sshd.port}\nUser nobody\nIdentityAgent none\n"
        "UserKnownHostsFile /dev/null\n"
    )
    state = {"id": 7, "port": sshd.port, "key": (sshd.home / "host_key.pub").read_text()}
    (tmp_path / "sshd.json").write_text(json.dumps(state))

    def add(name, **settings):
        own = {"python": sys.executable, "identity_file": sshd.home / "user_key"}
        add_host(Host.parse(name, listed[name].settings | own | settings))
        targets.refresh_targets()
        return find_host(name)

    return add


def test_the_list_has_one_address_for_each_worker(listed):
    assert listed["pod"].settings["ssh"] == "203.0.113.1, 192.0.2.2"
    assert listed["two-nics"].settings["ssh"] == "203.0.113.4, 203.0.113.6"
    assert [listed[name].settings["route"] for name in ("pod", "two-nics")] == ["iap", "external"]
    assert (listed["idle"].state, listed["idle"].settings["ssh"]) == ("STOPPED", "")


def test_a_list_that_cannot_be_had_says_why(tmp_path):
    with pytest.raises(PallasLabError, match="not installed"):
        gcloud.list_tpus("us-east5-b")
    write_gcloud(tmp_path / "gcloud")
    with pytest.raises(PallasLabError, match="unknown zone"):
        gcloud.list_tpus("elsewhere")
    with pytest.raises(PallasLabError, match="not the name of a zone"):
        gcloud.list_tpus("--help")


@pytest.mark.parametrize(
    ("route", "address"), [("external", "203.0.113.3"), ("internal", "192.0.2.3")]
)
def test_a_listed_vm_runs_a_kernel_at_once(add_vm, sshd, start_kernel, route, address):
    add_vm("solo", route=route)
    kernel = start_kernel("pallas-host-solo")
    assert kernel.run("import os; print(os.environ['TEST_HOST'])") == str(sshd.home)
    assert find_host("solo").ssh == (f"{getpass.getuser()}@{address}",)


def test_each_worker_is_reached_through_its_own_tunnel(add_vm, tmp_path):
    checks = preflight.check_host(add_vm("pod"))
    assert "error" not in {check.status for check in checks}, checks
    asked = (tmp_path / "gcloud.log").read_text()
    assert all(f"start-iap-tunnel t1v-n-1a2b-w-{worker} " in asked for worker in (0, 1))
    assert edit_host("pod", {"route": "internal"}).iap_instance == ()


def test_gcloud_is_asked_again_only_when_a_login_fails(add_vm, tmp_path):
    def logins():
        assert not preflight.is_locked_out(preflight.check_host(find_host("solo")))
        return (tmp_path / "gcloud.log").read_text().count("--dry-run")

    add_vm("solo")
    assert (logins(), logins()) == (1, 1)
    (tmp_path / "my keys/google_compute_known_hosts").unlink()
    assert logins() == 2
