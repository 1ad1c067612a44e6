"""The kernel that a notebook has after a restart failed. It runs nothing, and says why.

Jupyter cannot restart a kernel whose last start failed, and shows no reason. With this one in its
place, Restart tries again.
"""

import os
from typing import Any

from ipykernel.kernelapp import IPKernelApp
from ipykernel.kernelbase import Kernel


class Placeholder(Kernel):
    implementation = "pallas-lab-placeholder"
    implementation_version = "1"
    language_info = {"name": "python", "file_extension": ".py", "mimetype": "text/x-python"}  # noqa: RUF012
    banner = os.environ.get("PALLAS_LAB_REASON", "")

    async def do_execute(self, code: str, silent: bool, *_: Any, **__: Any) -> dict[str, Any]:
        text = f"This cell was not run. {self.banner}\nRestart the kernel to try again."
        error = {"ename": "PallasLabError", "evalue": text, "traceback": [text]}
        if not silent:
            self.send_response(self.iopub_socket, "error", error)
        return {"status": "error", "execution_count": self.execution_count, **error}


if __name__ == "__main__":
    IPKernelApp.launch_instance(kernel_class=Placeholder)
