"""What stops a core."""

import traceback

from pallas_lab.errors import Crash, PallasLabError
from pallas_lab.primitives.events import Site
from pallas_lab.program.ir import Frame

# The file name of generated code, and its global that gives each line's operation and kernel.
GENERATED = "<pallas_lab>"
_RUN_THE_AUTHORS_CODE = ("callback", "custom", "debug_print")


class Fault(Exception):
    """A core cannot go on. It becomes a finding of the same kind.

    Attributes:
      frames: The lines to blame, if not the site's.
      step: The grid step to blame, if not the current one.
    """

    def __init__(
        self,
        kind: str,
        site: int,
        message: str,
        hint: str = "",
        frames: tuple[Frame, ...] | None = None,
    ) -> None:
        super().__init__(message)
        self.step: tuple[int, ...] = ()
        self.kind, self.site, self.message, self.hint, self.frames = (
            kind,
            site,
            message,
            hint,
            frames,
        )


def unsupported(site: int, what: str) -> Fault:
    hint = "Nothing after this line was checked. lab.compile says whether the compiler takes it."
    return Fault("unsupported", site, f"the simulator does not model {what}", hint)


def internal_error(site: int, crash: Crash) -> Fault:
    hint = "This is our fault, not the kernel's, and nothing after this line was checked."
    return Fault("internal-error", site, f"{crash.headline}\n{crash.traceback.rstrip()}", hint)


def as_fault(error: Exception, sites: list[Site]) -> Fault:
    """Blames a failure of the simulator on the operation that it ran. Raises the author's own."""
    if isinstance(error, Fault):
        return error
    origins = [
        frame.f_globals[GENERATED].get(line, (None, None))
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename == GENERATED
    ]
    op, kernel = next((origin for origin in reversed(origins) if origin[0]), (None, None))
    passes = isinstance(error, PallasLabError | MemoryError)
    if op is None or passes or op.name in _RUN_THE_AUTHORS_CODE:
        raise error
    sites.append(Site(op.name, op.frames, op.scopes, kernel=kernel))
    return internal_error(len(sites) - 1, Crash.of(op.name, error))
