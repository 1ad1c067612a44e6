"""The operations of `tpu_sc`. Several share a name with another primitive, so go by the object."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from pallas_lab.frontend.conversion.converter import Converter, rule
from pallas_lab.frontend.conversion.ref_views import operand, view_of
from pallas_lab.frontend.conversion.value_rules import expand, pure
from pallas_lab.frontend.private_jax import sc_primitives, tpu_sc
from pallas_lab.program.ir import Block, CoreAxis, Var, View

HAS_PUSH_STREAMS = hasattr(tpu_sc, "SparseCorePushStreamWarning")  # From JAX 0.12.

_ON_VECTORS = {
    sc_primitives.all_reduce_ffs_p: "all_reduce_ffs",
    sc_primitives.all_reduce_population_count_p: "all_reduce_population_count",
    sc_primitives.masked_cummax_p: "masked_cummax",
    sc_primitives.masked_cummin_p: "masked_cummin",
    sc_primitives.masked_cumsum_p: "masked_cumsum",
    sc_primitives.masked_sort_p: "masked_sort",
    sc_primitives.pack_p: "pack",
    sc_primitives.scan_count_p: "scan_count",
    sc_primitives.unpack_p: "unpack",
}
if (_bitcast_p := getattr(sc_primitives, "bitcast_p", None)) is not None:  # Until JAX 0.12.
    _ON_VECTORS[_bitcast_p] = "lane_bitcast"


@rule(*_ON_VECTORS)
def _on_vectors(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    results = pure(at, equation, args)
    at.block.ops[-1].name = _ON_VECTORS[equation.primitive]
    return results


def _access(
    at: Converter,
    view: View,
    how: str,
    picks: Sequence[Var],
    stored: Sequence[Var] = (),
    loaded: Sequence[Var] = (),
    **params: Any,
) -> list[Var]:
    """`picks` are the index vectors, if any, and then the mask, if any."""
    params |= {"how": how, "steered_by": picks}
    name = "vector_store" if stored else "vector_load"
    return at.add(name, [*stored, *picks], loaded, views={"ref": view}, params=params)


@rule(sc_primitives.gather_p)
def _gather(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    ref, transforms, indices, mask = equation.params["tree"].unflatten(args)
    picks = [*indices, *filter(None, [mask])]
    return _access(at, view_of(at, ref, transforms), "indexed", picks, loaded=at.results(equation))


@rule(sc_primitives.scatter_p)
def _scatter(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    ref, transforms, indices, value, mask = equation.params["tree"].unflatten(args)
    view, picks = view_of(at, ref, transforms), [*indices, *filter(None, [mask])]
    return _access(at, view, "indexed", picks, [value], add=equation.params["add"])


def _masked_view(at: Converter, equation: Any, ref: Var, rest: list[Var]) -> tuple[View, list[Var]]:
    end = len(rest) - equation.params["has_mask"]
    return view_of(at, ref, equation.params["tree"].unflatten(rest[:end])), rest[end:]


@rule(sc_primitives.load_p)
def _load_expanded(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    view, mask = _masked_view(at, equation, args[0], args[1:])
    return _access(at, view, "packed" if mask else "plain", mask, loaded=at.results(equation))


@rule(sc_primitives.swap_p)
def _store(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    view, mask = _masked_view(at, equation, args[0], args[2:])
    how = "packed" if mask and equation.params.get("compress", True) else "plain"
    old = at.add("load", [], at.results(equation), views={"ref": view})
    _access(at, view, how, mask, args[1:2], add=equation.params["add"])
    return old


@rule(sc_primitives.barrier_p)
def _barrier(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    return at.add("subcore_barrier", [], [])


@rule(sc_primitives.fetch_and_add_p)
def _fetch_and_add(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    ref, amount, *indices, subcore = args
    whole = view_of(at, ref)
    views = {"ref": View(whole.base, (*whole.steps, ("index", tuple(indices))))}
    params = {"peer": ((CoreAxis.NUMBER,),), "steered_by": [subcore]}
    return at.add(
        "fetch_and_add", [amount, subcore], at.results(equation), views=views, params=params
    )


@rule(sc_primitives.parallel_loop_p)
def _parallel_loop(at: Converter, equation: Any, args: list[Var]) -> Sequence[Var]:
    """A `while` loop whose turns are marked, so that they can be checked for independence."""
    *bounds, consts, carried = equation.params["tree"].unflatten(args)
    first, stop, step = map(operand, bounds)
    state = [Var((), first.dtype), *at.results(equation)]
    test, body = Block(list(state)), Block(list(state))
    test.outputs = list(
        expand(dataclasses.replace(at, block=test), lambda a, b: a < b, [state[0], stop])
    )
    inside = dataclasses.replace(at, block=body)
    inside.add("turn", state[:1], [], params={"steered_by": state[:1]})
    results = inside.inline(equation.params["jaxpr"], [*consts, *state])
    body.outputs = [
        *expand(inside, lambda a, b: (a + b).astype(a.dtype), [state[0], step]),
        *results,
    ]
    ends = [Var((), first.dtype), *at.results(equation)]
    at.add("while", [first, *carried], ends, blocks=[test, body])
    at.add("turn", [], [])
    return ends[1:]
