"""Where an estimate comes from, and how far off such estimates have been on each chip."""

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


def _errors(model: str, topology: str) -> tuple[int, int] | None:
    return ERRORS.get(model, {}).get(topology.partition(":")[0])


def basis_phrase(model: str, topology: str) -> str:
    """`from counts, typically ±7%`."""
    errors = _errors(model, topology)
    return f"from {model}" + (f", typically ±{errors[0]}%" if errors else "")


def basis_text(model: str, topology: str) -> str:
    text = f"Times are estimates from {_SOURCES.get(model, model)}."
    if errors := _errors(model, topology):
        text += (
            f" On published {topology.partition(':')[0]} timings, those are off by {errors[0]}% on "
            f"average and {errors[1]}% at worst."
        )
    return text
