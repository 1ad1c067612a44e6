"""What the TPU panel and the status bar show: targets, chips, holders and links."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from pallas_lab.launch import chips, link_state, targets, usage


@dataclasses.dataclass(frozen=True)
class ServerKernel:
    """A kernel of this Jupyter server. `notebook` is its session's path as it is now."""

    id: str
    pid: int | None
    notebook: str | None
    connection_file: str


async def kernels_of(server: Any) -> list[ServerKernel]:
    sessions = await server.session_manager.list_sessions()
    paths = {session["kernel"]["id"]: session["path"] for session in sessions}
    managers = server.kernel_manager
    return [
        ServerKernel(
            id,
            getattr((manager := managers.get_kernel(id)).provisioner, "pid", None),
            paths.get(id),
            manager.connection_file,
        )
        for id in managers.list_kernel_ids()
    ]


def renamed(
    holders: Mapping[int, chips.Holder], kernels: Sequence[ServerKernel]
) -> dict[int, chips.Holder]:
    """A process knows only the name that its notebook had when it started."""
    ours = {kernel.pid: kernel for kernel in kernels}
    return {
        index: dataclasses.replace(holder, notebook=kernel.notebook, kernel_id=kernel.id)
        if (kernel := ours.get(holder.pid))
        else holder
        for index, holder in holders.items()
    }


def overview(kernels: Sequence[ServerKernel]) -> dict[str, Any]:
    listed, problem = targets.refresh_targets()
    present = chips.find_chips()
    holders = renamed(chips.find_holders(present), kernels)
    used = usage.read_usage(present, holders)

    def describe_target(target: targets.Target) -> dict[str, Any]:
        groups = chips.subsets(len(present), target.count) if target.count else [()]
        free = any(holders.keys().isdisjoint(group) for group in groups)
        return dataclasses.asdict(target) | {"groups": groups, "free": free}

    def describe_holder(holder: chips.Holder | None) -> dict[str, Any] | None:
        return None if holder is None else {"text": str(holder), "kernel_id": holder.kernel_id}

    return {
        "targets": list(map(describe_target, listed)),
        "chips": [
            {
                "index": chip.index,
                "generation": chip.generation,
                "holder": describe_holder(holders.get(chip.index)),
                "usage": used.get(chip.index),
            }
            for chip in present
        ],
        "troubles": {
            kernel.id: trouble
            for kernel in kernels
            if (trouble := link_state.read(kernel.connection_file))
        },
        "problem": problem,
    }
