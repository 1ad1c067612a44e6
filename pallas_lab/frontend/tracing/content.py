"""What a traced program contains, as a key for the stages after tracing.

Whatever cannot be compared by value, such as a callback or a closed-over ref, leaves the program
with no key, and nothing is reused for it.
"""

import dataclasses
import enum
import functools
import hashlib
from collections.abc import Hashable, Mapping, Sequence
from types import CodeType
from typing import Any

import jax
import numpy as np

from pallas_lab.frontend.private_jax import is_jaxs_own, jax_core, partial_eval
from pallas_lab.frontend.tracing import ref_names, sources

_VALUES = (
    *(int, str, bytes, type(None), np.dtype, enum.Enum, type, jax.tree_util.PyTreeDef),
    *(jax.sharding.Mesh, jax.sharding.AbstractMesh, jax.sharding.Sharding, jax.P),
    jax_core.AbstractValue,
)
# Rules for differentiation and batching, which are over by the end of tracing.
_SPENT = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "policy"}
_PLACEHOLDERS = ("UnspecifiedValue", "_DynamicGridDim", "DynamicGridDim")


@functools.lru_cache(maxsize=256)
def _is_value(kind: type) -> bool:
    return issubclass(kind, _VALUES)


class _NoKeyError(Exception):
    pass


class _Key:
    """A long list of values, which is hashed once."""

    def __init__(self, values: list[Hashable]) -> None:
        self._values, self._hash = values, hash(tuple(values))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self._values == other._values


@dataclasses.dataclass(frozen=True)
class Content:
    """Attributes:
    key: Equal for programs that compute the same, under the same names, on the same lines.
    arrays: Its constants, which their owner may yet change in place.
    """

    key: Hashable
    arrays: Sequence[Any]
    digests: tuple[Hashable, ...]

    def is_intact(self) -> bool:
        return tuple(map(_digest, self.arrays)) == self.digests


def settings() -> Hashable:
    """JAX's flags as this thread sees them. Several change values after tracing."""
    return str(list(jax.config.values.values()))


def _digest(array: Any) -> Hashable:
    data = np.asarray(array)
    raw = data.tobytes()
    summary = hashlib.sha1(raw, usedforsecurity=False).digest() if data.shape else raw
    return data.dtype, data.shape, summary


class _Walk:
    def __init__(self) -> None:
        self.key: list[Any] = []
        self.arrays: list[Any] = []
        self._jaxprs: dict[int, int] = {}
        self._codes: dict[int, int] = {}

    def value(self, value: Any) -> None:
        kind: type = type(value)
        self.key.append(kind)
        if _is_value(kind):
            self.key.append(value)
        elif isinstance(value, (tuple, list)):
            self._each(value)
        elif isinstance(value, (float, complex, np.generic)):
            self.key.append(repr(value))
        elif hasattr(value, "eqns"):
            self._jaxpr(value)
        elif isinstance(value, Mapping):
            self._each([part for item in value.items() for part in item])
        elif isinstance(value, frozenset | set):
            self._each(sorted(value, key=repr))
        elif isinstance(value, np.ndarray) or _is_plain_array(value):
            self.arrays.append(value)
        elif dataclasses.is_dataclass(value):
            self._each([getattr(value, field.name) for field in dataclasses.fields(value)])
        elif type(value).__name__ == "FlatTree":
            self._each([value.tree, list(value.vals)])
        elif type(value).__module__.endswith(".flattree"):  # JAX 0.12 has a class for each node.
            self.value(vars(value))
        elif isinstance(value, partial_eval.DynamicJaxprTracer):
            # In JAX 0.12 an inner jaxpr keeps what it closed over, which it also gets as operands.
            self.key.append(value.aval)
        elif type(value).__name__ not in _PLACEHOLDERS:
            raise _NoKeyError(type(value))

    def _each(self, values: Sequence[Any]) -> None:
        self.key.append(len(values))
        for value in values:
            self.value(value)

    def _place(self, calls: Sequence[tuple[CodeType, int]]) -> None:
        """Code holds the lines and the names that findings and the debugger show."""
        for code, offset in calls:
            if (number := self._codes.get(id(code))) is None:
                number = self._codes[id(code)] = len(self._codes)
                self.key += code.co_filename, code
            self.key += number, offset

    def _jaxpr(self, closed: Any) -> None:
        self._each(getattr(closed, "consts", ()))
        jaxpr, key = getattr(closed, "jaxpr", closed), self.key
        if id(jaxpr) in self._jaxprs:
            key.append(self._jaxprs[id(jaxpr)])
            return
        self._jaxprs[id(jaxpr)] = len(self._jaxprs)
        numbers = {var: n for n, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
        info = jaxpr.debug_info
        key += info.func_src_info, info.arg_names, len(jaxpr.constvars)
        key += [(var.aval, ref_names.name_of(var, None)) for var in numbers]

        def atoms(operands: Sequence[Any]) -> None:
            key.append(len(operands))
            for atom in operands:
                if isinstance(atom, jax_core.Literal):
                    key.append(atom.aval)
                    self.value(atom.val)
                else:
                    key.append(numbers[atom])

        for equation in jaxpr.eqns:
            if not is_jaxs_own(equation.primitive):
                raise _NoKeyError(equation.primitive)
            self._place(sources.authors_calls(equation))
            key += equation.primitive, equation.source_info.name_stack, equation.ctx
            atoms(equation.invars)
            for name, value in equation.params.items():
                if name not in _SPENT:
                    key.append(name)
                    self.value(value)
            for var in equation.outvars:
                numbers[var] = len(key)
                key.append(var.aval)
        atoms(jaxpr.outvars)


def _is_plain_array(value: Any) -> bool:
    if type(value).__name__ == "TypedNdArray":
        return True
    return (
        isinstance(value, jax.Array)
        and not isinstance(value, jax.Ref | jax.core.Tracer)
        and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended)
        and value.is_fully_addressable
    )


def content_of(closed_jaxpr: Any) -> Content | None:
    walk = _Walk()
    try:
        walk.value(closed_jaxpr)
        digests = tuple(map(_digest, walk.arrays))
        key = _Key([*walk.key, digests, settings()])
    except (_NoKeyError, TypeError):
        return None
    return Content(key, walk.arrays, digests)
