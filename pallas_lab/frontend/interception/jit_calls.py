"""Describes the call of a jitted function that JAX is tracing or compiling just now."""

import dataclasses
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, Literal

import jax

# The function of `jax.jit` that is under way in each stage, and its name for the options.
_FRAMES = {"trace": ("_infer_params", "ji"), "compile": ("cache_miss", "jit_info")}
_JIT_OPTIONS = ("donate_argnums", "in_shardings_leaves", "out_shardings_leaves")
_OUR_SETTING = "jax_explain_cache_misses"

Aspect = Literal["static", "type", "structure", "placement", "keyword", "setting"]


@dataclasses.dataclass(frozen=True)
class Call:
    """All that decides whether JAX can reuse a compilation. It holds no array.

    Attributes:
      defined_at: The function's name, file and line.
      facts: As text, by aspect and by the name of the argument or setting.
    """

    defined_at: str
    facts: dict[tuple[Aspect, str], str]


def type_text(aval: Any) -> str:
    """`f32[8]`. A `~` marks a weak type."""
    return ("~" if getattr(aval, "weak_type", False) else "") + aval.str_short(True).lstrip("~")


def current_call(stage: str) -> Call | None:
    """None for a call inside another trace, and when `lower().compile()` compiles."""
    name, options = _FRAMES.get(stage, ("", ""))
    frame: FrameType | None = sys._getframe() if name else None
    while frame is not None and (frame.f_code.co_name != name or options not in frame.f_locals):
        frame = frame.f_back
    if frame is None:
        return None
    info, args, kwargs = (frame.f_locals[n] for n in (options, "args", "kwargs"))
    if any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((args, [*kwargs.values()]))
    ):
        return None
    facts = dict(_argument_facts(info, args, kwargs))
    facts |= {("setting", k): repr(v) for k, v in jax.config.values.items() if k != _OUR_SETTING}
    facts |= {
        ("setting", f"jit's {n.removesuffix('_leaves')}"): repr(getattr(info, n))
        for n in _JIT_OPTIONS
    }
    facts["setting", "the current mesh"] = str(jax.sharding.get_abstract_mesh())
    return Call(info.fun_sourceinfo, facts)


def _argument_facts(
    info: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[tuple[Aspect, str], str]]:
    parameters = info.fun_signature.parameters.values() if info.fun_signature else ()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    static = {n % len(args) for n in info.static_argnums if -len(args) <= n < len(args)}
    given = [
        (names[n] if n < len(names) else f"args[{n}]", value, n in static, "position")
        for n, value in enumerate(args)
    ]
    given += [(k, value, k in info.static_argnames, "keyword") for k, value in kwargs.items()]
    for name, value, is_static, way in given:
        yield ("keyword", name), way
        if is_static:
            yield ("static", name), repr(value)
            continue
        leaves, tree = jax.tree.flatten_with_path(value)
        yield ("structure", name), str(tree).removeprefix("PyTreeDef(").removesuffix(")")
        for path, leaf in leaves:
            label = name + jax.tree_util.keystr(path)
            aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
            yield (
                ("type", label),
                type_text(jax.core.ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)),
            )
            is_placed = getattr(leaf, "committed", False)
            yield ("placement", label), _placement_text(leaf.sharding) if is_placed else "no device"


def _placement_text(sharding: jax.sharding.Sharding) -> str:
    if isinstance(sharding, jax.sharding.NamedSharding):
        ids = [device.id for device in sharding.mesh.devices.flat]
        return f"{sharding.spec} on {dict(sharding.mesh.shape)}, devices {ids}"
    return ", ".join(sorted(map(str, sharding.device_set)))
