"""The kernel provisioner for this machine's chips."""

import asyncio
import contextlib
import os
from typing import Any

import traitlets

from pallas_lab.errors import PallasLabError
from pallas_lab.launch import chips, overview
from pallas_lab.launch.provisioner import Provisioner
from pallas_lab.text import plural


class ChipProvisioner(Provisioner):
    """Gives a kernel the first free group of chips.

    A reservation is a lock on the chip's sysfs directory, which the kernel inherits. So it holds
    between servers and users, and ends with the kernel however that ends.
    """

    count = traitlets.Int(0, help="How many chips the kernel takes; 0 for all.").tag(config=True)
    subset: tuple[int, ...] = ()

    async def launch(self, cmd: list[str], **kwargs: Any) -> None:
        present = chips.find_chips()
        if not present:
            raise PallasLabError("This machine has no TPU. Choose the TPU simulator, or a host.")
        size = self.count or max(chips.subset_sizes(len(present)), default=len(present))
        holders = await asyncio.to_thread(chips.find_holders, present)
        if holders and self.server:
            holders = overview.renamed(holders, await overview.kernels_of(self.server))
        held: dict[int, object] = {**holders}
        # A restart keeps its chips if it can.
        for subset in sorted(chips.subsets(len(present), size), key=lambda s: s != self.subset):
            if held.keys() & set(subset):
                continue
            with contextlib.ExitStack() as stack:
                locks = {index: _lock(present[index], stack) for index in subset}
                if taken := [index for index, lock in locks.items() if lock is None]:
                    held |= dict.fromkeys(taken, "a kernel of another user, or one just starting")
                    continue
                self.subset = subset
                variables = chips.chip_variables(present, subset)
                kwargs["env"] = kwargs["env"] | variables | {"JAX_PLATFORMS": "tpu,cpu"}
                return await self.start_process(cmd, pass_fds=list(locks.values()), **kwargs)
        raise PallasLabError(f"No group of {plural(size, 'chip')} is free. {chips.busy_text(held)}")


def _lock(chip: chips.LocalChip, stack: contextlib.ExitStack) -> int | None:
    import fcntl  # Windows lacks it, and Jupyter loads this module there too.

    descriptor = os.open(chip.pci, os.O_RDONLY)
    stack.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return None
    return descriptor
