"""What a core meets as it runs."""

from typing import Literal

import msgspec

from pallas_lab.errors import Crash
from pallas_lab.program.ir import Frame


class Fault(msgspec.Struct, frozen=True):
    """It becomes a finding of the same kind.

    Attributes:
      frames: The lines to blame, if not the site's.
      step: The grid step to blame, if not the current one.
    """

    kind: str
    site: int
    message: str
    hint: str = ""
    frames: tuple[Frame, ...] | None = None
    step: tuple[int, ...] = ()
    severity: Literal["error", "warning"] = "error"


class StopError(Exception):
    """A core cannot go on."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.message)
        self.fault = fault


def stop(kind: str, site: int, message: str, hint: str = "") -> StopError:
    return StopError(Fault(kind, site, message, hint))


def unsupported(site: int, what: str) -> StopError:
    hint = "Nothing after this line was checked. lab.compile says whether the compiler takes it."
    return stop("unsupported", site, f"the simulator does not model {what}", hint)


def internal_error(site: int, crash: Crash, frames: tuple[Frame, ...] | None = None) -> StopError:
    hint = "This is our fault, not the kernel's, and nothing after this line was checked."
    message = f"{crash.headline}\n{crash.traceback.rstrip()}"
    return StopError(Fault("internal-error", site, message, hint, frames))
