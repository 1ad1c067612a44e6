"""`lab.guard_time`: fails when an estimate has grown past a stored one."""

import math
import numbers
import os

from pallas_lab.errors import PallasLabError
from pallas_lab.files import file_path
from pallas_lab.gating import baseline
from pallas_lab.results.run import Run
from pallas_lab.text import time_text

UPDATE_VARIABLE = "PALLAS_LAB_UPDATE_TIMES"


def guard_time(
    run: Run,
    path: str | os.PathLike[str],
    *,
    name: str | None = None,
    tolerance: float = 0.05,
    update: bool | None = None,
) -> float:
    """Raises `AssertionError` if the run's estimated time exceeds the one in a baseline file.

    Args:
      run: From `lab.estimate` or `lab.simulate`.
      path: The baseline file.
      name: Of the entry. By default the run's name and topology.
      tolerance: By how much the time may grow: 0.05 is 5%.
      update: Store this time instead. By default, if `PALLAS_LAB_UPDATE_TIMES` is 1.

    Returns:
      The time, as a ratio to the stored one.
    """
    __tracebackhide__ = True
    if not isinstance(run, Run):
        raise PallasLabError(f"guard_time takes a Run, not a {type(run).__name__}.")
    if not isinstance(tolerance, numbers.Real) or not 0 <= float(tolerance) < math.inf:
        raise PallasLabError(f"tolerance is a share such as 0.05, not {tolerance!r}.")
    if not isinstance(name, str | None):
        raise PallasLabError(f"name must be text, not {name!r}.")
    if (seconds := run.raise_on_error().estimated_seconds) is None:
        raise PallasLabError(f"{run.name} has no estimated time to compare.")
    file, name = file_path(path), name or f"{run.name} on {run.topology}"
    now = baseline.StoredTime(seconds, run.summary().model, run.topology)
    if os.environ.get(UPDATE_VARIABLE) == "1" if update is None else update:
        with baseline.updating(file) as stored:
            stored.times[name] = now
        return 1.0
    how = f"To store this time, run once with {UPDATE_VARIABLE}=1."
    before = baseline.read(file).times.get(name) if file.exists() else None
    if before is None:
        raise PallasLabError(f"{file} has no time for {name!r}. {how}")
    if before.model != now.model:
        raise PallasLabError(
            f"The stored time of {name!r} is from {before.model} and this one from {now.model}, "
            f"which cannot be compared. Pass compiler={before.model == 'bundles'} to lab.estimate. "
            f"{how}"
        )
    if before.topology != now.topology:
        raise PallasLabError(
            f"The stored time of {name!r} is for {before.topology}, not {now.topology}. {how}"
        )
    if seconds > before.seconds * (1 + tolerance):
        raise AssertionError(
            f"{name} is estimated at {time_text(seconds)}, up from {time_text(before.seconds)}, "
            f"which is more than the {tolerance:.0%} allowed. {how}"
        )
    return seconds / before.seconds if before.seconds else 1.0
