"""From a ref with JAX's transforms to a view."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.experimental.pallas import tpu as pltpu

from pallas_lab.frontend.conversion.converter import Converter, UnsupportedError
from pallas_lab.frontend.conversion.value_rules import expand
from pallas_lab.frontend.private_jax import sc_core, state_types
from pallas_lab.program.ir import Block, CoreAxis, Var, View, Window, constant

_STATIC_STEPS = {
    "ReshapeTransform": ("reshape", "shape"),
    "TransposeTransform": ("transpose", "permutation"),
    "PadTransform": ("pad", "shape"),
}


class RowIds(NamedTuple):
    """The rows that an indirect DMA picks: a vector, or a view of the ref that lists them."""

    ids: Var | View
    ignored: int | None


def operand(value: Any) -> Var:
    return value if isinstance(value, Var) else constant(value)


@functools.lru_cache(maxsize=1024)
def _fixed_window(start: int, size: int, stride: int) -> Window:
    """Most axes of most views are one of a few."""
    return Window(constant(start), constant(size), stride)


def _dimension(index: Any) -> Var | Window:
    if hasattr(index, "stride"):
        if type(index.start) is type(index.size) is int:
            return _fixed_window(index.start, index.size, index.stride)
        return Window(operand(index.start), operand(index.size), index.stride)
    if isinstance(index, state_types.TransformedRef | sc_core.Indices) or getattr(
        index, "space", None
    ):
        raise UnsupportedError("a ref of indices anywhere but first in a SparseCore's DMA")
    return operand(index)


def _chain(ref: Any, transforms: Sequence[Any] = ()) -> tuple[Any, tuple[Any, ...]]:
    while isinstance(ref, state_types.TransformedRef):
        ref, transforms = ref.ref, (*ref.transforms, *transforms)
    return ref, tuple(transforms)


def _own_share(at: Converter, ref: Var, earlier: Sequence[Any]) -> tuple[Window, ...]:
    """A vector subcore's part of the last axis of shared VMEM."""
    assert at.kernel is not None
    shape = ref.shape
    for transform in earlier:
        shape = getattr(transform, "get_indexer_shape", lambda t=transform: t.shape)()
    info = pltpu.get_tpu_info().sparse_core
    size = shape[-1] // (info.num_subcores if info else 1)
    axes = at.kernel.core_axes
    subcore = next(
        var for axis, var in at.kernel.named_steps.items() if axes[axis] is CoreAxis.NUMBER
    )
    (start,) = expand(at, lambda index: index * size, [subcore])
    return (*(Window(constant(0), operand(n)) for n in shape[:-1]), Window(start, constant(size)))


def view_of(at: Converter, ref: Any, transforms: Sequence[Any] = ()) -> View:
    ref, transforms = _chain(ref, transforms)
    if not isinstance(ref, Var):
        raise UnsupportedError("pl.select_ref anywhere but in a DMA")
    steps: list[tuple[str, Any]] = []
    for n, transform in enumerate(transforms):
        kind = type(transform).__name__
        if kind == "NDIndexer":
            steps.append(("index", tuple(map(_dimension, transform.indices))))
        elif kind == "BitcastTransform":
            steps.append(("bitcast", np.dtype(transform.dtype)))
        elif kind == "SharedMemRefSliceTransform":
            steps.append(("index", _own_share(at, ref, transforms[:n])))
        elif kind in _STATIC_STEPS:
            name, field = _STATIC_STEPS[kind]
            steps.append((name, tuple(getattr(transform, field))))
        elif kind not in ("AccessAssumptionTransform", "MemorySpaceCastTransform"):
            raise UnsupportedError(f"the ref transform {kind}")
    return View(ref, tuple(steps))


def as_indirect(at: Converter, ref: Any) -> tuple[View, RowIds] | None:
    """If a DMA's end picks rows by their ids: the view with all of its rows, and the ids."""
    base, transforms = _chain(ref)
    if not transforms or not (indices := getattr(transforms[-1], "indices", None)):
        return None
    first, ignored = indices[0], None
    if isinstance(first, sc_core.Indices):
        first, ignored = first.values, first.ignored_value
    is_ref = isinstance(first, state_types.TransformedRef) or getattr(first, "space", None)
    if not is_ref and not (isinstance(first, Var) and first.shape):
        return None
    every_row = Window(constant(0), operand(transforms[-1].shape[0]))
    earlier = view_of(at, base, transforms[:-1])
    table = View(base, (*earlier.steps, ("index", (every_row, *map(_dimension, indices[1:])))))
    return table, RowIds(view_of(at, first) if is_ref else first, ignored)


def for_each_choice(
    at: Converter, refs: list[Any], add: Callable[[Converter, list[Any]], None]
) -> None:
    """Calls `add` with the refs, once in each branch that `pl.select_ref` implies."""
    for position, ref in enumerate(refs):
        choices, chain = _chain(ref)
        if isinstance(choices, tuple | list):
            blocks = [Block() for _ in choices]
            for choice, block in zip(choices, blocks, strict=True):
                chosen = state_types.TransformedRef(choice, chain[1:]) if chain[1:] else choice
                others = [*refs[:position], chosen, *refs[position + 1 :]]
                for_each_choice(dataclasses.replace(at, block=block), others, add)
            at.add("cond", [operand(chain[0].idx)], [], blocks=blocks)
            return
    add(at, refs)
