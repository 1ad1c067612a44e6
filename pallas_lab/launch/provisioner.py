"""What our kernel provisioners share: a launch that fails leaves Jupyter in order."""

import abc
import os
import sys
from typing import Any

from jupyter_client.connect import KernelConnectionInfo
from jupyter_client.provisioning import LocalProvisioner

from pallas_lab.errors import PallasLabError
from pallas_lab.launch import link_state


class Provisioner(LocalProvisioner):
    has_launched = False
    has_placeholder = False

    @abc.abstractmethod
    async def launch(self, cmd: list[str], **kwargs: Any) -> None:
        """Calls `start_process`, or raises an error that says why it cannot."""

    @property
    def connection_file(self) -> str:
        return os.path.abspath(self.parent.connection_file)  # type: ignore[union-attr]

    @property
    def server(self) -> Any:
        """The Jupyter server, or None under another client, such as nbclient."""
        above = getattr(getattr(self.parent, "parent", None), "parent", None)
        return above if hasattr(above, "session_manager") else None

    async def start_process(self, cmd: list[str], **kwargs: Any) -> None:
        await super().launch_kernel(cmd, **kwargs)

    async def launch_kernel(self, cmd: list[str], **kwargs: Any) -> KernelConnectionInfo:
        self.has_placeholder = False
        try:
            await self.launch(cmd, **kwargs)
        except Exception as error:
            if not (self.has_launched and self.server and isinstance(error, PallasLabError)):
                self._forget_pending()
                raise
            await self._start_placeholder(str(error), kwargs)
        self.has_launched = True
        return self.connection_info

    async def cleanup(self, restart: bool = False) -> None:
        # Why a kernel was lost stays in view beside the one that replaces it.
        trouble = link_state.read(self.connection_file)
        if not (restart and trouble and trouble.state == "lost"):
            link_state.record(self.connection_file, None)
        await super().cleanup(restart)

    async def _start_placeholder(self, reason: str, kwargs: dict[str, Any]) -> None:
        self.has_placeholder = True
        link_state.record(self.connection_file, link_state.Trouble("failed", reason))
        command = [sys.executable, "-P", "-m", "pallas_lab.launch.placeholder"]
        environment = kwargs["env"] | {"PALLAS_LAB_REASON": reason}
        await self.start_process(
            [*command, "-f", self.connection_file], **kwargs | {"env": environment}
        )

    def _forget_pending(self) -> None:
        # jupyter_client 8.10 keeps a kernel that failed to start as pending, and the server
        # then cannot shut down. For us such failures are routine: a busy chip, a host asleep.
        kernels = getattr(self.parent, "parent", None)
        pending = getattr(kernels, "_pending_kernels", {})
        if kernels is not None and self.kernel_id in pending and self.kernel_id not in kernels:
            del pending[self.kernel_id]
