"""Integers that change their value when they are converted to a narrower type."""

import jax.numpy as jnp
import numpy as np

from pallas_lab.primitives.emitter import CHECKS, Emitter
from pallas_lab.primitives.unit import Unit
from pallas_lab.program.ir import Op, Var, bits
from pallas_lab.record.faults import Fault
from pallas_lab.simulator.core import Core

_MOVES = ("reshape", "broadcast_in_dim", "squeeze", "transpose", "slice", "concatenate")
_BITCASTS = ("bitcast", "bitcast_convert_type")
_SHIFTS = ("shift_left", "shift_right_logical", "shift_right_arithmetic")
_MAKE_BITS = (*_BITCASTS, *_SHIFTS, "or", "xor", "prng_random_bits", "random_bits of keys")


def _origin(unit: Unit, var: Var) -> Var:
    while (maker := unit.makers.get(var)) and maker.name in _MOVES and len(maker.inputs) == 1:
        var = maker.inputs[0]
    return var


def _is_bit_work(unit: Unit, op: Op) -> bool:
    """Whether the conversion packs, unpacks or follows a mask, and so is meant to drop bits."""
    value, (result,) = _origin(unit, op.inputs[0]), op.outputs
    maker = unit.makers.get(value)
    if maker and maker.name == "and":
        masks = [_origin(unit, var).value for var in maker.inputs]
        return any(
            m is not None and 0 <= np.min(m) <= np.max(m) < 2 ** bits(result.dtype) for m in masks
        )
    if maker and maker.name == "load":
        is_recast = any(kind == "bitcast" for kind, _ in maker.views["ref"].steps)
    else:
        is_recast = bool(maker and maker.name in _MAKE_BITS)
    is_split = any(user.name in _SHIFTS[1:] for user in unit.users[value])
    return is_recast or is_split or any(user.name in _BITCASTS for user in unit.users[result])


def check_range(core: Core, site: int, value: np.ndarray, dtype: np.dtype) -> None:
    low, high = int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    if value.size and not low <= int(value.min()) <= int(value.max()) <= high:
        wide = np.asarray(value, np.float64)
        first = np.argwhere((wide < low) | (wide > high))[0]
        old = np.asarray(value[tuple(first)])
        where = f" at index {first.tolist()}" if first.size else ""
        message = f"{int(old):,}{where} becomes {int(old.astype(dtype)):,} as {dtype.name}"
        hint = f"Keep the wider type, or clip to {low:,}..{high:,} first. Mask if it should wrap."
        core.report(Fault("overflow", site, message, hint, severity="warning"))


def _check(code: Emitter, op: Op) -> None:
    (value,), (result,) = op.inputs, op.outputs
    if value.dtype.kind == "f" or bits(result.dtype) >= bits(value.dtype):
        return
    are_integers = all(jnp.issubdtype(var.dtype, jnp.integer) for var in (value, result))
    if are_integers and not _is_bit_work(code.unit, op):
        operand, site = code.array(value), code.site(op, timed=False)
        code.line(code.call(check_range, "core", site, operand, code.hold(result.dtype)))


CHECKS["convert_element_type"] = _check
