"""The general path for ref views: strides, gathers, masks, reshapes and bitcasts."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from pallas_lab.program.ir import Var, bits
from pallas_lab.record import regions
from pallas_lab.record.faults import StopError, stop
from pallas_lab.record.regions import Region
from pallas_lab.simulator.buffers import Buffer, Semaphore
from pallas_lab.simulator.core import Core
from pallas_lab.simulator.strides import Strided

Steps = tuple[tuple[str, Any], ...]
_MOST_ELEMENTS = 1 << 27
_REMEMBERED_MASK_ELEMENTS = 1 << 10


class Address(NamedTuple):
    """Where a view's elements lie.

    Attributes:
      slices: The NumPy index of the plain slice that the view begins with.
      pieces: None if that is the whole view. Else, for each element, the numbers of its pieces
        within the slice, low bits first, or -1 where there is padding.
      piece_bits: The narrowest type that the view passes through.
      strided: Replaces `slices` and `pieces` if the elements lie at regular steps.
      kept: With `strided`, the box of the view that a mask has left.
      is_whole: It holds every bit of each element that it touches.
    """

    slices: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: Any
    region: Region
    pieces: np.ndarray | None = None
    piece_bits: int = 0
    strided: Strided | None = None
    is_whole: bool = True
    kept: tuple[slice, ...] | None = None


class OutsideError(Exception):
    """An index is out of bounds; the arguments are the whole index and the shape that it met."""


def _gathers(dims: tuple[Any, ...]) -> bool:
    return np.ndarray in map(type, dims)


def _checked(dims: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[Any, ...]:
    index: list[Any] = []
    for dim, extent in zip(dims, shape, strict=False):
        if isinstance(dim, tuple):
            start, size, stride = dim
            low, high = (start, start + (size - 1) * stride) if size else (0, -1)
            index.append(slice(low, high + 1, stride))
        else:
            size, (low, high) = 1, (dim.min(), dim.max()) if _gathers((dim,)) else (dim, dim)
            index.append(dim)
        if size < 0 or low < 0 or high >= extent:
            raise OutsideError(dims, shape)
    return tuple(index)


def _leading_slice(shape: tuple[int, ...], steps: Steps) -> tuple[list[Any], Steps]:
    dims: list[Any] = [range(size) for size in shape]
    while steps and steps[0][0] == "index":
        if _gathers(steps[0][1]):
            break
        open_axes = [axis for axis, dim in enumerate(dims) if isinstance(dim, range)]
        index = _checked(steps[0][1], tuple(len(dims[axis]) for axis in open_axes))
        for axis, part in zip(open_axes, index, strict=False):
            dims[axis] = dims[axis][part]
        steps = steps[1:]
    return dims, steps


@functools.lru_cache(maxsize=4)
def _numbers(shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def _recast(pieces: np.ndarray, count: int) -> np.ndarray:
    """Regroups pieces into elements of `count`. Neighbouring rows share a word."""
    axis = max(pieces.ndim - 3, 0)
    rows = np.moveaxis(pieces, axis, -2)
    return np.moveaxis(rows.reshape(*rows.shape[:-2], -1, count), -2, axis)


def _follow(pieces: np.ndarray, steps: Steps, piece_bits: int) -> np.ndarray:
    for kind, argument in steps:
        if kind == "index":
            pieces = pieces[_checked(argument, pieces.shape[:-1])]
        elif kind == "reshape":
            pieces = pieces.reshape(*argument, pieces.shape[-1])
        elif kind == "transpose":
            pieces = pieces.transpose(*argument, len(argument))
        elif kind == "bitcast":
            pieces = _recast(pieces, bits(argument) // piece_bits)
        else:
            extra = [(0, new - old) for new, old in zip(argument, pieces.shape, strict=False)]
            pieces = np.pad(pieces, [*extra, (0, 0)], constant_values=-1)
    return pieces


def _region(var: Var, index: tuple[Any, ...], within: np.ndarray) -> Region:
    """The region of the elements at these flat positions of the slice `index`."""
    sizes = [len(range(d.start, d.stop, d.step)) for d in index if isinstance(d, slice)]
    axes = iter(np.unravel_index(within, sizes) if sizes else ())
    flat = np.zeros(within.shape, np.int64)
    for dim, extent in zip(index, var.shape, strict=True):
        flat = flat * extent + (
            dim.start + dim.step * next(axes) if isinstance(dim, slice) else dim
        )
    return regions.of_runs(flat, 1, var.shape)


def _strided(var: Var, index: tuple[Any, ...], steps: Steps) -> Strided | None:
    view: Strided | None = Strided.whole(var.shape).indexed(index)
    for kind, argument in steps:
        if view is None:
            break
        if kind == "index" and not _gathers(argument):
            view = view.indexed(_checked(argument, view.shape))
        elif kind == "reshape":
            view = view.reshaped(argument)
        elif kind == "transpose":
            view = view.transposed(argument)
        elif kind == "bitcast" and bits(argument) >= bits(var.dtype) >= 8:
            view = view.widened(bits(argument) // bits(var.dtype))
        else:
            view = None
    return view


def _filled_box(mask: np.ndarray) -> tuple[slice, ...] | None:
    """The box that a mask fills, as a mask of rows or columns does."""
    box = []
    for axis in range(mask.ndim):
        used = np.flatnonzero(mask.any(tuple(n for n in range(mask.ndim) if n != axis)))
        box.append(slice(int(used[0]), int(used[-1]) + 1) if used.size else slice(0, 0))
    return tuple(box) if box and mask[tuple(box)].all() else None


def _address(var: Var, steps: Steps, mask: Any = None, plain: bool = False) -> Address:
    dims, steps = _leading_slice(var.shape, steps)
    index = tuple(slice(d.start, d.stop, d.step) if isinstance(d, range) else d for d in dims)
    shape = tuple(len(dim) for dim in dims if isinstance(dim, range))
    strided = any(isinstance(dim, range) and dim.step != 1 for dim in dims)
    if not steps and not strided and mask is None:
        box = [n for d in dims for n in ((d.start, d.stop) if isinstance(d, range) else (d, d + 1))]
        return Address(index, shape, var.dtype, tuple(box))
    dtypes = [var.dtype, *(argument for kind, argument in steps if kind == "bitcast")]
    if not plain and (view := _strided(var, index, steps)):
        kept = None if mask is None else _filled_box(np.broadcast_to(mask, view.shape))
        if mask is None or kept is not None:
            part = view.indexed(kept or ())
            region = part.region(var.shape)
            return Address(index, view.shape, dtypes[-1], region, strided=part, kept=kept)
    piece_bits = min(map(bits, dtypes)) if var.dtype is not None else 8
    count = bits(var.dtype) // piece_bits if var.dtype is not None else 1
    if math.prod(shape) * count > _MOST_ELEMENTS:
        raise MemoryError
    pieces = _follow(_numbers((*shape, count)), steps, piece_bits)
    if mask is not None:
        pieces = np.where(np.broadcast_to(mask, pieces.shape[:-1])[..., None], pieces, -1)
    live = pieces[pieces >= 0]
    is_whole = count == 1 or np.unique(live).size == count * np.unique(live // count).size
    region = _region(var, index, live // count)
    return Address(index, pieces.shape[:-1], dtypes[-1], region, pieces, piece_bits, None, is_whole)


_remembered = functools.lru_cache(maxsize=1024)(_address)


@functools.lru_cache(maxsize=64)
def _remembered_masked(var: Var, steps: Steps, shape: tuple[int, ...], mask: bytes) -> Address:
    return _address(var, steps, np.frombuffer(mask, bool).reshape(shape))


def address(var: Var, site: int, steps: Steps, mask: Any = None, plain: bool = False) -> Address:
    """Stops the core if the view is not inside the buffer."""
    gathers = any(_gathers(dims) for kind, dims in steps if kind == "index")
    if mask is not None and np.count_nonzero(mask) == mask.size:
        mask = None
    try:
        if gathers or plain or (mask is not None and mask.size > _REMEMBERED_MASK_ELEMENTS):
            return _address(var, steps, mask, plain)
        if mask is None:
            return _remembered(var, steps)
        return _remembered_masked(var, steps, mask.shape, mask.astype(bool).tobytes())
    except OutsideError as error:
        raise _out_of_bounds(var, site, *error.args) from None
    except MemoryError:
        message = (
            f"a strided, reshaped or bitcast view of {var.name} has over {_MOST_ELEMENTS:,} "
            "elements"
        )
        raise stop("unsupported", site, message, "Slice the ref before you transform it.") from None


def _out_of_bounds(var: Var, site: int, dims: tuple[Any, ...], shape: tuple[int, ...]) -> StopError:
    def text(dim: Any, extent: int) -> str:
        if isinstance(dim, tuple):
            start, size, stride = dim
            plain = ":" if (start, size) == (0, extent) else f"{start}:{start + size * stride}"
            return plain if stride == 1 else f"{plain}:{stride}"
        return f"{np.min(dim)}..{np.max(dim)}" if np.ndim(dim) else str(dim)

    index = ", ".join(map(text, dims, shape))
    while index.endswith(", :"):
        index = index.removesuffix(", :")
    seen = f"{var.name}, whose" if shape == var.shape else f"a view of {var.name}, whose"
    hint = (
        "Run-time indices are neither clamped nor wrapped, and negative ones do not count from "
        "the end."
    )
    return stop(
        "out-of-bounds", site, f"index [{index}] is outside {seen} shape is {list(shape)}", hint
    )


def _raw(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.dtype.itemsize}")


class Window:
    """A view of one buffer's data."""

    def __init__(self, buffer: Buffer, place: Address) -> None:
        self.buffer, self._place, self.is_whole = buffer, place, place.is_whole
        self.region, self.shape, self.dtype = place.region, place.shape, place.dtype

    def peek(self) -> np.ndarray:
        return self.read()

    def put(self, values: np.ndarray) -> None:
        self.write(values.reshape(self.shape))
        if self.is_whole:
            self.buffer.cover(self.region)

    def add(self, values: np.ndarray) -> None:
        self.put(self.read() + values.reshape(self.shape))

    def as_strided(self) -> Strided | None:
        place = self._place
        if place.strided is None and place.pieces is None:
            return Strided.whole(self.buffer.var.shape).indexed(place.slices)
        return place.strided if place.kept is None else None

    def _locate(self, part: np.ndarray, pieces: np.ndarray) -> tuple[Any, Any]:
        count = bits(part.dtype) // self._place.piece_bits
        elements = np.unravel_index(pieces // count, part.shape) if part.ndim else ()
        return elements, (pieces % count * self._place.piece_bits).astype(np.uint64)

    def read(self, other: Any = 0) -> np.ndarray:
        """`other` fills the elements that are masked out."""
        place = self._place
        if place.strided is not None:
            values = place.strided.read(self.buffer.data, place.dtype)
            if place.kept is None:
                return values
            filled = np.broadcast_to(other, place.shape).astype(place.dtype)
            filled[place.kept] = values
            return filled
        part = self.buffer.data[(*place.slices, ...)]
        if place.pieces is None:
            return part.copy()
        elements, shifts = self._locate(part, np.maximum(place.pieces, 0))
        pieces = _raw(part)[elements] >> shifts & np.uint64((1 << place.piece_bits) - 1)
        weights = np.arange(pieces.shape[-1], dtype=np.uint64) * np.uint64(place.piece_bits)
        words = np.asarray((pieces << weights).sum(-1)).astype(f"u{place.dtype.itemsize}")
        return np.where(
            place.pieces[..., 0] >= 0,
            words.view(place.dtype),
            np.asarray(other).astype(place.dtype),
        )

    def write(self, value: Any) -> None:
        place = self._place
        if place.strided is not None:
            words = np.broadcast_to(value, place.shape).astype(place.dtype, copy=False)
            place.strided.write(self.buffer.data, words[place.kept or ...])
            return
        part = self.buffer.data[(*place.slices, ...)]
        if place.pieces is None:
            part[...] = value
            return
        words = _raw(np.broadcast_to(value, place.shape).astype(place.dtype)).astype(np.uint64)
        kept, raw = place.pieces[..., 0] >= 0, _raw(part)
        ones = np.uint64((1 << place.piece_bits) - 1)
        for n in range(place.pieces.shape[-1]):
            elements, shifts = self._locate(part, place.pieces[..., n][kept])
            new = words[kept] >> np.uint64(n * place.piece_bits) & ones
            for shift in np.unique(shifts):  # Pieces of one element must not overwrite each other.
                chosen = shifts == shift
                where = tuple(axis[chosen] for axis in elements)
                raw[where] = raw[where] & ~(ones << shift) | new[chosen] << shift


def window(core: Core, site: int, buffer: Buffer, steps: Steps, mask: Any = None) -> Window:
    return Window(buffer, address(buffer.var, site, steps, mask, core.world.mode.plain))


def semaphore_at(site: int, buffer: Buffer, steps: Steps) -> Semaphore:
    place, shape = address(buffer.var, site, steps), buffer.var.shape
    if math.prod(place.shape) != 1:
        message = f"{math.prod(place.shape)} semaphores of {buffer.var.name} are used as one"
        raise stop("unsupported", site, message, "Pick one with .at[...].")
    starts = regions.bounds(place.region)[::2]
    return buffer.semaphores[int(np.ravel_multi_index(starts, shape)) if starts else 0]
