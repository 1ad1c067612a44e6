"""From a traced function to code and arguments that the simulator can run."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from pallas_lab.dispatch.free_memory import free_bytes
from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.conversion.converter import is_key, plain_value
from pallas_lab.frontend.conversion.to_program import convert
from pallas_lab.frontend.tracing.tracer import Traced, no_mesh
from pallas_lab.linter.rules import quick_errors
from pallas_lab.primitives import custom
from pallas_lab.primitives.generation import generate
from pallas_lab.program.ir import Block, Program, Var
from pallas_lab.results.finding import Finding
from pallas_lab.simulator.code import ProgramCode
from pallas_lab.simulator.conditions import Mode
from pallas_lab.simulator.python_tuning import has_only_small_matmuls
from pallas_lab.text import size_text
from pallas_lab.timing.work import Costs, site_costs
from pallas_lab.topology import Topology

BORROWED_BYTES = 1 << 28
"""A NumPy argument of this size is not copied, so the author can still change it."""
_UNGUARDED_BYTES = 1 << 27  # Less than JAX itself takes.


@dataclasses.dataclass(frozen=True)
class Prepared:
    """Attributes:
    peak_bytes: Roughly the memory that a run needs.
    lint_warnings: What the compiler would reject, as far as that needs no lowering.
    """

    code: ProgramCode
    peak_bytes: int
    lint_warnings: list[Finding]
    topology: Topology

    @functools.cached_property
    def costs(self) -> Costs:
        """The nanoseconds before each site's event, from counts of operations."""
        return site_costs(self.code.sites, self.topology)

    @functools.cached_property
    def has_small_matmuls(self) -> bool:
        return has_only_small_matmuls(self.code.program.main)


def _size_bytes(variables: Iterable[Var], code: ProgramCode) -> int:
    arrays = [var for var in variables if var.shape and var.dtype and code.wants(var)]
    return sum([math.prod(var.shape) * var.dtype.itemsize for var in arrays])


def _peak_bytes(block: Block, code: ProgramCode) -> int:
    peak = 0
    for op in block.ops:
        own = _size_bytes(op.outputs, code)
        if op.name == "kernel":
            own += _size_bytes(op.params["kernel"].refs, code)
        if op.blocks:
            is_spread = op.name == "shard_map" and not op.params["nested"]
            copies = len(op.params["layout"].devices) if is_spread else 1
            own += copies * max(_peak_bytes(inner, code) for inner in op.blocks)
        peak = max(peak, own)
    return peak


def as_warnings(rejections: list[Finding]) -> list[Finding]:
    """A kernel that the compiler would reject can still be simulated, and its run be `ok`."""
    return [dataclasses.replace(finding, severity="warning") for finding in rejections]


def print_if_asked(traced: Traced) -> None:
    """A kernel with `debug=True` prints its jaxpr and its Mosaic module when it is lowered."""
    if any(kernel.debug for kernel in program_of(traced).kernels()):
        from pallas_lab.frontend.export.exporter import lower
        from pallas_lab.frontend.interception.intercept import not_intercepted

        with not_intercepted():
            lower(traced)


def program_of(traced: Traced) -> Program:
    key = "simulated program", frozenset(custom.REGISTERED)
    if key not in traced.derived:
        program = convert(traced)
        custom.adopt(program.main)
        traced.derived[key] = program
    return traced.derived[key]


def prepare(traced: Traced, mode: Mode) -> Prepared:
    """Refuses a run that would not fit in memory."""
    key = "prepared", mode, program_of(traced)
    if key not in traced.derived:
        code = generate(program_of(traced), mode)
        rejections = quick_errors(code.program, traced.topology, traced.compiler_options)
        main = code.program.main
        peak_bytes = _peak_bytes(main, code) + 2 * _size_bytes(main.inputs, code)
        traced.derived[key] = Prepared(code, peak_bytes, as_warnings(rejections), traced.topology)
    prepared = traced.derived[key]
    if prepared.peak_bytes > _UNGUARDED_BYTES and prepared.peak_bytes > (free := free_bytes()):
        raise PallasLabError(
            f"Simulating {traced.name} needs about {size_text(prepared.peak_bytes)} of memory, and "
            f"{size_text(free)} is free. Use smaller shapes, or lab.estimate, which needs no "
            "values."
        )
    return prepared


def snapshot(traced: Traced, prepared: Prepared) -> list[Any]:
    """Each argument whose value is needed, read-only, and None for the rest."""
    code = prepared.code
    values: list[Any] = []
    for argument, var in zip(traced.args, code.program.main.inputs, strict=True):
        if not code.wants(var):
            values.append(None)
            continue
        if isinstance(argument, jax.ShapeDtypeStruct):
            if code.mode.arithmetic:
                raise PallasLabError(
                    f"Argument {var.name} is only a shape. Pass its values, or use lab.estimate."
                )
            raise PallasLabError(
                f"Argument {var.name} steers the kernel (an index, a branch or a loop bound "
                "depends on it), so pass its values, not a ShapeDtypeStruct."
            )
        if isinstance(argument, jax.Array) and not argument.is_fully_addressable:
            raise PallasLabError(
                f"Argument {var.name} spans hosts, so its values are not here. Gather it first."
            )
        value = plain_value(argument)
        must_copy = not isinstance(argument, jax.Array) and value.nbytes < BORROWED_BYTES
        values.append(np.array(value, var.dtype, copy=must_copy or None, order="C").view())
        values[-1].flags.writeable = False
    return values


def results(traced: Traced, flat: list[Any] | None) -> Any:
    """The function's result as a pytree of arrays that the caller may change."""
    if flat is None:
        return None
    leaves: list[Any] = []
    for value, aval in zip(flat, traced.closed_jaxpr.out_avals, strict=True):
        if value is None:
            leaves.append(None)
        elif is_key(aval.dtype):
            with no_mesh():
                leaves.append(jax.random.wrap_key_data(value, impl=aval.dtype._impl))
        else:
            is_fresh = (
                isinstance(value, np.ndarray) and value.flags.owndata and value.flags.writeable
            )
            is_fresh = is_fresh and not any(value is leaf for leaf in leaves)
            leaves.append(np.array(value, aval.dtype, copy=None if is_fresh else True))
    return traced.out_tree.unflatten(leaves)
