"""Runs of array operations, compiled by XLA for the CPU."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cachetools
import jax
import numpy as np

from pallas_lab.frontend.tracing.content import settings
from pallas_lab.primitives import mxu, vectors
from pallas_lab.primitives.faults import Fault
from pallas_lab.program.ir import Op, Var

_compiled = cachetools.LRUCache[Hashable, Callable[..., Any]](512)
_changing = threading.Lock()


def _is_inlined(var: Var) -> bool:
    return var.value is not None and not var.shape


class Fused:
    """Compiled when first run. Equal blocks share one executable, across edits of a kernel."""

    def __init__(self, ops: Sequence[Op], outputs: Sequence[Var], matmul_precision: str) -> None:
        self._ops, self._outputs, self._precision = ops, outputs, matmul_precision
        made = {var for op in ops for var in op.outputs}
        used = dict.fromkeys(var for op in ops for var in op.inputs)
        self.inputs = [var for var in used if var not in made and not _is_inlined(var)]
        self._executable: Callable[..., Any] | None = None

    def run(self, site: int, *values: Any) -> list[np.ndarray]:
        if self._executable is None:
            self._executable = self._compile(site)
        return [np.asarray(result) for result in self._executable(*values)]

    def _key(self) -> Hashable:
        order = {var: n for n, var in enumerate(self.inputs)}
        parts: list[Hashable] = [
            self._precision,
            settings(),
            *((v.shape, v.dtype) for v in self.inputs),
        ]
        for op in self._ops:
            operands = (
                (v.dtype, v.value.tobytes()) if _is_inlined(v) else order[v] for v in op.inputs
            )
            parts.append((op.identity, *operands))
            order |= {var: len(order) + n for n, var in enumerate(op.outputs)}
        return (*parts, *(order[var] for var in self._outputs))

    def _evaluate(self, *values: Any) -> list[Any]:
        known = dict(zip(self.inputs, values, strict=True))
        for op in self._ops:
            operands = [known.get(var, var.value) for var in op.inputs]
            assert op.compute is not None
            if op.name in vectors.RULES:
                results = [vectors.RULES[op.name](op, *operands)]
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
                lowered = jax.jit(lambda *values: self._evaluate(*values)).lower(*types)
            except NotImplementedError as error:
                raise self._refusal(site, error) from None
            # Excess precision would let XLA skip the roundings that the kernel asks for.
            executable = lowered.compile({"xla_allow_excess_precision": False})
            with _changing:
                _compiled[key] = executable
        return executable

    def _refusal(self, site: int, error: Exception) -> Fault:
        named = [op for op in self._ops if f"'{op.name}'" in str(error)]
        what = f"the primitive {named[0].name}" if named else str(error).partition("\n")[0]
        hint = "lab.register_primitive teaches the simulator a primitive of your own."
        frames = named[0].frames if named else None
        return Fault("unsupported", site, f"the simulator cannot run {what}", hint, frames)
