"""The Python that picks out the part of a buffer which a view names."""

import dataclasses
import itertools
import math
from typing import Any

from pallas_lab.primitives.emitter import Emitter
from pallas_lab.primitives.scalars import is_literal, value_of
from pallas_lab.program.ir import Var, View, Window, bits
from pallas_lab.simulator.windows import window

Term = int | str


def _term(code: Emitter, var: Var) -> Term:
    if var.value is not None:
        return int(var.value)
    name = code.name(var)
    return value_of(name) if is_literal(name) else name


def _plus(a: Term, b: Term) -> Term:
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    return b if a == 0 else a if b == 0 else f"({a} + {b})"


def _times(a: Term, b: Term) -> Term:
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    return b if a == 1 else a if b == 1 else f"({a} * {b})"


def _product(terms: list[Term]) -> Term:
    result: Term = math.prod(term for term in terms if isinstance(term, int))
    for term in terms:
        result = _times(result, term) if isinstance(term, str) else result
    return result


@dataclasses.dataclass
class Box:
    """A view that is a plain slice of its buffer.

    Attributes:
      sizes: None for a dimension that an integer has removed.
      conditions: All hold if the view is within bounds.
    """

    starts: list[Term]
    sizes: list[Term | None]
    conditions: list[str]

    @property
    def inside(self) -> str:
        return " and ".join(self.conditions) or "True"

    def _stops(self) -> list[Term]:
        return [
            _plus(a, 1 if n is None else n) for a, n in zip(self.starts, self.sizes, strict=True)
        ]

    @property
    def region(self) -> str:
        return (
            f"({''.join(f'{a}, {b}, ' for a, b in zip(self.starts, self._stops(), strict=True))})"
        )

    def narrowed(self, start: int, stop: int) -> "Box":
        """Of a vector, these lanes."""
        starts = [
            a if n is None else _plus(a, start)
            for a, n in zip(self.starts, self.sizes, strict=True)
        ]
        return Box(starts, [n if n is None else stop - start for n in self.sizes], self.conditions)

    def _parts(self, shape: tuple[int, ...], form: str) -> list[str]:
        dims = zip(self.starts, self._stops(), self.sizes, strict=True)
        parts = [str(a) if n is None else form.format(a, b) for a, b, n in dims]
        while parts and parts[-1] == form.format(0, shape[len(parts) - 1]):
            parts.pop()
        return parts

    def index(self, shape: tuple[int, ...]) -> str:
        return ", ".join(self._parts(shape, "{}:{}")) or "..."

    def index_tuple(self, shape: tuple[int, ...]) -> str:
        """The same as a value, which picks a view even of a single element."""
        return f"({''.join(f'{part}, ' for part in self._parts(shape, 'slice({}, {})'))}...,)"

    def flat(self, shape: tuple[int, ...]) -> Term:
        position: Term = 0
        for start, size in zip(self.starts, shape, strict=True):
            position = _plus(_times(position, size), start)
        return position

    def require(self, *ascending: Term) -> None:
        if str in map(type, ascending):
            self.conditions.append(" <= ".join(map(str, ascending)))
        elif list(ascending) != sorted(ascending):
            self.conditions.append("False")


def box_of(code: Emitter, view: View, *, always: bool = False) -> Box | None:
    """None for a view that is strided, gathered, reshaped, transposed or bitcast.

    The plain mode takes the general path for every array, unless a box is `always` wanted.
    """
    if code.mode.plain and not always and view.base.space != "smem":
        return None
    box = Box([0] * len(view.base.shape), list(view.base.shape), [])
    for kind, dims in view.steps:
        if kind != "index":
            return None
        open_axes = [(axis, size) for axis, size in enumerate(box.sizes) if size is not None]
        for (axis, extent), dim in zip(open_axes, dims, strict=False):
            if isinstance(dim, Window):
                if dim.stride != 1:
                    return None
                start, size = _term(code, dim.start), _term(code, dim.size)
                box.require(0, start, _plus(start, size), extent)
                box.sizes[axis] = size
            elif dim.shape:
                return None
            else:
                start, box.sizes[axis] = _term(code, dim), None
                box.require(0, start, _plus(extent, -1))
            box.starts[axis] = _plus(box.starts[axis], start)
    return box


def _is_known(dim: Var | Window) -> bool:
    parts = (dim.start, dim.size) if isinstance(dim, Window) else (dim,)
    return all(var.value is not None and var.is_index for var in parts)


def _known(dim: Var | Window) -> Any:
    if isinstance(dim, Window):
        return dim.start.value.item(), dim.size.value.item(), dim.stride
    return dim.value.item()


def steps_of(code: Emitter, view: View) -> str:
    """The view's steps with their run-time values, for the simulator's general path."""

    def dimension(dim: Var | Window) -> str:
        if isinstance(dim, Window):
            return f"({code.name(dim.start)}, {code.name(dim.size)}, {dim.stride})"
        return code.name(dim)

    def step(kind: str, value: Any) -> str:
        if kind != "index":
            return code.hold((kind, value), kind)
        known = list(itertools.takewhile(_is_known, reversed(value)))[::-1]
        texts = [dimension(dim) for dim in value[: len(value) - len(known)]]
        # Written out, they would take most of the time that Python needs to compile a DMA.
        texts += [f"*{code.hold(tuple(map(_known, known)), 'dims')}"] if known else []
        return f"('index', ({''.join(f'{text}, ' for text in texts)}))"

    return f"({''.join(f'{step(*one)}, ' for one in view.steps)})"


def shape_of(code: Emitter, view: View) -> tuple[list[Term], Any]:
    """The shape and dtype of what a DMA or a wait sees."""
    shape: list[Any] = list(view.base.shape)
    dtype = view.base.dtype
    for kind, value in view.steps:
        if kind == "index":
            kept = [_term(code, dim.size) for dim in value if isinstance(dim, Window)]
            gathered = [size for dim in value if isinstance(dim, Var) for size in dim.shape]
            shape = [*gathered, *kept, *shape[len(value) :]]
        elif kind == "bitcast":
            axis = max(len(shape) - 2, 0)
            scaled = _times(shape[axis], bits(dtype))
            shape[axis] = (
                scaled // bits(value) if isinstance(scaled, int) else f"({scaled} // {bits(value)})"
            )
            dtype = value
        else:
            shape = [shape[axis] for axis in value] if kind == "transpose" else list(value)
    return shape, dtype


def bytes_of(code: Emitter, view: View) -> Term:
    shape, dtype = shape_of(code, view)
    total = _product([*shape, bits(dtype)])
    return total // 8 if isinstance(total, int) else f"({total} // 8)"


def window_of(
    code: Emitter, site: int, view: View, *, buffer: str | None = None, mask: str | None = None
) -> str:
    """The general path, which also reports a view that is out of bounds."""
    arguments = buffer or code.name(view.base), steps_of(code, view), *filter(None, [mask])
    return code.call(window, "core", site, *arguments)
