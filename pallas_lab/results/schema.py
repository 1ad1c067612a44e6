"""The one schema of a trace. The validator and the views' TypeScript types come from it.

A table is a dict of NumPy columns whose integers point into the lists of a JSON catalog, with -1
for nothing. That is what is saved, and what the views draw. In every table, `lane` is a core,
`event` is a position among that core's events, and `site` is a place in the code.
"""

from typing import Literal, NotRequired, TypedDict

import numpy as np

# A DMA is issued at `start_ns`, moves data from `transfer_ns`, has left at `sent_ns`, and has
# arrived at `end_ns`. A semaphore's `value` is its count at `end_ns`. `critical` is 0 or 1.
_COLUMNS = {
    "dmas": "peer source_buffer source_region target_buffer target_region send_semaphore "
    "receive_semaphore route critical size_bytes start_ns transfer_ns sent_ns end_ns",
    "semaphores": "semaphore operation amount value start_ns end_ns",
    "accesses": "buffer region operation start_ns",
    "spans": "kind label critical start_ns end_ns",
}
TABLES = {table: ("lane", "event", "site", *own.split()) for table, own in _COLUMNS.items()}

SEMAPHORE_OPERATIONS = ("signal", "dma", "wait")
ACCESS_OPERATIONS = ("read", "write", "clear")
# The first six follow one another on a lane. The rest lie over them.
SPAN_KINDS = (
    *("compute", "dma wait", "peer wait", "collective", "delay", "blocked"),
    *("kernel", "step", "scope", "print"),
)
CODES = {"semaphores": SEMAPHORE_OPERATIONS, "accesses": ACCESS_OPERATIONS, "spans": SPAN_KINDS}
"""What a table's `operation` or `kind` counts."""

POINTERS = {
    "lane": "lanes",
    "peer": "lanes",
    "site": "sites",
    "buffer": "buffers",
    "region": "regions",
}
OPTIONAL_POINTERS = {"semaphore": "semaphores", "route": "routes", "label": "labels"}
"""The list that a column points into, by the last word of its name."""


def dtype_of(column: str) -> type[np.generic]:
    is_real = column.endswith("_ns") or column in ("size_bytes", "amount", "value")
    return np.float64 if is_real else np.int32


class Chip(TypedDict):
    coords: list[int]
    slice: int
    host: int


class Slice(TypedDict):
    """Each link is from one chip to another."""

    name: str
    slices: int
    shape: list[int]
    wraparound: list[bool]
    chips: list[Chip]
    links: list[tuple[int, int]]


class Mesh(TypedDict):
    """The devices are in row-major order."""

    axes: list[tuple[str, int]]
    devices: list[int]


class Lane(TypedDict):
    """A core. `index` is its position in its device, and `group` the SparseCore of a subcore."""

    name: str
    device_name: str
    device: int
    index: int
    chip: int
    end_ns: float
    kind: NotRequired[Literal["TensorCore", "scalar subcore", "vector subcore"]]
    group: NotRequired[int]


class Site(TypedDict):
    """`name` is the operation. Each frame is a file and a line, innermost first."""

    name: str
    role: str
    kernel: str
    scopes: list[str]
    frames: list[tuple[int, int]]


class File(TypedDict):
    """`text` is empty if it could not be read."""

    path: str
    label: str
    text: str


class Buffer(TypedDict):
    """`given`: it began with values, not with garbage."""

    name: str
    lane: int
    space: str
    shape: list[int]
    dtype: str
    given: NotRequired[bool]


class Semaphore(TypedDict):
    name: str
    lane: int
    kind: str


class Blocked(TypedDict):
    """A core that never got past a wait."""

    lane: int
    site: int
    semaphore: int
    held: int
    needed: int
    start_ns: float


class Scattered(TypedDict):
    """A region's cells: runs of one length in its flattened buffer, by ascending start."""

    region: int
    length: int
    starts: list[int]


class Totals(TypedDict):
    """The peak rates are one device's. `model` says where the times of compute came from."""

    end_ns: float
    model: str
    flops: float
    hbm_bytes: float
    peak_flops: float
    peak_hbm_bytes: float
    dma_latency_ns: float
    finished: NotRequired[bool]
    has_xla_collectives: NotRequired[bool]


class Catalog(TypedDict):
    """A region is a start and a stop for each dimension; an odd length marks scattered cells.

    A route lists positions in the topology's links.
    """

    topology: Slice
    mesh: Mesh
    lanes: list[Lane]
    sites: list[Site]
    files: list[File]
    buffers: list[Buffer]
    semaphores: list[Semaphore]
    regions: list[list[int]]
    scattered: NotRequired[list[Scattered]]
    routes: list[list[int]]
    labels: list[str]
    blocked: list[Blocked]
    totals: Totals
