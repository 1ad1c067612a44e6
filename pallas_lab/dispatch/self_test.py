"""Proves on known kernels that this JAX is read correctly. An untested JAX must pass first."""

import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas import tpu as pltpu

from pallas_lab.errors import PallasLabError
from pallas_lab.examples import known_verdicts
from pallas_lab.examples.known_verdicts import FAULTS, ROWS
from pallas_lab.frontend.private_jax import TESTED_VERSIONS, unsupported_jax
from pallas_lab.frontend.tracing.tracer import Traced, no_mesh, trace
from pallas_lab.results.run import Run
from pallas_lab.topology import Topology

Simulate = Callable[[Traced], Run]
Part = Callable[[Simulate], str | None]  # Gives what went wrong.

_lock = threading.RLock()
_problems: dict[Part, str | None] = {}


def verdicts(simulate: Simulate) -> str | None:
    """Each faulty kernel is blamed on a line of its own, and each repair is clean and right."""
    for build, kind in FAULTS.items():
        faulty, repaired = (simulate(trace(build(f), [ROWS], "v5e:1x2")) for f in (True, False))
        files = {
            at.file for found in faulty.findings if found.kind == kind for at in found.locations
        }
        if known_verdicts.__file__ not in files:
            return f"its self-test missed a known {kind}"
        if repaired.findings or not np.array_equal(repaired.outputs, ROWS):
            first = "".join(str(found).partition("\n")[0] for found in repaired.findings[:1])
            return f"its self-test got {first or 'wrong values'} from a correct kernel"
    return None


def interception(simulate: Simulate) -> str | None:
    """A jitted kernel call reaches the simulator, and is told of the simulated chip."""
    from pallas_lab.frontend.interception.intercept import intercepted

    runs: list[Run] = []

    def handle(call: Traced) -> Any:
        runs.append(simulate(call))
        return runs[-1].outputs

    cpu = jax.local_devices(backend="cpu")[0]
    with jax.default_device(cpu), intercepted(Topology("v5p:1x1x1"), handle):
        result = np.asarray(jax.jit(known_verdicts.awaited_copy(False))(ROWS))
        if pltpu.get_tpu_info().num_cores != 2:
            return "its self-test was not told of the simulated chip"
    if len(runs) != 1 or not np.array_equal(result, ROWS):
        return "its self-test could not intercept a kernel call"
    return None


def run_part(part: Part, simulate: Simulate) -> None:
    """Raises an error that names the supported versions, unless the part passes. It runs once."""
    with _lock:
        if part not in _problems:
            try:
                with no_mesh(), jax.enable_x64(False):
                    _problems[part] = part(simulate)
            except PallasLabError:
                raise
            except Exception as error:
                raise unsupported_jax(f"its self-test raised {error!r}") from error
        if problem := _problems[part]:
            raise unsupported_jax(problem)


def require(part: Part, simulate: Simulate) -> None:
    if jax.__version__ not in TESTED_VERSIONS:
        run_part(part, simulate)
