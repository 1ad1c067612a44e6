"""What JAX's shardings know, but do not make public."""

from typing import Any

from jax.sharding import PartitionSpec, Sharding


def partitions_of(spec: PartitionSpec) -> tuple[Any, ...]:
    """A spec with unreduced axes refuses to be iterated."""
    return tuple(spec._partitions)


def hlo_text(sharding: Sharding, rank: int) -> str:
    return str(sharding._to_xla_hlo_sharding(rank))


def devices_in_order(sharding: Sharding) -> list[Any]:
    return list(sharding._device_assignment)
