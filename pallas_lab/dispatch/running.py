"""`lab.run`: on the attached TPU if there is one, else on the simulator."""

import contextlib
import dataclasses
import itertools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pallas_lab.dispatch.simulation import Options, execute
from pallas_lab.errors import KernelError, PallasLabError
from pallas_lab.frontend.export.binding import Binding
from pallas_lab.frontend.interception.intercept import intercepted
from pallas_lab.frontend.tracing.editions import fresh_caches
from pallas_lab.frontend.tracing.tracer import Traced, ambient_mesh, trace
from pallas_lab.results.finding import Finding
from pallas_lab.results.run import Run
from pallas_lab.topology import Topology
from pallas_lab.topology.tpu_slice import topology_to_run_on

_TARGETS = ("auto", "tpu", "simulator", "cpu")
_ONLY_WARN = ("unsupported", "limit")


def _attached(target: str) -> Topology | None:
    return topology_to_run_on(required=target == "tpu") if target in ("auto", "tpu") else None


def _unchecked(traced: Traced) -> Run:
    """Stands in for the check, and says so if the chip is one on which none can be made."""
    chip, findings = traced.topology.generation, []
    if not chip.is_modelled:
        message = f"nothing was checked: Pallas Lab does not model the {chip.device_kind}"
        findings.append(Finding("unsupported", message, severity="warning"))
    return Run(traced.name, "", "", findings=findings, finished=False)


def _check_protocol(traced: Traced, options: Options) -> Run:
    """Runs the DMAs and semaphores without the arithmetic, and raises if they are at fault."""
    try:
        checked = execute(traced, options, arithmetic=False)
    except PallasLabError as error:
        unchecked = Finding("unsupported", f"the kernel was not checked\n{error}")
        checked = Run(traced.name, "estimate", traced.topology.name, findings=[unchecked])
    checked.findings = [
        dataclasses.replace(f, severity="warning") if f.kind in _ONLY_WARN else f
        for f in checked.findings
    ]
    if not checked.ok:
        refusal = KernelError([f for f in checked.findings if f.fails], checked)
        refusal.add_note(
            "It was not run, because this could hang the chips. check=False runs it anyway."
        )
        raise refusal
    return checked


def _cpu_devices(traced: Traced) -> list[Any]:
    devices = jax.devices("cpu")
    mesh = traced.mesh
    needed = 1 if mesh is None else mesh.size
    if isinstance(mesh, jax.sharding.Mesh):
        needed = 1 + max(traced.topology.positions(list(mesh.devices.flat)))
    if needed > len(devices):
        raise PallasLabError(
            f"The mesh needs {needed} CPU devices, and JAX has {len(devices)}. "
            f"Set JAX_NUM_CPU_DEVICES={needed} before JAX starts."
        )
    return devices


def _place(argument: Any, sharding: Any) -> Any:
    if isinstance(argument, jax.Array) or sharding is None:
        return jax.device_put(argument, sharding)
    if np.ndim(argument) == 0:
        return argument
    return jax.make_array_from_callback(argument.shape, sharding, argument.__getitem__)


def _flat_positions(args: Sequence[Any], donated: Sequence[int]) -> tuple[int, ...]:
    if bad := [n for n in donated if not isinstance(n, int) or not 0 <= n < len(args)]:
        raise PallasLabError(
            f"donate names argument {bad[0]!r}, but there are {len(args)}, counted from 0."
        )
    ends = [0, *itertools.accumulate(len(jax.tree.leaves(arg)) for arg in args)]
    return tuple(leaf for n in donated for leaf in range(ends[n], ends[n + 1]))


def _compile(traced: Traced, devices: Sequence[Any], donated: tuple[int, ...]) -> Any:
    bind = Binding(devices)
    mesh = bind(traced.mesh) if isinstance(traced.mesh, jax.sharding.Mesh) else None
    with (
        jax.set_mesh(mesh) if mesh and ambient_mesh() else contextlib.nullcontext(),
        fresh_caches(),
    ):
        function = jax.jit(bind.function(traced), donate_argnums=donated, keep_unused=True)
        return function.lower(*traced.args).compile(traced.compiler_options or None)


def _on_devices(
    traced: Traced, executable: Any, repeat: int, profile: Any
) -> tuple[Any, list[float]]:
    placed = list(map(_place, traced.args, executable.input_shardings[0]))
    jax.block_until_ready(placed)

    def once() -> tuple[Any, float]:
        start = time.perf_counter()
        outputs = jax.block_until_ready(executable(*placed))
        jax.effects_barrier()
        return outputs, time.perf_counter() - start

    if repeat > 1:
        once()  # The first call also loads the program.
    samples = []
    with contextlib.nullcontext() if profile is None else jax.profiler.trace(os.fspath(profile)):
        for _ in range(repeat):
            outputs, seconds = once()
            samples.append(seconds)
    return traced.out_tree.unflatten(outputs), samples


def run(
    fn: Callable[..., Any],
    *args: Any,
    target: str = "auto",
    topology: Topology | str | None = None,
    check: bool = True,
    donate: int | Sequence[int] = (),
    repeat: int = 1,
    profile: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Run:
    """Runs `fn(*args)` on the attached TPU if there is one, else on the simulator.

    Args:
      fn: The function. A mesh from `Topology.mesh` is bound to the real chips.
      *args: Pytrees of arrays or scalars.
      target: `"auto"`, `"tpu"`, `"simulator"`, or `"cpu"`, which takes the path of a TPU on JAX's
        CPU devices, with the kernels simulated. The run's `target` says which was used.
      topology: The slice to simulate. A TPU brings its own.
      check: On devices, first check the DMAs and semaphores in the simulator, and raise
        `KernelError` on a fault. A chip that is not modelled runs unchecked, with a warning.
      donate: Positions of the arguments whose device memory the outputs may take.
      repeat: On devices, time this many calls, after one to warm up.
      profile: On devices, a directory for a JAX profiler trace, which XProf opens.
      **options: As for `simulate`.
    """
    if target not in _TARGETS:
        raise PallasLabError(f"target is one of {', '.join(map(repr, _TARGETS))}, not {target!r}.")
    if not isinstance(repeat, int) or repeat < 1:
        raise PallasLabError(f"repeat must be a positive integer, not {repeat!r}.")
    donated = _flat_positions(args, (donate,) if isinstance(donate, int) else donate)
    if donated and repeat > 1:
        raise PallasLabError(
            "A donated argument is gone after one call, so donate cannot go with repeat."
        )
    settings, attached = Options.of(options), _attached(target)
    traced = trace(fn, args, attached or topology)
    for name, argument in zip(traced.arg_names, traced.args, strict=True):
        if isinstance(argument, jax.ShapeDtypeStruct):
            raise PallasLabError(
                f"Argument {name} is only a shape. Pass its values, or use lab.estimate."
            )
    if attached is None and target != "cpu":
        return execute(traced, settings)

    can_check = check and traced.topology.generation.is_modelled
    checked = _check_protocol(traced, settings) if can_check else _unchecked(traced)
    key = "executable", target == "cpu", donated, settings
    if key not in traced.derived:
        if attached is not None:
            traced.derived[key] = _compile(traced, attached._real_devices, donated)
        else:
            with intercepted(traced.topology, lambda call: execute(call, settings).outputs):
                traced.derived[key] = _compile(traced, _cpu_devices(traced), donated)
    outputs, samples = _on_devices(traced, traced.derived[key], repeat, profile)
    where = "cpu" if attached is None else "tpu"
    return Run(
        traced.name,
        where,
        traced.topology.name,
        outputs,
        checked.findings,
        checked.trace,
        finished=checked._finished,
        samples_seconds=samples,
    )
