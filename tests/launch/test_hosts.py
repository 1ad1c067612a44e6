import shlex
from pathlib import Path

import pytest

from pallas_lab.errors import PallasLabError
from pallas_lab.launch import ssh, targets
from pallas_lab.launch.hosts import Host, add_host, edit_host, hosts_path, read_hosts, remove_host

SAMPLE = Path(__file__).with_name("samples").joinpath("hosts_v1.ini").read_text()
DEV = Host(
    "dev", ("me@tpu.example.com",), 2222, "~/.ssh/tpu key", "~/venv/bin/python", "~/kernels", 120
)
POD = Host("pod", ("worker-0", "worker-1"))


@pytest.mark.parametrize(
    "text",
    [
        SAMPLE,
        "\ufeff" + SAMPLE,
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("\n", " \t\n").replace("port", "   port").replace("[host ", " [ Host  "),
        SAMPLE.replace(" = ", "=")
        .replace("n=1", 'n="1"')
        .replace("2222", '"2222"  # quoted')
        .rstrip(),
    ],
    ids=["plain", "bom", "crlf", "spaces", "quotes"],
)
def test_file_reads_the_same_however_it_was_saved(text):
    hosts_path().write_bytes(text.encode())
    assert read_hosts() == {"dev": DEV, "pod": POD}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("# My TPUs", "My TPUs", "line 1: expected"),
        ("version = 1", "version = 3", "line 3: .*Upgrade"),
        ("port = 2222", "port 2222", "line 7: expected"),
        ("port = 2222", "port = 99999", "line 7: port '99999' must be"),
        ("port = 2222", "prot = 22", "line 7: Unknown setting 'prot'"),
        ("[host pod]", "[host DEV]", "line 13: 'host dev' is repeated"),
        ("[host pod]", "[pod]", "line 13: expected"),
        ("ssh = worker-0, worker-1", "", "line 13: Host 'pod' needs `ssh`"),
        ("kernels", "k\udce9rnels", "line 10: not UTF-8"),
    ],
)
def test_broken_file_names_its_line_and_is_never_overwritten(old, new, message):
    broken = SAMPLE.replace(old, new).encode(errors="surrogateescape")
    hosts_path().write_bytes(broken)
    for action in (read_hosts, lambda: add_host(Host("new", ("a",))), lambda: remove_host("dev")):
        with pytest.raises(PallasLabError, match=message):
            action()
    assert hosts_path().read_bytes() == broken


def test_edits_keep_the_other_hosts_and_the_comments():
    hosts_path().write_text(SAMPLE)
    remove_host("dev")
    assert read_hosts() == {"pod": POD}
    add_host(DEV)
    assert read_hosts() == {"dev": DEV, "pod": POD}
    assert hosts_path().read_text().startswith("# My TPUs")
    with pytest.raises(PallasLabError, match="already"):
        add_host(POD)


def test_version_2_is_read():
    dev, pod = read_hosts(Path(__file__).with_name("samples") / "hosts_v2.ini").values()
    assert (dev.send_modules, pod.send_modules, pod.route) == (False, True, "iap")
    assert "HostKeyAlias=tpu.7-0-Ab3/x+" in ssh.login_command(pod, 0)
    assert "start-iap-tunnel t1v-n-1a2b-w-1 %p" in ssh.login_command(pod, 1)[-2]


def test_an_edit_changes_only_its_own_lines_and_the_version_only_if_it_must():
    text = SAMPLE.replace("port = 2222", "Port: 2222  # the bastion's")
    hosts_path().write_text(text)
    edit_host("DEV", {"port": 22, "directory": ""})
    text = text.replace("Port: 2222", "port = 22").replace("directory = ~/kernels\n", "")
    assert hosts_path().read_text() == text
    with pytest.raises(PallasLabError, match="must be yes or no"):
        edit_host("pod", {"send_modules": "maybe"})
    assert not edit_host("pod", {"send_modules": "off"}).send_modules
    assert hosts_path().read_text() == text.replace("n = 1", "n = 2") + "send_modules = no\n"


def test_a_typed_address_ends_what_gcloud_had_said():
    hosts_path().write_text(
        Path(__file__).with_name("samples").joinpath("hosts_v2.ini").read_text()
    )
    assert edit_host("pod", {"python": "mine"}).iap_instance
    assert list(edit_host("pod", {"ssh": "a"}).settings()) == ["ssh", "identity_file", "python"]


@pytest.mark.parametrize(
    "settings",
    [
        {"ssh": "-oProxyCommand=x"},
        {"ssh": "a; b"},
        {"ssh": "me@-oProxyCommand=x"},
        {"ssh": "a:22"},
        {"ssh": ",".join(["a"] * 65)},
        {"ssh": "a", "identity_file": "-oProxyCommand=x"},
        {"ssh": "a", "gcloud": "projects/p/locations/z/nodes/--help"},
        {"ssh": "a", "host_key_alias": "a b"},
        {"ssh": "a", "route": "iap"},
        {"ssh": "a", "python": "python\n[host b]"},
    ],
)
def test_settings_that_are_not_names_or_paths_are_refused(settings):
    with pytest.raises(PallasLabError, match=list(settings)[-1]):
        Host.parse("a", settings)


def test_paths_stay_one_word_of_the_remote_command():
    command = ssh.python_command(Host.parse("a", {"ssh": "a", "python": "a; b"}), 0, "$(c)")
    assert shlex.split(command[-1]) == ["a; b", "$(c)"]
    assert "StrictHostKeyChecking=yes" in command


def test_aliases_follow_includes_and_skip_patterns(tmp_path, monkeypatch):
    (tmp_path / "config").write_text("Host a b* !c # d\n  HostName x\nInclude more*\n")
    (tmp_path / "more").write_text("host=e a\nInclude config\n")
    monkeypatch.setenv("PALLAS_LAB_SSH_CONFIG", str(tmp_path / "config"))
    assert ssh.aliases() == ["a", "e"]


def test_kernel_specs_follow_the_file_and_spare_the_users_own(tmp_path):
    kernels = tmp_path / "data/kernels"
    (kernels / "pallas-mine").mkdir(parents=True)
    (kernels / "pallas-mine/kernel.json").write_text("{}")
    for text, hosts in [(SAMPLE, ["dev", "pod"]), ("broken", ["dev", "pod"]), ("", [])]:
        hosts_path().write_text(text)
        assert (targets.refresh_targets()[1] is None) == (text != "broken")
        expected = {"pallas-mine", *(f"pallas-host-{name}" for name in hosts)}
        assert {path.name for path in kernels.iterdir()} == expected
