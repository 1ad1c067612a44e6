"""TPU slices: their chips, links, routes and meshes."""

from pallas_lab.topology.devices import Chip, StandInDevice
from pallas_lab.topology.generations import GENERATIONS, Generation
from pallas_lab.topology.resolving import resolve
from pallas_lab.topology.tpu_slice import Topology

__all__ = ["GENERATIONS", "Chip", "Generation", "StandInDevice", "Topology", "resolve"]
