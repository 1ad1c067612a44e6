"""Compares `lab.estimate` with other people's measurements on real TPUs.

    python benchmarks/timing.py [--all] [--other-chips] [--only WORD] [--plot FILE]

Each point is estimated from counts, and with the compiler too where libtpu is installed. Of the v5p
grouped matmuls it takes every fifth from the third, or all with `--all`. `--other-chips` adds
tokamax's attention on v5p, v6e and tpu7x, and its grouped matmuls on the other chips.
It installs tokamax, which needs Python 3.12. Exits 1 if a row misses its bounds.
"""

import argparse
import os
import sys

os.environ |= {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}

import pandas as pd
from matplotlib.figure import Figure
from measured import autotuned, copies, matmuls, production

from pallas_lab.compiler.service import libtpu_available
from pallas_lab.text import table_text

MODELS = {"compiler": True, "counts": False} if libtpu_available() else {"counts": False}
# The most mean and worst error, for the rows of tpu7x and for the others.
BOUNDS = {"counts": ((0.15, 0.35), (0.12, 0.30)), "compiler": ((0.20, 1), (0.20, 1))}
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"]


def estimates(everything: bool, others: bool, word: str) -> pd.DataFrame:
    points = [*matmuls.points(), *copies.points()]
    points += [p for n, p in enumerate(production.points()) if everything or n % 5 == 2]
    points += autotuned.points() if others else []
    rows = []
    for point in (point for point in points if word in point.group):
        seconds = {model: point.estimate(compiler) for model, compiler in MODELS.items()}
        rows.append(
            {"group": point.group, "name": point.name, "measured": point.measured_seconds} | seconds
        )
        errors = (
            f"{model} {value / point.measured_seconds - 1:+6.1%}"
            for model, value in seconds.items()
        )
        print(f"{point.group:20} {point.name:48}", *errors, flush=True)
    return pd.DataFrame(rows)


def plot(table: pd.DataFrame, path: str) -> None:
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    (panels,) = figure.subplots(1, len(MODELS), sharex=True, sharey=True, squeeze=False)
    for axes, (model, compiler) in zip(panels, MODELS.items(), strict=True):
        ends = pd.Series([0.3, 2e5])
        axes.fill_between(ends, 0.8 * ends, 1.2 * ends, color="0.85", label="within 20%")
        for (group, rows), colour, marker in zip(
            table.groupby(table["group"].str.partition(",")[0]),
            COLOURS * 2,
            "os^vDPx+*<>p",
            strict=False,
        ):
            axes.scatter(
                rows["measured"] * 1e6, rows[model] * 1e6, 14, colour, marker=marker, label=group
            )
        axes.set(xscale="log", yscale="log", title=f"compiler={compiler}", xlabel="measured, µs")
    figure.axes[0].set_ylabel("estimated, µs")
    figure.axes[0].legend(frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)


def misses(table: pd.DataFrame) -> list[str]:
    found, summary = [], [("", "model", "points", "mean error", "worst", "rank correlation")]
    for group, rows in table.groupby("group", sort=False):
        for model in MODELS:
            error = (rows[model] / rows["measured"] - 1).abs()
            rank = rows[model].rank().corr(rows["measured"].rank())
            summary.append(
                (
                    group,
                    model,
                    len(rows),
                    f"{error.mean():.1%}",
                    f"{error.max():.1%}",
                    f"{rank:.3f}",
                )
            )
            most_mean, most_worst = BOUNDS[model][not group.startswith("tpu7x")]
            missed = error.mean() > most_mean or error.max() > most_worst
            missed |= group == "v5e matmuls" and (error.max() > 0.25 or rank < 0.95)
            found += [f"{group} ({model})"] * bool(missed)
    print("\n" + table_text(summary))
    seconds = table.set_index("name")["counts"]
    if "one-shot, 1024 KiB" not in seconds:
        return found
    ratio = seconds["one-shot, 1024 KiB"] / seconds["one-shot, diagonal last, 1024 KiB"]
    print(
        f"\nThe 1 MiB one-shot takes {ratio:.2f} times as long with the diagonal second; "
        "measured, 1.42."
    )
    return found + ["the order of the one-shots"] * bool(ratio <= 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--other-chips", action="store_true")
    parser.add_argument("--only", default="", help="the rows whose name has this word")
    parser.add_argument("--plot", default="timing.png")
    options = parser.parse_args()
    table = estimates(options.all, options.other_chips, options.only)
    plot(table, options.plot)
    if missed := misses(table):
        sys.exit(f"Missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
