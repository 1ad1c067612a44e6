"""The saved run: a zip of one JSON manifest and raw little-endian arrays. Nothing is pickled."""

import dataclasses
import json
import os
import zipfile
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from pallas_lab.errors import PallasLabError
from pallas_lab.files import replacing
from pallas_lab.results.finding import Finding, Location
from pallas_lab.results.trace import Trace
from pallas_lab.text import size_text

FORMAT, VERSION = "pallas-lab-run", 2
MOST_BYTES = 2 << 30  # Unpacked.
MOST_OUTPUT_BYTES = 1 << 30
_MOST_VALUE_BYTES = 16 << 20
MANIFEST = "run.json"

# Gives what each (lane, event) loaded, stored or copied, in the shape of its region's box. An
# event is left out if its values are not to be had. (lane, ~event) gives a DMA's source instead.
Values = Callable[[Iterable[tuple[int, int]]], dict[tuple[int, int], np.ndarray]]


class Usual(NamedTuple):
    """What a witness keeps of the run that it came from."""

    outputs: Any


class Saveable(Protocol):
    """What is saved of a `Run`."""

    name: str
    target: str
    topology: str
    outputs: Any
    findings: list[Finding]
    never_ran: tuple[Location, ...]
    samples_seconds: list[float]
    trace: Trace | None
    _finished: bool
    _races_checked: bool
    _values: Values | None
    _witness_of: Usual | None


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


def finding_values(run: Saveable) -> dict[tuple[int, int], np.ndarray]:
    """What the events named by the findings loaded, stored or copied, up to a limit."""
    moments = [(m["lane"], m["event"]) for f in run.findings for m in f.details.get("moments", ())]
    kept, size_bytes = {}, 0
    for stamp, array in (run._values(moments) if run._values else {}).items():
        size_bytes += array.nbytes
        if size_bytes <= _MOST_VALUE_BYTES:
            kept[stamp] = array
    return kept


def save(run: Saveable, path: str | os.PathLike[str]) -> None:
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
        "witness_of": run._witness_of and {"outputs": writer.tree(run._witness_of.outputs)},
        "trace": None,
    }
    if run.trace is not None:
        catalog, tables = run.trace._everything()
        arrays = {
            name: {k: writer.array(v) for k, v in table.items()} for name, table in tables.items()
        }
        manifest["trace"] = {"catalog": catalog, "tables": arrays}
    members = {MANIFEST: json.dumps(manifest).encode(), **writer.members}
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
