"""The `emit_pipeline` primitive, which stands for the DMAs that its lowering rule traces.

JAX's rules are called with our variables in place of MLIR's values. They hand back a jaxpr where
they would lower it.
"""

import dataclasses
import types
from collections.abc import Callable, Sequence
from typing import Any

from pallas_lab.frontend.conversion.converter import Converter, rule
from pallas_lab.frontend.patches import Patches
from pallas_lab.frontend.private_jax import jax_core, pipeline
from pallas_lab.program.ir import Var, constant

_patches = Patches[bool]()


class _Context(types.SimpleNamespace):
    """As much of Mosaic's lowering context as those rules use."""

    grid_names = kernel_type = None
    vmapped_dims: tuple[int, ...] = ()

    def replace(self, **changes: Any) -> "_Context":
        return _Context(**vars(self) | changes)


@_patches.wraps("pipeline jaxpr")
def _hand_back(_: bool, __: object, context: _Context, jaxpr: Any, *args: Any) -> Any:
    return context, jaxpr, args


@_patches.wraps("pipeline ref")
def _keep_transforms(_: bool, __: object, ref: Any, *___: Any, **____: Any) -> Any:
    return ref, None


@_patches.wraps("pipeline constant")
def _as_constant(_: bool, __: object, value: int) -> Var:
    return constant(value)


def _expand(lower: Callable[..., Any], at: Converter, equation: Any, args: list[Var]) -> list[Var]:
    assert at.kernel is not None
    given = types.SimpleNamespace(
        avals_in=[var.aval for var in equation.invars],
        block_shapes=[None] * len(args),
        lowering_context=_Context(
            user_grid_indices=tuple(at.kernel.step), grid_sizes=tuple(at.kernel.extent)
        ),
    )
    axes = [*at.axes, *at.kernel.axis_sizes.items()]
    with _patches.applied(True), equation.ctx.manager, jax_core.extend_axis_env_nd(axes):
        context, jaxpr, operands = lower(given, *args, **equation.params)
    # Until JAX 0.12, `program_id` inside a pipeline counts the pipeline's steps.
    sizes = [size for n, size in enumerate(context.grid_sizes) if n not in context.vmapped_dims]
    scope = dataclasses.replace(at.kernel, step=context.user_grid_indices, extent=sizes)
    return dataclasses.replace(at, kernel=scope).inline(jaxpr, operands)


@rule("emit_pipeline")
def _pipeline(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    return _expand(pipeline._emit_pipeline_lowering_rule, at, equation, args)


@rule("pipeline_body")
def _body(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    return _expand(pipeline._pipeline_body_lowering_rule, at, equation, args)
