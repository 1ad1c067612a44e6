"""Chooses the topology for a call."""

from collections.abc import Sequence
from typing import Any

from pallas_lab.errors import PallasLabError
from pallas_lab.topology.devices import StandInDevice, number_of
from pallas_lab.topology.tpu_slice import Topology


def resolve(topology: Topology | str | None, mesh_devices: Sequence[Any] = ()) -> Topology:
    """The topology given, else the one that the mesh came from, else the smallest v5e that fits.

    Raises:
      PallasLabError: The mesh is too large for the topology, or was made for another; or the
        chip is not modelled.
    """
    devices = list(mesh_devices)
    if isinstance(topology, str):
        topology = Topology(topology)
    elif topology is None:
        topology = _implied_by(devices)
    elif not isinstance(topology, Topology):
        raise PallasLabError(
            f"topology takes a Topology or a name such as 'v5e:2x4', not {topology!r}."
        )
    topology.check_modelled()
    topology.positions(devices)
    return topology


def _implied_by(devices: Sequence[Any]) -> Topology:
    if not devices:
        return Topology.smallest(1)
    if isinstance(devices[0], StandInDevice):
        return devices[0].topology
    if devices[0].platform == "tpu":
        return Topology.attached()
    return Topology.smallest(max(len(devices), 1 + max(map(number_of, devices))))
