"""The structure of each TPU generation. Speeds are in `pallas_lab.timing`."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Generation:
    """One kind of chip. Figures are published in Cloud TPU's documentation.

    Attributes:
      name: Such as `v5e`.
      device_kind: What `jax.Device.device_kind` says.
      cores_per_chip: TensorCores.
      devices_per_chip: JAX devices.
      chips_per_host: The most that one host has. Slices of several hosts have four on each.
      dimensions: Of the ICI network.
      max_chips: In the largest slice.
      is_modelled: False for a chip that is known only from its attached devices.
    """

    name: str
    device_kind: str
    cores_per_chip: int
    devices_per_chip: int
    chips_per_host: int
    dimensions: int
    max_chips: int
    is_modelled: bool = True

    @property
    def cores_per_device(self) -> int:
        return self.cores_per_chip // self.devices_per_chip

    def wraparound(self, shape: tuple[int, ...]) -> tuple[bool, ...]:
        """Which axes of a slice are rings.

        Published in "How to Scale Your Model" for v4 to v6e; assumed for tpu7x.
        """
        if self.dimensions == 2:
            return tuple(size == 16 for size in shape)
        return (all(size % 4 == 0 for size in shape),) * 3


GENERATIONS = {
    generation.name: generation
    for generation in (
        Generation("v4", "TPU v4", 2, 1, 4, 3, 4096),
        Generation("v5e", "TPU v5 lite", 1, 1, 8, 2, 256),
        Generation("v5p", "TPU v5", 2, 1, 4, 3, 8960),
        Generation("v6e", "TPU v6 lite", 1, 1, 8, 2, 256),
        Generation("tpu7x", "TPU7x", 2, 2, 4, 3, 9216),
    )
}

_OTHER_KINDS = {"TPU v5e": "v5e", "TPU v5p": "v5p", "TPU v6e": "v6e"}


def generation_of_kind(device_kind: str) -> Generation | None:
    """The generation whose devices call themselves `device_kind`."""
    if device_kind in _OTHER_KINDS:
        return GENERATIONS[_OTHER_KINDS[device_kind]]
    return next((g for g in GENERATIONS.values() if g.device_kind == device_kind), None)
