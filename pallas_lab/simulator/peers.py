"""The core that a device id names."""

import math
from collections.abc import Iterator

from pallas_lab.program.ir import CoreAxis, CoreKind, PeerAxes
from pallas_lab.record.faults import StopError, stop
from pallas_lab.record.run_record import Place
from pallas_lab.simulator.core import Core
from pallas_lab.simulator.scheduler import ForEntry


def bad_device_id(site: int, problem: str) -> StopError:
    hint = "Wrap a neighbour's index with %, which is never negative; lax.rem can be."
    return stop("bad-device-id", site, f"device_id {problem}", hint if "outside" in problem else "")


def axis_index(core: Core, axes: tuple[str, ...]) -> int:
    return core.device.layout.index(axes, core.device.coordinates)


def find_peer(
    core: Core, site: int, kind: CoreKind, along: PeerAxes, indices: tuple[int, ...]
) -> Core:
    key = site, indices
    if key not in core.peers:
        core.peers[key] = _find(core, site, kind, along, indices)
    return core.peers[key]


def _find(core: Core, site: int, kind: CoreKind, along: PeerAxes, indices: tuple[int, ...]) -> Core:
    device = core.device
    sizes: dict[str, int] = dict(device.layout.axes)
    coordinates = dict(device.coordinates)
    alike = [place for place in device.places if place.kind is kind]
    sizes[CoreAxis.NUMBER] = 1 + max((place.number for place in alike), default=-1)
    sizes[CoreAxis.GROUP] = 1 + max((place.group for place in alike), default=-1)
    coordinates[CoreAxis.NUMBER] = core.place.number if kind is core.place.kind else 0
    coordinates[CoreAxis.GROUP] = 0 if kind is CoreKind.TENSOR else core.place.group
    for axes, index in zip(along, indices, strict=True):
        extent = math.prod(sizes[axis] for axis in axes)
        if not 0 <= index < extent:
            name = ", ".join(axis.strip("<>") for axis in axes) or "device"
            raise bad_device_id(site, f"names {name}={index}, outside 0 to {extent - 1}")
        for axis in reversed(axes):
            index, coordinates[axis] = divmod(index, sizes[axis])
    place = Place(kind, coordinates[CoreAxis.NUMBER], coordinates[CoreAxis.GROUP])
    return device.at(coordinates).core(place)


def await_entry(core: Core, peer: Core) -> Iterator[ForEntry]:
    """Lets a peer enter the kernel first if it can, so that its operands are in place."""
    entered, seen = peer.device.entered, -1
    while core.device.call not in entered and len(entered) > seen:
        seen = len(entered)
        yield ForEntry(peer.device.first)
