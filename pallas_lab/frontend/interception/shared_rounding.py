"""Makes kernels and the code around them round alike, in programs that stand in for a TPU's.

A chip sums one MXU's depth at a time, in kernels and outside them alike, so a test can hold a tiled
matmul very close to `jnp.dot`. The CPU sums the whole depth in one go, and rounds differently. A
chip also has one `exp` and one matmul, where NumPy's and XLA's differ in the last bit.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from pallas_lab.frontend.jaxprs import map_equations
from pallas_lab.frontend.private_jax import jax_core, mlir, tpu_info
from pallas_lab.program.ir import Program

_MOST_PASSES = 16  # Each is compiled by itself.
_APPROXIMATED = "exp", "exp2", "expm1", "log", "log1p", "tanh", "logistic", "sin", "cos", "rsqrt"
_FLOATS = jnp.float32, jnp.bfloat16

_in_passes_p = jax_core.Primitive("dot_general_in_passes")


def _widened(x: Any) -> Any:
    """XLA may skip a rounding to bfloat16 that is undone at once. The MXU cannot."""
    wide = x.astype(jnp.float32)
    return lax.reduce_precision(wide, 8, 7) if x.dtype == jnp.bfloat16 else wide


def _dot(a: Any, b: Any, *, dimensions: Any, depth: int, dtype: Any) -> Any:
    ((sum_a,), (sum_b,)), _ = dimensions
    passes = a.shape[sum_a] // depth
    parts = [jnp.split(_widened(x), passes, n) for x, n in ((a, sum_a), (b, sum_b))]
    products = (lax.dot_general(x, y, dimensions) for x, y in zip(*parts, strict=True))
    return functools.reduce(operator.add, products).astype(dtype)


mlir.register_lowering(_in_passes_p, mlir.lower_fun(_dot, multiple_results=False))


def _takes_passes(params: Any, values: Sequence[Any], depth: int) -> bool:
    """`values` describe the operands and the result."""
    sizes = [values[0].shape[n] for n in params["dimension_numbers"][0][0]]
    return (
        not isinstance(params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset)
        and all(value.dtype in _FLOATS for value in values)
        and sizes in ([depth * n] for n in range(2, _MOST_PASSES + 1))
    )


def _rewritten(equation: Any, depth: int) -> Any:
    if equation.primitive is not lax.dot_general_p:
        return equation
    avals = [var.aval for var in (*equation.invars, *equation.outvars)]
    if not _takes_passes(equation.params, avals, depth) or any(any(a.sharding.spec) for a in avals):
        return equation
    dimensions = equation.params["dimension_numbers"]
    params = {"dimensions": dimensions, "depth": depth, "dtype": avals[-1].dtype}
    return equation.replace(primitive=_in_passes_p, params=params)


def in_passes(jaxpr: Any) -> Any:
    """For the part of a program that XLA runs."""
    depth = tpu_info.get_tpu_info().mxu_column_size
    return map_equations(jaxpr, lambda equation: _rewritten(equation, depth))


def _compute(*operands: Any, **params: Any) -> list[Any]:
    return [_dot(*operands, **params)]


def round_alike(program: Program) -> None:
    """For the part that the simulator runs."""
    depth = tpu_info.get_tpu_info().mxu_column_size
    for op in program.main.walk():
        if op.name in (*_APPROXIMATED, "dot_general"):
            op.params = op.params | {"needs_xla": True}
        if op.name == "dot_general" and _takes_passes(op.params, [*op.inputs, *op.outputs], depth):
            dimensions, dtype = op.params["dimension_numbers"], op.outputs[0].dtype
            op.compute = functools.partial(
                _compute, dimensions=dimensions, depth=depth, dtype=dtype
            )
            op.identity = op.identity, depth
