"""A traced function as one that runs on real devices."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh, NamedSharding

from pallas_lab.frontend.export.lowerable import make_lowerable
from pallas_lab.frontend.jaxprs import map_jaxprs
from pallas_lab.frontend.private_jax import jax_core
from pallas_lab.frontend.tracing.tracer import Traced
from pallas_lab.topology import StandInDevice


class Binding:
    """Puts a real device in the place of each stand-in; `devices` is in the topology's order."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self._devices = devices

    def __call__(self, value: Any) -> Any:
        """A mesh, a sharding or a tuple of them, on real devices. Anything else stays as it is."""
        if (
            isinstance(value, Mesh)
            and not value.empty
            and isinstance(value.devices.flat[0], StandInDevice)
        ):
            real = np.array([self._devices[device.id] for device in value.devices.flat])
            return Mesh(real.reshape(value.devices.shape), value.axis_names, value.axis_types)
        if isinstance(value, NamedSharding):
            return value.update(mesh=self(value.mesh))
        return tuple(map(self, value)) if type(value) is tuple else value

    def _jaxpr(self, jaxpr: Any) -> Any:
        def bound(equation: Any) -> Any:
            params = {k: map_jaxprs(self(v), self._jaxpr) for k, v in equation.params.items()}
            return equation if "interpret" in params else equation.replace(params=params)

        return jaxpr.replace(eqns=list(map(bound, jaxpr.eqns)))

    def function(self, traced: Traced) -> Callable[..., Any]:
        """Takes and returns flat lists. Kernels are compiled even if they pass `interpret=`."""
        closed, _ = make_lowerable(traced.closed_jaxpr)
        jaxpr = self._jaxpr(closed.jaxpr)
        return lambda *args: jax_core.eval_jaxpr(jaxpr, closed.consts, *args)
