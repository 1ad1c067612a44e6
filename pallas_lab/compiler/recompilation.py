"""Why a function was compiled again: how its call differs from the nearest earlier one."""

from collections.abc import Sequence

from pallas_lab.frontend.interception.jit_calls import Aspect, Call
from pallas_lab.text import plural

FIRST = "first call"
_MOST_NAMED = 6
_VALUE_WIDTH = 80
_WORDING: dict[Aspect, str] = {
    "static": "the static argument {name} is now {now}, and was {before}",
    "type": "different input types: at {name}, now {now} and before {before}",
    "structure": "the pytree of {name} is now {now}, and was {before}",
    "placement": "{name} is sharded or placed differently: now {now}, and before {before}",
    "keyword": "{name} is now passed by {now}, and was by {before}",
    "setting": "{name} is now {now}, and was {before}",
}


def _short(text: str) -> str:
    return text if len(text) <= _VALUE_WIDTH else f"{text[: _VALUE_WIDTH - 1]}…"


def differences(now: Call, before: Call) -> list[str]:
    found = []
    for aspect, name in {**now.facts, **before.facts}:
        new, old = now.facts.get((aspect, name)), before.facts.get((aspect, name))
        if new is not None and old is not None and new != old:
            found.append(_WORDING[aspect].format(name=name, now=_short(new), before=_short(old)))
        elif aspect == "keyword" and new != old:
            value = (now if new else before).facts.get(("static", name))
            shown = name if value is None else f"{name}={_short(value)}"
            found.append(f"{shown} is now {'passed, and was ' if new else ''}left to its default")
    return found


def reason_for(now: Call, earlier: Sequence[Call], explanation: str) -> str:
    """`earlier` are the calls of functions of this name, and `explanation` is JAX's own."""
    if "defined on the same line" in explanation:
        return "a new function object from the same line: create it once, outside the loop or call"
    alike = [call for call in earlier if call.defined_at == now.defined_at]
    if not alike or "never seen function" in explanation:
        is_namesake = earlier and not now.defined_at.startswith("<lambda>")
        return "another function of this name, or the same one redefined" if is_namesake else FIRST
    changes = min((differences(now, call) for call in reversed(alike)), key=len)
    if not changes:
        return (
            "the arguments and settings look the same: a static argument that is a new object "
            "each time, a new jax.jit of the function, or a cache that was cleared"
        )
    hidden = len(changes) - _MOST_NAMED
    more = [f"and {plural(hidden, 'more change')}"] if hidden > 0 else []
    return "; ".join(changes[:_MOST_NAMED] + more)
