"""Pure operations on values, and random keys."""

import functools
import itertools
from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_lab.frontend.conversion.converter import (
    ANY_OTHER,
    Converter,
    UnsupportedError,
    is_key,
    rule,
    variable,
)
from pallas_lab.frontend.export.kernel_probe import lowers_to_a_kernel
from pallas_lab.frontend.jaxprs import calls_a_kernel
from pallas_lab.frontend.private_jax import is_jaxs_own, jax_core, key_implementation
from pallas_lab.program.ir import Var

_CHIP_KEYS = "pallas_tpu", "_pallas_internal_stateful"
_KEY_DATA = np.dtype(np.uint32)


@rule("pvary", "pbroadcast_varying", "reshard", "mesh_cast", "sharding_constraint", "device_put")
@rule("layout_constraint", "with_memory_space_constraint", "optimization_barrier", "name", "copy")
@rule("pin", "unpin")
@rule("stop_gradient", "stage", "random_wrap", "random_unwrap", "random_clone")
@rule(
    "add_dependency", "xla_metadata_value", "vary_unreduced_cast", "reduced_vary_cast", "preduced"
)
def _unchanged(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    return args[: len(equation.outvars)]


@rule("multiple_of")
def _promise(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    params = {"values": tuple(map(int, equation.params["values"]))}
    return at.add("multiple_of", args, at.results(equation), params=params)


@rule("touch", "request_p_state")
def _no_effect(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    return []


@rule("empty", "empty2", "create_linear")
def _empty(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    return at.add("garbage", [], at.results(equation))


@functools.lru_cache(maxsize=64)
def _is_partitionable(context: Any) -> bool:
    """The one flag that an equation remembers and that changes its values."""
    with context.manager:
        return jax.threefry_partitionable.value


class _Binding(NamedTuple):
    """A primitive with its parameters, as a function of arrays.

    Attributes:
      keys: For each operand that is the data of a PRNG key, its generator. Empty if none is.
    """

    primitive: Any
    params: tuple[tuple[str, Any], ...]
    keys: tuple[Any, ...]
    is_partitionable: bool

    def __call__(self, *values: Any) -> list[Any]:
        typed = [
            jax.random.wrap_key_data(value, impl=impl) if impl else value
            for value, impl in itertools.zip_longest(values, self.keys)
        ]
        with jax.threefry_partitionable(self.is_partitionable):
            results = self.primitive.bind(*typed, **dict(self.params))
        results = results if self.primitive.multiple_results else [results]
        return [jax.random.key_data(r) if is_key(r.dtype) else r for r in results]


def _generator_of(aval: Any) -> Any:
    dtype = getattr(aval, "dtype", None)
    return key_implementation(dtype) if dtype is not None and is_key(dtype) else None


@rule(ANY_OTHER)
def pure(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    primitive, params, outputs = equation.primitive, dict(equation.params), at.results(equation)
    if any(arg.space for arg in args):
        raise UnsupportedError(f"the primitive {primitive.name}, which takes a ref")
    holds_a_kernel = params and any(map(calls_a_kernel, jax_core.jaxprs_in_params(params)))
    if holds_a_kernel or (at.kernel is None and lowers_to_a_kernel(equation, at.topology)):
        raise UnsupportedError(f"a kernel inside the primitive {primitive.name}")
    for placement in ("sharding", "out_sharding"):  # Each device computes alone.
        if placement in params:
            params[placement] = None
    name = primitive.name
    keys: tuple[Any, ...] = ()
    if any(var.dtype == _KEY_DATA for var in (*args, *outputs)):
        generators = [_generator_of(var.aval) for var in (*equation.invars, *equation.outvars)]
        if any(generators):
            name, keys = f"{name} of keys", tuple(generators[: len(args)])
    compute = _Binding(primitive, tuple(params.items()), keys, _is_partitionable(equation.ctx))
    may_be_edited = not is_jaxs_own(primitive) or FunctionType in map(type, params.values())
    identity = object() if may_be_edited else compute
    return at.add(name, args, outputs, params=params, compute=compute, identity=identity)


def expand(at: Converter, function: Any, args: Sequence[Var]) -> Sequence[Var]:
    types = [jax.ShapeDtypeStruct(arg.shape, arg.dtype) for arg in args]
    return at.inline(jax.make_jaxpr(function)(*types), args)


def _on_chip(at: Converter, name: str, inputs: Sequence[Var], outputs: Sequence[Var]) -> list[Var]:
    if at.kernel is None:
        raise UnsupportedError("the chip's random generator outside a kernel")
    return at.add(name, inputs, outputs, state=at.kernel.generator)


@rule("prng_seed", "prng_random_bits")
def _generator(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    return _on_chip(at, equation.primitive.name, args, at.results(equation))


@rule("random_bits")
def _random_bits(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    key = equation.invars[0].aval
    impl, params = key_implementation(key.dtype), equation.params
    if impl.name in _CHIP_KEYS:
        if impl.name == "pallas_tpu":
            _on_chip(at, "prng_seed", args, [])
        return _on_chip(at, "prng_random_bits", [], [variable(equation.outvars[0].aval)])
    if not impl.name.startswith("pallas") or params.get("num_streams", 1) != 1:
        return pure(at, equation, args)

    def draw(data: Any) -> Any:  # A Pallas generator hides its kernel here.
        return impl.random_bits(data, params["bit_width"], params["shape"])

    return expand(at, functools.reduce(lambda f, _: jax.vmap(f), key.shape, draw), args)


@rule("random_fold_in")
def _fold_in(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    if key_implementation(equation.invars[0].aval.dtype).name not in _CHIP_KEYS:
        return pure(at, equation, args)

    def mix(data: Any, message: Any) -> Any:
        key = jax.random.wrap_key_data(data.reshape(2), impl="threefry2x32")
        return jax.random.key_data(jax.random.fold_in(key, message)).reshape(data.shape)

    return expand(at, mix, args)


@rule("prng_split")
def _key_words(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    dtypes = [var.aval.dtype for var in equation.outvars]
    return expand(at, lambda data: [data.ravel()[n].astype(d) for n, d in enumerate(dtypes)], args)


@rule("prng_join")
def _key_of_words(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    shape = at.results(equation)[0].shape
    return expand(at, lambda *words: jnp.stack(words).astype(np.uint32).reshape(shape), args)
