"""The remote hosts that the user has named, and the file that holds them."""

import configparser
import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from pallas_lab.errors import PallasLabError
from pallas_lab.files import replacing

VERSION = 2
MOST_WORKERS = 64
_LARGEST_FILE_BYTES = 2**20
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,62}")
_DESTINATION = re.compile(r"(\w[\w.@-]*@)?[\w:][\w.:-]*", re.ASCII)
_NODE = re.compile(r"projects/\w[\w.:-]*/locations/\w[\w-]*/nodes/\w[\w-]*", re.ASCII)
# gcloud ends a host key's alias with the key's last characters, which are base64.
_WORD = re.compile(r"\w[\w.+/=-]*", re.ASCII)
_VERSION_1_KEYS = {"ssh", "port", "identity_file", "python", "directory", "grace_seconds"}
_LEARNED_FROM_GCLOUD = ("host_key_alias", "known_hosts", "iap_instance")
_SECTION = re.compile(r"\[(.*?)\]")


class BadSetting(PallasLabError):
    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


@dataclasses.dataclass(frozen=True)
class Host:
    """A TPU VM, or a slice when `ssh` lists several, worker 0 first.

    Attributes:
      ssh: Destinations as `ssh` takes them: `alias` or `user@address`.
      python: The remote interpreter that has Pallas Lab.
      directory: Where remote kernels start.
      grace_seconds: How long a remote kernel outlives its link.
      send_modules: Whether the notebook's Python modules follow it there.
      gcloud: The full name of the Cloud TPU VM, if gcloud looks after the login.
      route: How gcloud reaches it: `external`, `internal` or `iap`.
      host_key_alias: Each worker's name in the file `known_hosts`.
      iap_instance: Each worker's name to Identity-Aware Proxy.
    """

    name: str
    ssh: tuple[str, ...]
    port: int | None = None
    identity_file: str | None = None
    python: str = "python3"
    directory: str = "~"
    grace_seconds: int = 60
    send_modules: bool = True
    gcloud: str | None = None
    route: str = "external"
    host_key_alias: tuple[str, ...] = ()
    known_hosts: str | None = None
    iap_instance: tuple[str, ...] = ()

    @classmethod
    def parse(cls, name: object, settings: Mapping[str, Any]) -> "Host":
        """Checks settings as they were typed. An empty one takes its default."""
        if not isinstance(name, str) or not _NAME.fullmatch(name.strip().lower()):
            raise BadSetting("", f"The name {name!r} must be letters, digits, '.', '_' or '-'.")
        values: dict[str, Any] = {}
        for key, value in settings.items():
            if key not in _READERS:
                raise BadSetting(key, f"Unknown setting {key!r}. Use {', '.join(_READERS)}.")
            text = "" if value is None else str(value).strip()
            if text[:1] in ("'", '"') and text[0] == text[-1]:
                text = text[1:-1].strip()
            try:
                if text:
                    values[key] = _READERS[key](text)
            except ValueError as error:
                raise BadSetting(key, f"{key} {text!r} {error}.") from None
        if "ssh" not in values:
            raise BadSetting("", f"Host {name!r} needs `ssh`: an alias or user@address.")
        for key in ("host_key_alias", "iap_instance"):
            if key in values and len(values[key]) != len(values["ssh"]):
                raise BadSetting(key, f"{key} must have one name for each of `ssh`.")
        for key in ("route", "iap_instance"):
            if values.get(key, "external") != "external" and "gcloud" not in values:
                raise BadSetting(key, f"{key} is only for a VM that was added from gcloud's list.")
        return cls(name.strip().lower(), **values)

    @property
    def awaits_gcloud(self) -> bool:
        """Whether it came from gcloud's list, and has not been logged in to yet."""
        return bool(self.gcloud) and not self.host_key_alias

    def settings(self) -> dict[str, str]:
        """Those that differ from the default, as the file has them."""
        return {
            field.name: _text(value)
            for field in dataclasses.fields(self)[1:]
            if (value := getattr(self, field.name)) != field.default
        }


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return ", ".join(value) if isinstance(value, tuple) else str(value)


def is_destination(text: str) -> bool:
    return bool(_DESTINATION.fullmatch(text))


def _listed(text: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in text.rstrip(",").split(","))


def _destinations(text: str) -> tuple[str, ...]:
    found = _listed(text)
    if not all(map(is_destination, found)):
        raise ValueError("must be an alias or user@address, or several with commas between")
    if any(part.count(":") == 1 for part in found):
        raise ValueError("must not hold a port: give that as `port`")
    if len(found) > MOST_WORKERS:
        raise ValueError(f"has more than {MOST_WORKERS} hosts")
    return found


def _path(text: str) -> str:
    if text.startswith("-") or not text.isprintable() or re.search(r"\s[#;]", text):
        raise ValueError("must be a path on one line, with no leading '-' and no comment")
    return text


def _number(low: int, high: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.isdecimal() and len(text) < 10 and low <= int(text) <= high):
            raise ValueError(f"must be a whole number from {low} to {high}")
        return int(text)

    return read


def _yes_or_no(text: str) -> bool:
    if text.lower() not in configparser.ConfigParser.BOOLEAN_STATES:
        raise ValueError("must be yes or no")
    return configparser.ConfigParser.BOOLEAN_STATES[text.lower()]


def _node(text: str) -> str:
    if not _NODE.fullmatch(text):
        raise ValueError("must be projects/PROJECT/locations/ZONE/nodes/NAME")
    return text


def _route(text: str) -> str:
    if text.lower() not in ("external", "internal", "iap"):
        raise ValueError("must be external, internal or iap")
    return text.lower()


def _words(text: str) -> tuple[str, ...]:
    found = _listed(text)
    if not all(map(_WORD.fullmatch, found)):
        raise ValueError("must be names, with commas between")
    return found


_READERS: dict[str, Callable[[str], Any]] = {
    "ssh": _destinations,
    "port": _number(1, 65535),
    "identity_file": _path,
    "python": _path,
    "directory": _path,
    "grace_seconds": _number(5, 86400),
    "send_modules": _yes_or_no,
    "gcloud": _node,
    "route": _route,
    "host_key_alias": _words,
    "known_hosts": _path,
    "iap_instance": _words,
}


def hosts_path() -> Path:
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return Path(os.environ.get("PALLAS_LAB_HOSTS") or config / "pallas-lab/hosts.ini").absolute()


def read_hosts(path: Path | None = None) -> dict[str, Host]:
    path = path or hosts_path()
    return _parse(_read_lines(path), path)


def find_host(name: str, path: Path | None = None) -> Host:
    hosts = read_hosts(path)
    if name.lower() not in hosts:
        known = ", ".join(hosts) or "none"
        raise PallasLabError(f"{path or hosts_path()} has no host {name!r}. It has: {known}.")
    return hosts[name.lower()]


def add_host(host: Host) -> None:
    def edit(lines: list[str], hosts: dict[str, Host]) -> list[str]:
        if host.name in hosts:
            raise PallasLabError(f"There is already a host named {host.name!r}.")
        entries = [f"{key} = {value}" for key, value in host.settings().items()]
        start = lines or ["[pallas-lab]", "version = 1"]
        return _with_version([*start, "", f"[host {host.name}]", *entries], host)

    _rewrite(edit)


def edit_host(name: str, changes: Mapping[str, Any], path: Path | None = None) -> Host:
    """Changes only the lines of settings that differ. An empty setting takes its default."""
    name = find_host(name, path).name

    def edit(lines: list[str], hosts: dict[str, Host]) -> list[str]:
        host = _changed(hosts[name], changes)
        old, new = hosts[name].settings(), host.settings()
        for key in _READERS:
            if old.get(key) != new.get(key):
                lines = _with_setting(lines, f"host {name}", key, new.get(key))
        return _with_version(lines, host)

    _rewrite(edit, path)
    return find_host(name, path)


def _changed(host: Host, changes: Mapping[str, Any]) -> Host:
    """What gcloud told us is dropped once it no longer describes the host."""
    typed = host.settings() | dict(changes)
    plain = Host.parse(host.name, typed | dict.fromkeys(_LEARNED_FROM_GCLOUD))
    if host.gcloud and "host_key_alias" not in changes:
        if plain.ssh != host.ssh and plain.gcloud == host.gcloud:
            return dataclasses.replace(plain, gcloud=None, route="external")
        if (plain.gcloud, plain.route) != (host.gcloud, host.route):
            return plain
    return Host.parse(host.name, typed)


def _with_setting(lines: list[str], section: str, key: str, value: str | None) -> list[str]:
    """Sets or removes one setting, and keeps a comment at the end of its line."""
    inside = [
        n
        for n, (line, title) in enumerate(zip(lines, _sections(lines), strict=True))
        if title == section and line.strip() and not line.strip().startswith(("#", ";"))
    ]
    entry = [] if value is None else [f"{key} = {value}"]
    for n in inside:
        if re.match(rf"\s*{key}\s*[=:]", lines[n], re.IGNORECASE):
            comment = "".join(re.findall(r"\s+[#;].*", lines[n]))
            kept = "".join([*entry, comment]).strip()
            return [*lines[:n], *([kept] if kept else []), *lines[n + 1 :]]
    return [*lines[: inside[-1] + 1], *entry, *lines[inside[-1] + 1 :]]


def _with_version(lines: list[str], host: Host) -> list[str]:
    """A file stays at version 1, which every release reads, until a host needs more."""
    if host.settings().keys() <= _VERSION_1_KEYS:
        return lines
    if "pallas-lab" not in _sections(lines):
        lines = ["[pallas-lab]", "", *lines]
    return _with_setting(lines, "pallas-lab", "version", str(VERSION))


def remove_host(name: str) -> None:
    """Takes out the host's own lines. Comments stay."""
    host = find_host(name)
    _rewrite(
        lambda lines, _: [
            line
            for line, section in zip(lines, _sections(lines), strict=True)
            if section != f"host {host.name}" or line.strip().startswith(("#", ";"))
        ]
    )


def _rewrite(
    edit: Callable[[list[str], dict[str, Host]], list[str]], path: Path | None = None
) -> None:
    path = (path or hosts_path()).resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock", timeout=30):
            lines = _read_lines(path)
            edited = edit(lines, _parse(lines, path))
            with replacing(path) as file:
                file.write(("\n".join(edited).rstrip() + "\n").encode())
    except OSError as error:
        raise PallasLabError(f"Cannot write {path}: {error.strerror or error}.") from None


def _read_lines(path: Path) -> list[str]:
    try:
        if path.stat().st_size > _LARGEST_FILE_BYTES:
            raise PallasLabError(f"{path} is over 1 MiB, so it is not a hosts file.")
        return path.read_text(encoding="utf-8-sig").splitlines()
    except FileNotFoundError:
        return []
    except OSError as error:
        raise PallasLabError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise PallasLabError(f"{path}, line {line}: not UTF-8. Save it as UTF-8.") from None


def _title(text: str) -> str:
    return " ".join(text.lower().split())


def _sections(lines: list[str]) -> list[str]:
    """The section that each line is in."""
    found = [""]
    for line in lines:
        header = _SECTION.match(line.strip())
        found.append(_title(header[1]) if header else found[-1])
    return found[1:]


def _parse(lines: list[str], path: Path) -> dict[str, Host]:
    def fail(section: str, key: str, message: str) -> PallasLabError:
        inside = [n for n, title in enumerate(_sections(lines)) if title == section]
        number = next((n for n in inside if lines[n].strip().lower().startswith(key)), inside[0])
        return PallasLabError(f"{path}, line {number + 1}: {message}")

    parser = configparser.ConfigParser(
        interpolation=None, inline_comment_prefixes=("#", ";"), default_section="\0"
    )
    # Stripped, because configparser takes an indented line as more of the value above it.
    tidy = [
        f"[{_title(header[1])}]" if (header := _SECTION.match(line.strip())) else line.strip()
        for line in lines
    ]
    try:
        parser.read_file(tidy)
    except (configparser.DuplicateSectionError, configparser.DuplicateOptionError) as error:
        repeated = getattr(error, "option", error.section)
        raise PallasLabError(f"{path}, line {error.lineno}: {repeated!r} is repeated.") from None
    except configparser.ParsingError as error:
        number = getattr(error, "lineno", None) or error.errors[0][0]
        raise PallasLabError(
            f"{path}, line {number}: expected `[host NAME]`, or `key = value` below one, "
            f"not {tidy[number - 1][:80]!r}."
        ) from None

    version = parser.get("pallas-lab", "version", fallback=str(VERSION)).strip("'\"")
    if version not in ("1", str(VERSION)):
        message = f"this Pallas Lab reads versions up to {VERSION}, not {version!r}. Upgrade it."
        raise fail("pallas-lab", "version", message)
    hosts = {}
    for section in parser.sections():
        word, _, name = section.partition(" ")
        if section == "pallas-lab":
            for key in parser[section].keys() - {"version"}:
                raise fail(section, key, f"{key!r} belongs below a `[host NAME]`.")
        elif word != "host":
            raise fail(section, "", f"expected `[host NAME]`, not `[{section}]`.")
        else:
            try:
                hosts[name] = Host.parse(name, parser[section])
            except BadSetting as error:
                raise fail(section, error.key, str(error)) from None
    return hosts
