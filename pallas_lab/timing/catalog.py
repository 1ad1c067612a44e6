"""The names behind the integers in a trace's tables."""

import linecache
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from pallas_lab.program.ir import Frame
from pallas_lab.record.regions import Cells, Region
from pallas_lab.record.run_record import Record
from pallas_lab.record.sites import Site
from pallas_lab.record.storage import BufferInfo, SemaphoreInfo
from pallas_lab.results.finding import file_label

_LONGEST_FILE = 1 << 20
_MOST_RUNS = 1 << 18  # Of scattered cells, which a notebook has to store whole.


class Numbering(dict[Hashable, int]):
    """Numbers things as it first meets them, and lists a description of each."""

    def __init__(self, describe: Callable[[Any], Any]) -> None:
        super().__init__({None: -1})
        self._describe = describe
        self.listed: list[Any] = []

    def __missing__(self, thing: Hashable) -> int:
        self.listed.append(self._describe(thing))
        return self.setdefault(thing, len(self.listed) - 1)


def _file(path: str) -> dict[str, str]:
    linecache.checkcache(path)
    text = "".join(linecache.getlines(path))
    return {
        "path": path,
        "label": file_label(path),
        "text": text if len(text) <= _LONGEST_FILE else "",
    }


def describe_code(sites: Sequence[Site]) -> dict[str, Any]:
    """The sites, and their files as they read now."""
    files = Numbering(_file)
    described = [
        {
            "name": site.name,
            "role": site.role,
            "kernel": site.kernel.params["kernel"].name if site.kernel else "",
            "scopes": list(site.scopes),
            "frames": [[files[path], line] for path, line in site.frames[:4]],
        }
        for site in sites
    ]
    return {"sites": described, "files": files.listed}


def _buffer(buffer: BufferInfo) -> dict[str, Any]:
    var = buffer.var
    return {
        "name": var.name,
        "lane": buffer.core,
        "space": var.space,
        "shape": list(var.shape),
        "dtype": var.dtype.name,
        "given": buffer.given,
    }


def _semaphore(semaphore: SemaphoreInfo) -> dict[str, Any]:
    return {"name": semaphore.name, "lane": semaphore.core, "kind": semaphore.kind}


class Catalog:
    def __init__(self, record: Record, code: dict[str, Any]) -> None:
        topology = record.topology
        self.buffers = Numbering(lambda n: _buffer(record.buffers[n]))
        self.semaphores = Numbering(lambda n: _semaphore(record.semaphores[n]))
        self.regions = Numbering(self._region)
        self._runs_left = _MOST_RUNS
        self.routes = Numbering(list)
        self.labels = Numbering(str)
        lists = ("buffers", "semaphores", "regions", "routes", "labels")
        self.data = {name: getattr(self, name).listed for name in lists}
        self.data["scattered"] = []
        self.data |= {name: list(entries) for name, entries in code.items()}
        self._files = {file["path"]: n for n, file in enumerate(code["files"])}
        self.data["topology"] = {
            "name": topology.name,
            "slices": topology.slices,
            "shape": list(topology.shape),
            "wraparound": list(topology.wraparound),
            "chips": [
                {"coords": list(c.coords), "slice": c.slice_index, "host": c.host}
                for c in topology.chips
            ],
            "links": list(map(list, topology.links)),
        }
        self.data["mesh"] = {
            "axes": [[str(name), size] for name, size in record.mesh.axes],
            "devices": list(record.mesh.devices),
        }
        self.data["lanes"] = [
            {
                "name": lane.name,
                "device_name": lane.device_name,
                "device": lane.device,
                "index": lane.index,
                "kind": lane.place.kind.value,
                "group": lane.place.group,
                "chip": topology.devices[lane.device].chip,
            }
            for lane in record.cores
        ]

    def _region(self, region: Region) -> list[int]:
        if not isinstance(region, Cells):
            return list(map(int, region))
        if region.starts.size <= self._runs_left:
            self._runs_left -= region.starts.size
            runs = {"length": int(region.length), "starts": region.starts.tolist()}
            self.data["scattered"].append({"region": len(self.regions.listed), **runs})
        return [*region.bounds, 0]

    def site_on(self, site: int, frames: Sequence[Frame]) -> int:
        """A site like this one, on the line of some of the operations that come before it."""
        sites, files = self.data["sites"], self.data["files"]
        for path, _ in frames[:4]:
            if self._files.setdefault(path, len(files)) == len(files):
                files.append(_file(path))
        numbered = [[self._files[path], line] for path, line in frames[:4]]
        if numbered[:1] == sites[site]["frames"][:1] or not frames:
            return site
        sites.append(sites[site] | {"name": "compute", "role": "", "frames": numbered})
        return len(sites) - 1
