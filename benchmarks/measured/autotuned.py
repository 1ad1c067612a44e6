"""tokamax's kernels on four chips, against the times in the autotuning data that it ships."""

import functools
import json
import random
import re
import statistics
from typing import Any

from measured import production
from measured.points import Point

FOLDERS = {"v5e": "tpu_v5_lite", "v5p": "tpu_v5", "v6e": "tpu_v6_lite", "tpu7x": "tpu7x"}
MATMULS_TAKEN = 5  # For each chip, evenly spaced through the plain bfloat16 cases.


def _shape(described: Any) -> list[int]:
    match = re.fullmatch(r"bf16\[([\d,]+)\]", str(described))
    return list(map(int, match[1].split(","))) if match else []


def _grouped_matmul(case: dict[str, Any], config: dict[str, Any]) -> dict[str, Any] | None:
    lhs, rhs = _shape(case["lhs"]), _shape(case["rhs"])
    summed = case["ragged_dot_dimension_numbers"]["dot_dimension_numbers"][0]
    extras = (value for key, value in case.items() if "activation" in key or "element" in key)
    if not lhs or len(rhs) != 3 or summed != [[1], [1]] or any(extras) or config["combine_scopes"]:
        return None
    if case["return_residuals"] or set(case["group_sizes"]) != {"num_groups", "total_size"}:
        return None
    shapes = dict(zip(("m", "groups", "k", "n"), (lhs[0], *rhs), strict=True))
    blocks = {f"b{axis}": config[f"tile_{axis}"] for axis in "mkn"}
    return shapes | blocks | {"lhs_buffers": config["input_buffer_count"], "group_sizes": ""}


def _attention(case: dict[str, Any], config: dict[str, Any]) -> dict[str, Any] | None:
    shapes, mask = {name: _shape(case[name]) for name in "qkv"}, dict(case["mask"])
    causal = bool(mask.pop("causal_mask", None) or mask.pop("is_causal", None))
    if len(shapes["q"]) != 4 or case["bias"] or case["logits_soft_cap"] or any(mask.values()):
        return None
    texts = {name: "x".join(map(str, shape)) for name, shape in shapes.items()}
    return texts | {"causal": causal, "residuals": case["return_residuals"]} | config


def _rows(chip: str, file: str, parse: Any) -> list[tuple[dict[str, str], float]]:
    path = (
        production.install() / "data/autotuning" / FOLDERS[chip] / f"pallas_mosaic_tpu_{file}.json"
    )
    found = []
    for key, runs in (json.loads(path.read_text()) if path.exists() else {}).items():
        for config, result in list(runs.items())[:1]:
            case = json.loads(key)
            if row := parse(case, json.loads(config)):
                seconds = statistics.median(result["evaluation_times_ms"]) / 1e3
                found.append(({name: str(value) for name, value in row.items()}, seconds))
    return found


def _matmul_points(chip: str) -> list[Point]:
    found = _rows(chip, "ragged_dot", _grouped_matmul)
    taken = sorted({len(found) * n // MATMULS_TAKEN for n in range(MATMULS_TAKEN)})
    return [
        Point(
            f"{chip} grouped matmuls",
            " ".join(f"{key}={row[key]}" for key in list(row)[:4]),
            seconds,
            functools.partial(production.estimate, production.grouped_matmul, chip, row),
        )
        for row, seconds in (found[n] for n in taken)
    ]


def _attention_points(chip: str) -> list[Point]:
    """Every forward pass that has a time. A case and its twin with residuals share a half."""
    found = _rows(chip, "flash_attention", _attention)
    cases = sorted({(row["q"], row["k"], row["causal"]) for row, _ in found})
    fitted = random.Random(0).sample(cases, len(cases) // 2)
    return [
        Point(
            f"{chip} attention, "
            + ("fitted half" if (row["q"], row["k"], row["causal"]) in fitted else "other half"),
            " ".join(f"{key}={row[key]}" for key in ("q", "causal", "residuals")),
            seconds,
            functools.partial(production.estimate, production.attention, chip, row),
        )
        for row, seconds in found
    ]


def points() -> list[Point]:
    """timings.csv has the grouped matmuls of v5p."""
    matmuls = [point for chip in FOLDERS if chip != "v5p" for point in _matmul_points(chip)]
    return matmuls + [point for chip in FOLDERS for point in _attention_points(chip)]
