"""Where an estimate comes from, and how far off such estimates have been on each chip."""

from typing import Any

# The mean and the worst absolute error, in percent, of the least accurate row for each chip in
# docs/timing.md.
ERRORS = {
    "counts": {
        "v4": (6, 23),
        "v5e": (7, 17),
        "v5p": (6, 25),
        "v6e": (10, 24),
        "tpu7x": (10, 22),
    },
    "bundles": {
        "v4": (11, 31),
        "v5e": (8, 21),
        "v5p": (5, 11),
        "v6e": (5, 12),
        "tpu7x": (13, 24),
    },
}
_SOURCES = {"counts": "counts of operations", "bundles": "the compiler's bundles"}


def is_subcore(lane: dict[str, Any]) -> bool:
    return lane.get("kind", "TensorCore") != "TensorCore"


def _basis(catalog: dict[str, Any]) -> tuple[str, str, tuple[int, int] | None]:
    """The model, the generation, and the errors measured for the two."""
    model, chip = catalog["totals"]["model"], catalog["topology"]["name"].partition(":")[0]
    return model, chip, ERRORS.get(model, {}).get(chip)


def basis_phrase(catalog: dict[str, Any]) -> str:
    """`from counts, typically ±7%`."""
    model, _, errors = _basis(catalog)
    if any(map(is_subcore, catalog["lanes"])):
        return f"from {model}; the SparseCore's part is fitted to one kernel"
    return f"from {model}" + (f", typically ±{errors[0]}%" if errors else "")


def basis_text(catalog: dict[str, Any]) -> str:
    model, chip, errors = _basis(catalog)
    text = f"Times are estimates from {_SOURCES.get(model, model)}."
    if any(map(is_subcore, catalog["lanes"])):
        return (
            f"{text} The SparseCore's are fitted to one gather on one v6e chip. On two other "
            "gathers they were 33% and 50% too low; no other kernel has been compared."
        )
    if errors:
        text += (
            f" On published {chip} timings, those are off by {errors[0]}% on average and "
            f"{errors[1]}% at worst."
        )
    return text
