"""Runs of array operations, compiled by XLA for the CPU."""

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cachetools
import jax
import numpy as np

from pallas_lab.frontend.tracing.content import settings
from pallas_lab.frontend.tracing.editions import fresh_caches
from pallas_lab.frontend.tracing.tracer import own_cpu
from pallas_lab.primitives import arrays, mxu, vectors
from pallas_lab.program.ir import Op, Var
from pallas_lab.record.faults import Fault, StopError
from pallas_lab.simulator.background import Later
from pallas_lab.simulator.conditions import Mode
from pallas_lab.simulator.core import Core

_compiled = cachetools.LRUCache[Hashable, Callable[..., Any]](512)
_changing = threading.Lock()


# A fused XLA block repays its compilation past this many elements in one call, or in all its calls.
_NUMPY_ELEMENTS, _NUMPY_ELEMENTS_IN_ALL = 1 << 22, 1 << 28
# Compiling a block of its own costs about as much as compiling this many more operations.
_OPS_PER_COMPILATION = 16
_UNROLLED_OPS = 128
_PASSED = tuple(np.dtype(name) for name in ("float32", "int32", "uint32", "bfloat16"))
_SMALL_ELEMENTS = 1 << 16
_COMPILER_OPTIONS: dict[str, Any] = {
    "xla_allow_excess_precision": False,  # It would skip roundings that the kernel asks for.
    "xla_cpu_prefer_vector_width": 512,  # Where the processor has it; the default is 256.
}


def _is_unrolled(ops: list[Op], others: list[Op], elements: int) -> bool:
    """Whether this is a long run of small operations, which XLA would take seconds to compile.

    NumPy then computes what it can, and the `others` share a few executables of one operation.
    """
    if len(ops) < _UNROLLED_OPS or elements > len(ops) * _SMALL_ELEMENTS:
        return False
    distinct = {(op.identity, *((v.shape, v.dtype) for v in op.inputs)) for op in others}
    return len(distinct) * _OPS_PER_COMPILATION <= len(ops)


def _is_heavy(ops: list[Op], elements: int, repeats: int) -> bool:
    dots = (op for op in ops if op.name == "dot_general")
    passed = elements + sum(math.prod(v.shape) for op in dots for v in (*op.inputs, *op.outputs))
    repays = passed >= _SMALL_ELEMENTS and passed * repeats >= _NUMPY_ELEMENTS_IN_ALL
    return repays or elements > _NUMPY_ELEMENTS


def plan(ops: list[Op], mode: Mode, repeats: int) -> Sequence[Op | list[Op]]:
    """Each operation that NumPy computes, and each list that XLA compiles as one block."""
    if mode.plain:
        return [[op] for op in ops]
    made = (var for op in ops for var in op.outputs if op.name != "dot_general")
    elements = sum(math.prod(var.shape) for var in made)
    others = [op for op in ops if not arrays.covers(op, mode.matmul_precision)]
    if (others or _is_heavy(ops, elements, repeats)) and not _is_unrolled(ops, others, elements):
        return [ops]
    alone = {*others, *(op for op in ops if "needs_xla" in op.params)}
    return [[op] if op in alone else op for op in ops]


def reshaping(value: Var, result: Var) -> Op:
    def compute(x: Any) -> list[Any]:
        return [x.reshape(result.shape)]

    return Op("reshape", [value], [result], compute=compute, identity=("reshape", result.shape))


def _is_constant(var: Var) -> bool:
    return var.value is not None and not var.shape


def _is_inlined(var: Var, op: Op) -> bool:
    """Whether a constant is worth a compilation of its own, for what XLA then simplifies."""
    divides = op.name in ("div", "rem") and var is op.inputs[1] and var.dtype.kind in "iu"
    return divides or var.dtype not in _PASSED or var.value in (0, 1, -1)


class Fused:
    """Compiled when first run. Blocks that differ only in constants share one executable.

    One that is `in_background` uses a single thread, since others run beside it.
    """

    def __init__(
        self,
        ops: Sequence[Op],
        outputs: Sequence[Var],
        matmul_precision: str,
        in_background: bool = False,
    ) -> None:
        self._in_background = in_background
        self._ops, self._outputs, self._precision = ops, outputs, matmul_precision
        made = {var for op in ops for var in op.outputs}
        used = dict.fromkeys(var for op in ops for var in op.inputs)
        self.inputs = [var for var in used if var not in made and not _is_constant(var)]
        # The constants of each type are passed as one array. This is each use's place in them.
        self._passed: dict[tuple[Op, int], int] = {}
        tables: dict[Any, list[Any]] = {}
        for op in ops:
            for n, var in enumerate(op.inputs):
                if _is_constant(var) and not _is_inlined(var, op):
                    table = tables.setdefault(var.dtype, [])
                    self._passed[op, n] = len(table)
                    table.append(var.value)
        self._tables = [np.array(table, dtype) for dtype, table in tables.items()]
        self._executable: Callable[..., Any] | None = None
        passing = (*self.inputs, *outputs)
        self._size_bytes = sum(math.prod(var.shape) * var.dtype.itemsize for var in passing)

    def run(self, site: int, *values: Any) -> list[np.ndarray]:
        if self._executable is None:
            self._executable = self._compile(site)
        return [np.asarray(result) for result in self._executable(self._tables, *values)]

    def start(self, core: Core, site: int, *values: Any) -> Sequence[np.ndarray | Later]:
        if (background := core.world.background) is None:
            return self.run(site, *values)
        if self._executable is None:
            self._executable = self._compile(site)
        return background.start(self.run, (site, *values), len(self._outputs), self._size_bytes)

    def _key(self) -> Hashable:
        order = {var: n for n, var in enumerate(self.inputs)}
        parts: list[Hashable] = [
            self._precision,
            self._in_background,
            settings(),
            *((v.shape, v.dtype) for v in self.inputs),
        ]
        for op in self._ops:
            operands = (
                (v.dtype, (op, n) in self._passed or v.value.tobytes())
                if _is_constant(v)
                else order[v]
                for n, v in enumerate(op.inputs)
            )
            parts.append((op.identity, *operands))
            order |= {var: len(order) + n for n, var in enumerate(op.outputs)}
        return (*parts, *(order[var] for var in self._outputs))

    def _evaluate(self, tables: list[Any], *values: Any) -> list[Any]:
        known = dict(zip(self.inputs, values, strict=True))
        table = {array.dtype: array for array in tables}
        for op in self._ops:
            operands = [
                table[var.dtype][self._passed[op, n]]
                if (op, n) in self._passed
                else known.get(var, var.value)
                for n, var in enumerate(op.inputs)
            ]
            assert op.compute is not None
            if op.name in vectors.RULES:
                results = jax.tree.leaves(vectors.RULES[op.name](op, *operands))
            elif op.name == "dot_general":
                results = [mxu.dot(op, *operands, rounded=self._precision == "tpu")]
            else:
                results = op.compute(*operands)
            known.update(zip(op.outputs, results, strict=True))
        return [known[var] for var in self._outputs]

    def _compile(self, site: int) -> Callable[..., Any]:
        key = self._key()
        with _changing:
            executable = _compiled.get(key)
        if executable is None:
            types = [jax.ShapeDtypeStruct(var.shape, var.dtype) for var in self.inputs]
            try:
                # The author may have edited the rules of a primitive since JAX last asked them.
                with jax.default_device(own_cpu(one_thread=self._in_background)), fresh_caches():
                    evaluate = jax.jit(lambda *values: self._evaluate(*values))
                    lowered = evaluate.lower(self._tables, *types)
            except NotImplementedError as error:
                raise self._refusal(site, error) from None
            executable = lowered.compile(_COMPILER_OPTIONS)
            with _changing:
                _compiled[key] = executable
        return executable

    def _refusal(self, site: int, error: Exception) -> StopError:
        named = [op for op in self._ops if f"'{op.name}'" in str(error)]
        what = f"the primitive {named[0].name}" if named else str(error).partition("\n")[0]
        hint = "lab.register_primitive teaches the simulator a primitive of your own."
        frames = named[0].frames if named else None
        return StopError(
            Fault("unsupported", site, f"the simulator cannot run {what}", hint, frames)
        )
