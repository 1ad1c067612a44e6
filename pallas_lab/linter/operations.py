"""Which operations on values each chip has: reshapes, types and matmul operands."""

import itertools
import operator
from collections.abc import Iterator, Sequence

from pallas_lab.linter import hints
from pallas_lab.linter.problems import Problem, Subject, stored_bits, type_text
from pallas_lab.program.ir import Op, Var, bits
from pallas_lab.topology.tiling import LANES, SUBLANES, packing

_INTEGER_ARITHMETIC = {"add", "sub", "mul", "div", "rem", "max", "min", "and", "or", "xor"}
_INTEGER_ARITHMETIC |= {"shift_left", "shift_right_logical", "shift_right_arithmetic"}
_FLOAT_FUNCTIONS = {"exp", "exp2", "log", "log1p", "tanh", "logistic", "sqrt", "rsqrt", "pow"}
_FLOAT_FUNCTIONS |= {"sin", "cos", "tan", "erf", "ceil", "floor"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_WIDEN = "Cast to a 32-bit type first, and back afterwards."


def _is_integer(var: Var) -> bool:
    return "int" in var.dtype.name


def check_operations(subject: Subject) -> Iterator[Problem]:
    has_said: set[str] = set()
    for op in subject.ops:
        values = [var for var in (*op.inputs, *op.outputs) if var.dtype and not var.space]
        if not values:
            continue
        for rule, is_certain, message, hint in _faults(op, values, subject):
            # Every later use of such a value would repeat the fault of the first.
            if rule not in has_said:
                yield Problem(rule, is_certain, message, hint, op.frames, op.name)
            if rule in ("float16", "64-bit"):
                has_said.add(rule)


Fault = tuple[str, bool, str, str]  # A rule, whether it is certain, the message and the hint.


def _faults(op: Op, values: Sequence[Var], subject: Subject) -> Iterator[Fault]:
    yield from _types(op, values)
    yield from _by_generation(op, values, subject)
    if op.name == "reshape" and op.inputs[0].shape and op.outputs[0].shape:
        yield from _reshape(op.inputs[0], op.outputs[0], subject)
    elif op.name == "dot_general":
        yield from _matmul(op.inputs[0], op.inputs[1], op.outputs[0], subject)
    elif op.name == "gather":
        yield from _gather(op, subject)


def _types(op: Op, values: Sequence[Var]) -> Iterator[Fault]:
    first, result = values[0], values[-1]
    if wide := next((var for var in values if var.shape and bits(var.dtype) == 64), None):
        yield "64-bit", True, f"TPU kernels have no {wide.dtype}", hints.WIDE_TYPES
    moves_or_computes = op.name in ("load", "mul", "add", "sub", "dot_general", *_COMPARISONS)
    if moves_or_computes and first.dtype.name == "float16":
        yield "float16", False, f"{op.name} of float16 is not supported", hints.FLOAT16
    if op.name in _INTEGER_ARITHMETIC and _is_integer(result) and bits(result.dtype) < 32:
        if not result.shape:
            message = f"scalar arithmetic is 32-bit only, and this {op.name} is of {result.dtype}"
            yield "scalar-integer", True, message, _WIDEN
        elif bits(result.dtype) < 16 and op.name in ("add", "sub", "mul"):
            message = f"vectors of {result.dtype} have no {op.name}: it takes 16 or 32 bits"
            yield "narrow-integer", op.name == "add", message, _WIDEN
    if op.name in _FLOAT_FUNCTIONS and not result.shape and bits(result.dtype) == 16:
        yield "scalar-float", False, f"scalars of {result.dtype} have no {op.name}", _WIDEN


def _by_generation(op: Op, values: Sequence[Var], subject: Subject) -> Iterator[Fault]:
    first, chip = values[0], subject.chip
    names = {var.dtype.name for var in values}
    makes_mask = op.name in _COMPARISONS or (op.name == "convert_element_type" and "bool" in names)
    what, since, hint = "", "v5e", _WIDEN
    if makes_mask and first.shape and stored_bits(first) == 8:
        what = f"a mask from {first.dtype}"
    elif op.name == "stochastic_round":
        what, hint = "stochastic rounding", "Round with astype, or use a later chip."
    elif op.name == "convert_element_type" and names & {"int2", "uint2"}:
        what, hint = "a cast of 2-bit integers", "Unpack them with shifts, or use a later chip."
    elif op.name in ("argmax", "argmin") and first.dtype.name == "bfloat16":
        what, since = f"{op.name} of bfloat16", "v6e"
    if what and subject.is_before(since):
        yield "generation", False, f"{what} needs {since} or later, not {chip}", hint
    if op.name == "matmul_acc_lhs" and subject.is_before("tpu7x"):
        message = f"the MXU's accumulators need tpu7x, not {chip}"
        yield "explicit-mxu", True, message, "Use jnp.dot, or pltpu.matmul_lhs_fifo."
    elif op.name == "matmul_lhs_fifo" and not subject.is_before("tpu7x"):
        message = f"the MXU of {chip} has accumulators in place of a FIFO"
        yield "explicit-mxu", True, message, "Use jnp.dot, or pltpu.matmul_acc_lhs."


def _merges_into(size: int, shape: Sequence[int]) -> bool:
    """Whether some of the last axes multiply to `size`."""
    return size in itertools.accumulate(reversed(shape), operator.mul)


def _reshape(old: Var, new: Var, subject: Subject) -> Iterator[Fault]:
    before, after = ([size for size in var.shape if size != 1] for var in (old, new))
    what = f"the reshape of {type_text(old)} to {list(new.shape)}"
    hint = hints.reshape_hint(old, subject.topology)
    if new.shape[-1] == 1 != old.shape[-1] and stored_bits(old) < 32 and subject.is_before("v6e"):
        message = f"{what} adds a last axis of 1 to a packed type, which needs v6e or later"
        yield "reshape", False, message, _WIDEN
    if before == after or before[-1:] == after[-1:] or not (before and after):
        return
    if before[-1] % LANES == 0 and after[-1] % LANES == 0:
        return
    is_split_or_merge = _merges_into(before[-1], after) or _merges_into(after[-1], before)
    if not is_split_or_merge:
        yield "reshape", False, f"{what} moves values across lanes", hint
    elif subject.is_before("v5e"):
        yield "reshape", False, f"{what} splits or merges lanes, which needs v5e or later", hint


def _matmul(lhs: Var, rhs: Var, result: Var, subject: Subject) -> Iterator[Fault]:
    pair, chip = f"{lhs.dtype} by {rhs.dtype}", subject.chip
    to_bfloat16 = "Cast the operands to bfloat16, with preferred_element_type=jnp.float32."
    if "float8_e4m3b11fnuz" in (lhs.dtype.name, rhs.dtype.name) and chip in ("v4", "tpu7x"):
        yield "matmul", False, f"{chip} cannot multiply {pair}", to_bfloat16
    elif _is_integer(lhs) and _is_integer(rhs):
        # tpu7x has no integer matmul, and converts the operands to floats.
        is_native = chip != "v4" and bits(lhs.dtype) == bits(rhs.dtype) in (4, 8)
        if not is_native and chip != "tpu7x":
            hint = to_bfloat16 if chip == "v4" else f"Cast both to int8. Or: {to_bfloat16}"
            yield "matmul", False, f"{chip} cannot multiply {pair}", hint
    elif _is_integer(result):
        hint = "Pass preferred_element_type=jnp.float32, and cast the result."
        yield "matmul", False, f"a matmul of {pair} cannot give {result.dtype}", hint


def _gather(op: Op, subject: Subject) -> Iterator[Fault]:
    source, axes = op.inputs[0], op.params["dimension_numbers"].start_index_map
    if len(axes) != 1 or axes[0] < len(source.shape) - 2:
        return  # Lowering refuses these.
    axis, width = axes[0], stored_bits(source)
    on_lanes = axis == len(source.shape) - 1
    most = LANES if on_lanes else SUBLANES * packing(width)
    needs_v6e = width == 16 or (width == 8 and not on_lanes)
    since = "v6e" if needs_v6e else "v4" if on_lanes else "v5e"
    what = f"a gather along axis {axis} of {type_text(source)}"
    if source.shape[axis] > most:
        hint = f"Gather from each slice of {most}, and choose between the results with jnp.where."
        yield "gather", False, f"{what} reaches beyond one register, which holds {most}", hint
    elif subject.is_before(since):
        hint = "Gather 32-bit values along the last axis."
        yield "gather", False, f"{what} needs {since} or later, not {subject.chip}", hint
