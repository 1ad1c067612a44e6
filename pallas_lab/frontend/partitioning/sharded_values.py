"""The arrays of a traced function outside its `shard_map`s, and what it says of their shardings."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.layout import Format, Layout
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from pallas_lab.frontend.jaxprs import KERNEL_CALLS, equations, map_jaxprs
from pallas_lab.frontend.partitioning import propagation
from pallas_lab.frontend.private_jax import jax_core
from pallas_lab.frontend.tracing import sources
from pallas_lab.frontend.tracing.tracer import Traced

_CALLS = ("jit", "custom_jvp_call", "custom_vjp_call", "closed_call", "remat2", "checkpoint")
_NAMES = {"sharding_constraint": "with_sharding_constraint"}
# An operation with no other parameters than these works element by element.
_ELEMENTWISE = {"accuracy", "new_dtype", "out_dtype", "sharding", "weak_type", "y"}


@dataclasses.dataclass(eq=False)
class Value:
    """One array.

    Attributes:
      role: `input`, `intermediate` or `output`.
      stated: The sharding, format or device that the author gave it.
      operands: The values that it was made from.
      follows: Whether each of its elements comes from the same place in its operands.
      propagated: The mesh's axes and the dimensions, as Shardy prints them.
    """

    role: str
    name: str
    aval: Any
    frame: sources.Frame | None
    stated: Any = None
    operands: Sequence["Value"] = ()
    follows: bool = False
    propagated: tuple[str, str] | None = None


def survey(traced: Traced, defined_at: sources.Frame | None) -> tuple[list[Value], str]:
    """The values in program order, and why the compiler's choices are unknown, if they are."""
    walk, closed = _Walk(), traced.closed_jaxpr
    inputs = [
        walk.add("input", name, aval, defined_at, propagation.own_sharding(arg))
        for name, aval, arg in zip(traced.arg_names, closed.in_avals, traced.args, strict=True)
    ]
    marked, results = walk.jaxpr(closed.jaxpr, inputs, (defined_at,) if defined_at else ())
    paths = jax.tree.leaves_with_path(traced.out_tree.unflatten(range(len(results))))
    outputs = []
    for (path, _), result, aval in zip(paths, results, closed.out_avals, strict=True):
        name, frame = f"output{jax.tree_util.keystr(path)}", result.frame if result else defined_at
        outputs.append(walk.add("output", name, aval, frame, None, [result], follows=True))
    try:
        found = propagation.propagate(traced, marked, walk.values, inputs, outputs)
    except Exception as error:  # What the author stated is still worth showing.
        return walk.values, f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    for number, sharding in found.items():
        walk.values[number].propagated = sharding
    return walk.values, ""


def widest_mesh(values: Sequence[Value]) -> Mesh | AbstractMesh | None:
    """Of those that the author names anywhere."""
    stated = (getattr(value.stated, "sharding", value.stated) for value in values)
    meshes = [one.mesh for one in stated if isinstance(one, NamedSharding)]
    return max(meshes, key=lambda mesh: (mesh.size, isinstance(mesh, Mesh)), default=None)


def _given(sharding: Any, layout: Any = None) -> Any:
    if isinstance(sharding, Sharding) and isinstance(layout, Layout):
        return Format(layout, sharding)
    return sharding if isinstance(sharding, Sharding | Format | jax.Device) else None


def _stated(equation: Any) -> tuple[list[Any], list[Any]]:
    """What the equation says of its operands and of its results."""
    name, params = equation.primitive.name, equation.params
    before: list[Any] = [None] * len(equation.invars)
    after: list[Any] = [None] * len(equation.outvars)
    if name == "shard_map":
        before, after = (
            [NamedSharding(params["mesh"], spec) for spec in params[f"{side}_specs"]]
            for side in ("in", "out")
        )
    elif name == "jit":
        before, after = (
            list(map(_given, params[f"{side}_shardings"], params[f"{side}_layouts"]))
            for side in ("in", "out")
        )
    elif name == "sharding_constraint":
        after = [_given(params["sharding"], params["layout"])]
    elif name == "device_put":
        after = list(map(_given, params["devices"]))
    elif name == "reshard":
        after = [params["dst_sharding"]]
    return before, after


class _Walk:
    """Lists the values, and rewrites the jaxpr so that the compiler can be asked about each."""

    def __init__(self) -> None:
        self.values: list[Value] = []

    def add(
        self,
        role: str,
        name: str,
        aval: Any,
        frame: sources.Frame | None,
        stated: Any,
        operands: Sequence[Value | None] = (),
        follows: bool = False,
    ) -> Value:
        known = [operand for operand in operands if operand]
        self.values.append(Value(role, name, aval, frame, stated, known, follows))
        return self.values[-1]

    def jaxpr(
        self, jaxpr: Any, inputs: Sequence[Value | None], enclosing: tuple[sources.Frame, ...]
    ) -> tuple[Any, list[Value | None]]:
        known: dict[Any, Value | None] = dict(zip(jaxpr.invars, inputs, strict=False))

        def values(variables: Sequence[Any]) -> list[Value | None]:
            return [None if isinstance(v, jax_core.Literal) else known.get(v) for v in variables]

        rewritten: list[Any] = []
        for equation in jaxpr.eqns:
            results = self._equation(equation, values(equation.invars), enclosing, rewritten)
            known.update(zip(equation.outvars, results, strict=True))
        return jaxpr.replace(eqns=rewritten), values(jaxpr.outvars)

    def _equation(
        self,
        equation: Any,
        operands: list[Value | None],
        enclosing: tuple[sources.Frame, ...],
        rewritten: list[Any],
    ) -> list[Value | None]:
        kind, params = equation.primitive.name, equation.params
        frames = sources.frames(equation, enclosing)
        frame = frames[0] if frames else None
        name = params["name"] if kind == "jit" else _NAMES.get(kind, kind)
        before, after = _stated(equation)
        for n, (variable, stated) in enumerate(zip(equation.invars, before, strict=True)):
            if stated is not None:
                label = f"{name} input {n}"
                operands[n] = self.add(
                    "intermediate", label, variable.aval, frame, stated, [operands[n]], True
                )
        inner: list[Value | None] | None = None
        if kind != "shard_map" and kind not in KERNEL_CALLS and _has_authors_code(equation):
            walked: list[list[Value | None]] = []

            def change(body: Any) -> Any:
                body, results = self.jaxpr(body, operands if kind in _CALLS else (), frames)
                walked.append(results)
                return body

            equation = equation.replace(
                params={k: map_jaxprs(v, change) for k, v in params.items()}
            )
            inner = walked[0] if kind in _CALLS else None
        moves = kind in ("device_put", "sharding_constraint", "reshard")
        elementwise = _is_elementwise(equation)
        results: list[Value | None] = []
        numbers: list[int | None] = []
        for n, (variable, stated) in enumerate(zip(equation.outvars, after, strict=True)):
            is_array = isinstance(variable.aval, jax_core.ShapedArray)
            if stated is None and (inner or not is_array):
                results.append(inner[n] if inner else None)
                numbers.append(None)
                continue
            several = len(after) > 1 or (kind in ("jit", "shard_map") and stated is not None)
            label = f"{name} output {n}" if several else name
            made_from = [inner[n]] if inner else [operands[n]] if moves else operands
            follows = bool(inner) or moves or elementwise
            numbers.append(len(self.values))
            results.append(
                self.add("intermediate", label, variable.aval, frame, stated, made_from, follows)
            )
        rewritten += propagation.marked(equation, numbers, after)
        return results


def _is_elementwise(equation: Any) -> bool:
    if equation.primitive.name in _CALLS:
        return all(
            _is_elementwise(inner) or not any(getattr(v.aval, "shape", ()) for v in inner.invars)
            for body in jax_core.jaxprs_in_params(equation.params)
            for inner in body.eqns
        )
    return equation.params.keys() <= _ELEMENTWISE


def _has_authors_code(equation: Any) -> bool:
    """Whether to look inside. A function such as `jnp.where` counts as one operation."""
    bodies = list(jax_core.jaxprs_in_params(equation.params))
    if equation.primitive.name != "jit" or sources.definition(bodies[0]):
        return bool(bodies) and equation.primitive.name not in propagation.REDUCERS
    return any(
        inner.primitive.name in KERNEL_CALLS or any(s is not None for s in _stated(inner)[1])
        for inner in equations(bodies[0])
    ) or any(sources.definition(e.params["jaxpr"]) for e in bodies[0].eqns if "jaxpr" in e.params)
