"""Asks whether a library's primitive is a kernel on a TPU, by lowering it alone."""

import traceback
from typing import Any

import jax

from pallas_lab.frontend.export.cpu_backend import chips_left_alone
from pallas_lab.frontend.tracing.hidden_kernels import tpu_rule
from pallas_lab.frontend.tracing.tracer import tracing_context
from pallas_lab.topology import Topology

_PALLAS = "jax._src.pallas."


def lowers_to_a_kernel(equation: Any, topology: Topology) -> bool:
    """A kernel that Pallas refuses counts too."""
    if tpu_rule(equation.primitive) is None:
        return False
    call = jax.jit(lambda *args: equation.primitive.bind(*args, **equation.params))
    try:
        types = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in equation.invars]
        with chips_left_alone(), tracing_context(topology, None):
            lowered = call.trace(*types).lower(lowering_platforms=("tpu",))
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        return any(frame.f_globals.get("__name__", "").startswith(_PALLAS) for frame, _ in frames)
    return "tpu_custom_call" in lowered.as_text()
