"""The findings of a suite or a script as a file: SARIF 2.1.0, or our own JSON."""

import dataclasses
import json
import urllib.parse
from pathlib import Path
from typing import Any

import pallas_lab
from pallas_lab.errors import PallasLabError
from pallas_lab.files import file_path, replacing
from pallas_lab.gating.tally import Entry, Tally
from pallas_lab.results.finding import Location

VERSION = 1
_SARIF_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_ROOT = "SRCROOT"


def report_path(given: str) -> Path:
    """Checked before the run, so that a slip does not cost it."""
    path = file_path(given).absolute()
    if path.suffix.lower() not in (".sarif", ".json"):
        raise PallasLabError(
            f"A report's name ends in .sarif or .json, and {path.name!r} does not."
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PallasLabError(f"Cannot make the folder {path.parent}: {error.strerror}.") from None
    if path.is_dir():
        raise PallasLabError(f"{path} is a folder.")
    return path


def write_report(path: Path, tally: Tally, root: Path) -> None:
    """In SARIF, the files under `root` are named relative to it."""
    report = _sarif(tally, root.resolve()) if path.suffix.lower() == ".sarif" else _own(tally)
    with replacing(path) as file:
        file.write(json.dumps(report, indent=2).encode() + b"\n")


def _own(tally: Tally) -> dict[str, Any]:
    entries = tally.entries
    return {
        "version": VERSION,
        "ok": bool(tally.calls) and not any(entry.finding.fails for entry in entries),
        "topology": tally.topology,
        "calls": sum(tally.calls.values()),
        "findings": [
            {
                "id": entry.id,
                "kind": entry.finding.kind,
                "severity": entry.finding.severity,
                "allowed": entry.finding.allowed,
                "allowed_by": entry.allowed_by or None,
                "message": entry.finding.message,
                "hint": entry.finding.hint,
                "devices": entry.finding.devices,
                "locations": list(map(dataclasses.asdict, entry.finding.locations)),
                "tests": entry.tests,
            }
            for entry in entries
        ],
        "unused_allowances": tally.unused_allowances(),
    }


def _location(place: Location, root: Path) -> dict[str, Any]:
    path = Path(place.file).resolve()
    artifact = {"uri": path.as_uri()}
    if path.is_relative_to(root):
        artifact = {
            "uri": urllib.parse.quote(path.relative_to(root).as_posix()),
            "uriBaseId": _ROOT,
        }
    region = {"startLine": max(place.line, 1), "snippet": {"text": place.source}}
    note = {"message": {"text": place.note}} if place.note else {}
    return {"physicalLocation": {"artifactLocation": artifact, "region": region}, **note}


def _result(entry: Entry, root: Path) -> dict[str, Any]:
    finding = entry.finding
    places = [_location(place, root) for place in finding.locations]
    suppression = {
        "kind": "inSource" if entry.allowed_by in ("comment", "marker") else "external",
        "justification": f"Allowed by {entry.allowed_by}",
    }
    return {
        "ruleId": finding.kind,
        "level": finding.severity,
        "message": {"text": "\n".join(filter(None, (finding.message.strip(), finding.hint)))},
        "locations": places[:1],
        "relatedLocations": [{"id": n, **place} for n, place in enumerate(places[1:])],
        "partialFingerprints": {"pallasLabId/v1": entry.id},
        "suppressions": [suppression] * finding.allowed,
        "properties": {"tests": entry.tests, "devices": finding.devices},
    }


def _sarif(tally: Tally, root: Path) -> dict[str, Any]:
    entries = tally.entries
    kinds = sorted({entry.finding.kind for entry in entries})
    notes = [f"An allowance matches nothing: {name}" for name in tally.unused_allowances()]
    notes += [] if tally.calls else ["No Pallas call was intercepted, so no kernel was checked."]
    driver = {
        "name": "Pallas Lab",
        "version": pallas_lab.__version__,
        "rules": [{"id": k} for k in kinds],
    }
    invocation = {
        "executionSuccessful": bool(tally.calls),
        "toolExecutionNotifications": [{"level": "warning", "message": {"text": n}} for n in notes],
    }
    run = {
        "tool": {"driver": driver},
        "originalUriBaseIds": {_ROOT: {"uri": root.as_uri().rstrip("/") + "/"}},
        "invocations": [invocation],
        "results": [_result(entry, root) for entry in entries],
        "properties": {"topology": tally.topology, "calls": sum(tally.calls.values())},
    }
    return {"$schema": _SARIF_SCHEMA, "version": "2.1.0", "runs": [run]}
