"""The saved run: a zip of one JSON manifest and raw little-endian arrays. Nothing is pickled."""

import dataclasses
import io
import json
import math
import os
import zipfile
import zlib
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import msgspec
import numpy as np

from pallas_lab.errors import PallasLabError
from pallas_lab.files import file_path, replacing
from pallas_lab.results.finding import Finding, Location
from pallas_lab.results.run import Run
from pallas_lab.results.schema import TABLES, dtype_of
from pallas_lab.results.trace import Columns, Trace
from pallas_lab.results.validity import check_trace
from pallas_lab.text import size_text

FORMAT, VERSION = "pallas-lab-run", 2
MOST_BYTES = 2 << 30  # Unpacked.
MOST_OUTPUT_BYTES = 1 << 30
_MOST_VALUE_BYTES = 16 << 20
_MANIFEST = "run.json"


class _Saved:
    def __init__(self, catalog: dict[str, Any], tables: dict[str, Columns]) -> None:
        self.catalog, self.columns = catalog, tables.__getitem__


class _Writer:
    def __init__(self) -> None:
        self.members: dict[str, bytes] = {}

    def array(self, value: Any) -> dict[str, Any]:
        array, name = np.asarray(value), f"arrays/{len(self.members)}"
        self.members[name] = array.tobytes()
        return {"member": name, "dtype": array.dtype.name, "shape": list(array.shape)}

    def tree(self, value: Any) -> Any:
        """Containers other than dicts, lists and tuples are saved as the list of their leaves."""
        import jax

        if value is None:
            return None
        if isinstance(value, dict):
            return {
                "dict": [
                    [k if isinstance(k, int) else str(k), self.tree(v)] for k, v in value.items()
                ]
            }
        if isinstance(value, tuple | list):
            return {"tuple" if isinstance(value, tuple) else "list": list(map(self.tree, value))}
        if not hasattr(value, "dtype"):
            return self.tree(jax.tree.leaves(value))
        if not getattr(value, "is_fully_addressable", True):
            raise PallasLabError(
                "An output spans hosts. Gather it, or set run.outputs = None, before you save."
            )
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        return {"array": self.array(jax.random.key_data(value) if is_key else value)}


def finding_values(run: Run) -> dict[tuple[int, int], np.ndarray]:
    """What the events named by the findings loaded, stored or copied, up to a limit."""
    moments = [(m["lane"], m["event"]) for f in run.findings for m in f.details.get("moments", ())]
    kept, size_bytes = {}, 0
    for stamp, array in (run._values(moments) if run._values else {}).items():
        size_bytes += array.nbytes
        if size_bytes <= _MOST_VALUE_BYTES:
            kept[stamp] = array
    return kept


def save(run: Run, path: str | os.PathLike[str]) -> None:
    import jax

    output_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(run.outputs))
    if output_bytes > MOST_OUTPUT_BYTES:
        raise PallasLabError(
            f"The outputs take {size_text(output_bytes)}, and a saved run holds at most "
            f"{size_text(MOST_OUTPUT_BYTES)} of them. Set run.outputs = None to save the rest."
        )
    writer = _Writer()
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "name": run.name,
        "target": run.target,
        "topology": run.topology,
        "finished": run._finished,
        "samples_seconds": run.samples_seconds,
        "findings": [finding.to_json() for finding in run.findings],
        "never_ran": list(map(dataclasses.asdict, run.never_ran)),
        "races_checked": run._races_checked,
        "outputs": writer.tree(run.outputs),
        "values": [[*stamp, writer.array(array)] for stamp, array in finding_values(run).items()],
        "trace": None,
    }
    if run.trace is not None:
        catalog, tables = run.trace._everything()
        arrays = {
            name: {k: writer.array(v) for k, v in table.items()} for name, table in tables.items()
        }
        manifest["trace"] = {"catalog": catalog, "tables": arrays}
    members = {_MANIFEST: json.dumps(manifest).encode(), **writer.members}
    if (total := sum(map(len, members.values()))) > MOST_BYTES:
        raise PallasLabError(
            f"This run takes {size_text(total)}, and a saved run holds at most "
            f"{size_text(MOST_BYTES)}."
        )
    with (
        replacing(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for name, data in members.items():
            archive.writestr(name, data)


class _Reader:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._unread = archive, set(archive.namelist())

    def array(self, described: dict[str, Any]) -> np.ndarray:
        name = described["dtype"]
        dtype = np.dtype(getattr(ml_dtypes, name) if name in ml_dtypes.__all__ else name)
        if dtype.kind not in "biufc" and name not in ml_dtypes.__all__:
            raise ValueError(f"an array has the dtype {name}")
        self._unread.remove(described["member"])  # Read twice, a member could pass the size limit.
        data = bytearray(self._archive.read(described["member"]))
        if len(data) != math.prod(described["shape"]) * dtype.itemsize:
            raise ValueError("an array's size does not match its shape")
        return np.frombuffer(data, dtype).reshape(described["shape"])

    def tree(self, node: Any) -> Any:
        if node is None:
            return None
        ((kind, content),) = node.items()
        if kind == "dict":
            return {key: self.tree(value) for key, value in content}
        return (
            self.array(content)
            if kind == "array"
            else {"tuple": tuple, "list": list}[kind](map(self.tree, content))
        )

    def trace(self, saved: dict[str, Any]) -> Trace:
        tables = {
            name: {
                c: self.array(saved["tables"][name][c]).astype(dtype_of(c), casting="equiv")
                for c in columns
            }
            for name, columns in TABLES.items()
        }
        check_trace(saved["catalog"], tables)
        return Trace(lambda: _Saved(saved["catalog"], tables))

    def run(self, manifest: dict[str, Any]) -> Run:
        values = {(lane, event): self.array(array) for lane, event, array in manifest["values"]}

        def look_up(stamps: Iterable[tuple[int, int]]) -> dict[tuple[int, int], np.ndarray]:
            return {stamp: values[stamp] for stamp in stamps if stamp in values}

        run = Run(
            manifest["name"],
            manifest["target"],
            manifest["topology"],
            self.tree(manifest["outputs"]),
            [Finding.from_json(finding) for finding in manifest["findings"]],
            manifest["trace"] and self.trace(manifest["trace"]),
            finished=manifest["finished"],
            samples_seconds=manifest["samples_seconds"],
            values=look_up,
            # Version 1 has neither.
            never_ran=[Location(**place) for place in manifest.get("never_ran", ())],
            races_checked=manifest.get("races_checked", manifest["target"] != "estimate"),
        )
        repr(run)  # Fails here, not later, if a finding or the totals are malformed.
        return run


def read(file: io.BufferedIOBase, name: str) -> Run:
    """The run in an open file, which errors call `name`."""
    foreign = PallasLabError(f"{name} is not a saved Pallas Lab run.")
    if file.read(2) != b"PK":
        raise foreign
    try:
        with zipfile.ZipFile(file) as archive:
            if (total := sum(info.file_size for info in archive.infolist())) > MOST_BYTES:
                raise PallasLabError(
                    f"{name} unpacks to {size_text(total)}; the limit is {size_text(MOST_BYTES)}."
                )
            manifest = (
                json.loads(archive.read(_MANIFEST)) if _MANIFEST in archive.namelist() else None
            )
            if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
                raise foreign
            if manifest["version"] > VERSION:
                raise PallasLabError(
                    f"{name} is in format version {manifest['version']}, and this Pallas Lab reads "
                    f"up to version {VERSION}. Upgrade Pallas Lab to open it."
                )
            return _Reader(archive).run(manifest)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
        raise PallasLabError(f"{name} is truncated or damaged: {error}.") from None
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        RuntimeError,
        msgspec.ValidationError,
    ) as error:
        raise PallasLabError(f"{name} is damaged: {type(error).__name__}: {error}.") from None


def load(path: str | os.PathLike[str]) -> Run:
    """Opens a run written by `Run.save`. It holds the values at its findings, and no others."""
    try:
        with file_path(path).open("rb") as file:
            return read(file, os.fspath(path))
    except OSError as error:
        raise PallasLabError(f"Cannot read {os.fspath(path)}: {error.strerror}.") from None
