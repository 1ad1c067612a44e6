"""Whether slices of refs, and the offsets of loads and stores, fall on tiles."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from pallas_lab.linter.divisibility import Proof, Prover
from pallas_lab.linter.hints import promise_hint, tile_rule
from pallas_lab.linter.problems import Problem, Subject, stored_bits
from pallas_lab.program.ir import Op, Var, View, Window, bits, constant
from pallas_lab.topology.tiling import LANES, SUBLANES, packing, tile_rows

_ONE = constant(1)


@dataclasses.dataclass(frozen=True)
class _Axis:
    """One axis of a ref, as the steps of a view so far have left it.

    Attributes:
      size: None if it is known only at run time.
      kind: `leading`, `rows` or `lanes`; or `flat` for the only axis of an array.
      whole: Its size in the buffer, which decides the tile.
    """

    size: int | None
    kind: str
    whole: int


def _axes(shape: Sequence[int]) -> list[_Axis]:
    kinds = ["flat"] if len(shape) == 1 else [*["leading"] * (len(shape) - 2), "rows", "lanes"]
    return [_Axis(size, kind, size) for size, kind in zip(shape, kinds, strict=False)]


def check_alignment(subject: Subject) -> Iterator[Problem]:
    prover = Prover(subject.ops)
    stored_shapes = {o.ref: o.tiling.sizes for o in subject.kernel.operands if o.tiling}
    for op in subject.ops:
        roles = {"load": ("ref",), "store": ("ref",), "dma_start": ("source", "target")}
        for role in roles.get(op.name, ()):
            view = op.views[role]
            is_tiled = view.base.space in ("vmem", "hbm") and view.base.shape
            if is_tiled and view.steps:
                is_row = len(stored_shapes.get(view.base, ())) > 1 == len(view.base.shape)
                yield from _Access(subject, prover, op, view, is_row).problems()


class _Access:
    """Follows one view step by step."""

    def __init__(self, subject: Subject, prover: Prover, op: Op, view: View, is_row: bool) -> None:
        self._subject, self._prover, self._op, self._view = subject, prover, op, view
        self._ref, self._bits = view.base, stored_bits(view.base)
        # A block that is squeezed to one axis still lies in tiles of two.
        self._axes = _axes((1, *view.base.shape))[1:] if is_row else _axes(view.base.shape)
        self._is_contiguous = True

    def problems(self) -> Iterator[Problem]:
        steps = self._view.steps
        for n, (kind, argument) in enumerate(steps, 1):
            is_vector_access = n == len(steps) and self._op.name != "dma_start"
            if kind == "index" and len(argument) == len(self._axes):
                windows = [d if isinstance(d, Window) else Window(d, _ONE) for d in argument]
                if any(window.start.shape for window in windows):
                    return  # Lowering refuses an array of indices.
                yield from self._offsets(windows) if is_vector_access else self._slice(windows)
                self._narrow(argument, windows)
            elif kind == "reshape":
                yield from self._reshape(argument)
                self._axes = _axes(argument)
            elif kind == "bitcast":
                self._recast(bits(argument))
            else:
                return

    def _narrow(self, dims: Sequence[Var | Window], windows: Sequence[Window]) -> None:
        sizes = [self._prover.value(window.size) for window in windows]
        cut = [n for n, axis in enumerate(self._axes) if sizes[n] != axis.size]
        if cut and None not in sizes and any(size != 1 for size in sizes[: cut[-1]]):
            self._is_contiguous = False
        self._axes = [
            dataclasses.replace(axis, size=size)
            for axis, size, dim in zip(self._axes, sizes, dims, strict=True)
            if isinstance(dim, Window)
        ]

    def _recast(self, new_bits: int) -> None:
        def scaled(size: int) -> int:
            return size * self._bits // new_bits

        self._axes = [
            _Axis(axis.size and scaled(axis.size), axis.kind, scaled(axis.whole))
            if axis.kind == "rows"
            else axis
            for axis in self._axes
        ]
        self._bits = new_bits

    def _problem(self, rule: str, is_certain: bool, message: str, hint: str) -> Problem:
        note = {"dma_start": "DMA"}.get(self._op.name, self._op.name)
        return Problem(rule, is_certain, message, hint, self._op.frames, note)

    def _tile(self, axis: _Axis) -> int:
        if axis.kind == "rows":
            return tile_rows(axis.whole, self._bits)
        return LANES if axis.kind == "lanes" else LANES * packing(self._bits)

    def _width(self) -> int:
        return self._axes[-1].whole

    def _unproved(self, rule: str, is_certain: bool, what: str, axis: int, tile: int) -> Problem:
        message = (
            f"the compiler cannot prove that {what} of {self._ref.name} on axis {axis} is a "
            f"multiple of {tile}"
        )
        hint = promise_hint(self._ref, self._subject.topology, axis, tile)
        return self._problem(rule, is_certain, message, hint)

    def _slice(self, windows: Sequence[Window]) -> Iterator[Problem]:
        prover = self._prover
        for n, (axis, window) in enumerate(zip(self._axes, windows, strict=True)):
            size = prover.value(window.size)
            is_whole = size is not None and size == axis.size
            if axis.kind == "leading" or is_whole or self._is_retiled(axis, window):
                continue
            tile = self._tile(axis)
            proof, part = min(
                (prover.divides(window.start, tile), 0), (prover.divides(window.size, tile), 1)
            )
            if proof == Proof.YES:
                continue
            rule = "lane-slice" if axis.kind == "lanes" else "row-slice"
            is_certain = axis.kind == "lanes" and proof == Proof.NO
            word, var = (("start", window.start), ("size", window.size))[part]
            if not prover.is_static(var):
                yield self._unproved(rule, is_certain, f"the {word} of a slice", n, tile)
                continue
            value = prover.value(var)
            given = (
                f"a {word} that may not be" if value is None else f"{word} {value}, which is not"
            )
            message = f"a slice of {self._ref.name} has {given} a multiple of {tile}, on axis {n}"
            hint = (
                f"{tile_rule(self._ref, self._subject.topology)}, and a slice of a ref takes whole "
                "tiles. Pad the array or widen the slice, or slice a leading axis instead."
            )
            yield self._problem(rule, is_certain, message, hint)

    def _is_retiled(self, axis: _Axis, window: Window) -> bool:
        """Whether libtpu is known to choose a shorter tile that suits this slice of rows."""
        if axis.kind != "rows":
            return False
        if self._bits == 32 and self._width() <= LANES:
            return True
        size, least = self._prover.value(window.size), packing(self._bits)
        return (
            size in (least, 2 * least, 4 * least)
            and self._prover.divides(window.start, min(size, SUBLANES)) == Proof.YES
        )

    def _offsets(self, windows: Sequence[Window]) -> Iterator[Problem]:
        if self._ref.space != "vmem":
            return
        yield from self._strides(windows)
        for n, (axis, window) in enumerate(zip(self._axes, windows, strict=True)):
            size = self._prover.value(window.size)
            if axis.kind == "leading" or size == axis.size or self._prover.is_static(window.start):
                continue
            if axis.kind != "rows":
                proof = self._prover.divides(window.start, LANES)
                if proof != Proof.YES:
                    yield self._unproved("lane-offset", proof == Proof.NO, "the index", n, LANES)
                    continue
            elif self._bits == 32 and (size == 1 or self._width() <= LANES):
                continue
            if self._prover.divides(window.start, tile := self._tile(axis)) != Proof.YES:
                yield self._unproved("row-offset", False, "the index", n, tile)

    def _strides(self, windows: Sequence[Window]) -> Iterator[Problem]:
        strided = [w.stride > 1 and self._prover.value(w.size) != 1 for w in windows]
        if not any(strided):
            return
        name = self._ref.name
        if strided[-1]:
            hint = "Transpose so that the stride falls on rows, or load all and mask the rest."
            yield self._problem("lane-stride", True, f"the last axis of {name} has a stride", hint)
        elif self._bits != 32 or self._width() != LANES:
            message = f"a strided access needs 32-bit data that is {LANES} wide, and {name} is not"
            hint = f"Bitcast the ref to uint32, and keep its last axis at {LANES}."
            yield self._problem("row-stride", False, message, hint)

    def _reshape(self, shape: Sequence[int]) -> Iterator[Problem]:
        old = [axis.size or 0 for axis in self._axes]
        if len(old) < 2 or len(shape) < 2 or not math.prod(old) or tuple(old) == tuple(shape):
            return
        what = f"the reshape of {self._ref.name} from {old} to {list(shape)}"
        on_lanes = old[-1] % LANES == 0 and shape[-1] % LANES == 0
        tile = tile_rows(self._axes[-2].whole, self._bits)
        may_have_tiles_of_one_row = on_lanes and self._bits == 32
        hint = (
            "Keep the last axis and whole tiles of rows, or reshape the array outside the kernel."
        )
        if not self._is_contiguous:
            message = f"{what} follows a slice that leaves gaps"
            yield self._problem("ref-reshape", True, message, "Reshape first, and then slice.")
        elif old[-1] != shape[-1]:
            if not (may_have_tiles_of_one_row and tile == 1):
                yield self._problem(
                    "ref-reshape", not on_lanes, f"{what} changes the last axis", hint
                )
        elif old[-2] != shape[-2] and (old[-2] % tile or shape[-2] % tile):
            rows = math.gcd(old[-2], shape[-2])
            if not (old[-1] == LANES and rows % packing(self._bits) == 0):
                message = f"{what} cuts through tiles of {tile} rows"
                yield self._problem("ref-reshape", False, message, hint)
