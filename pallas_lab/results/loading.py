"""Opens a saved run, of any version so far. `saving.py` describes the file."""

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
from pallas_lab.files import file_path
from pallas_lab.results import saving
from pallas_lab.results.finding import Finding, Location
from pallas_lab.results.run import Run, Usual
from pallas_lab.results.saving import FORMAT, MANIFEST, VERSION
from pallas_lab.results.schema import TABLES, dtype_of
from pallas_lab.results.trace import Columns, Trace
from pallas_lab.results.validity import check_trace
from pallas_lab.text import size_text


class _Saved:
    def __init__(self, catalog: dict[str, Any], tables: dict[str, Columns]) -> None:
        self.catalog, self.columns = catalog, tables.__getitem__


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

        usual = manifest.get("witness_of")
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
            # Version 1 has none of these.
            never_ran=[Location(**place) for place in manifest.get("never_ran", ())],
            races_checked=manifest.get("races_checked", manifest["target"] != "estimate"),
            witness_of=Usual(self.tree(usual["outputs"])) if usual else None,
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
            if (total := sum(info.file_size for info in archive.infolist())) > saving.MOST_BYTES:
                raise PallasLabError(
                    f"{name} unpacks to {size_text(total)}; the limit is "
                    f"{size_text(saving.MOST_BYTES)}."
                )
            manifest = (
                json.loads(archive.read(MANIFEST)) if MANIFEST in archive.namelist() else None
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
