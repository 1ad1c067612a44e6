"""`lab.first_difference`: the first value on which two versions of a kernel part."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from pallas_lab.dispatch.inspecting import Inspector
from pallas_lab.dispatch.simulation import Options, execute
from pallas_lab.dispatch.verifying import check_tolerances
from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.conversion.converter import plain_value
from pallas_lab.frontend.tracing.tracer import trace
from pallas_lab.results.named_value import Divergence, NamedValue
from pallas_lab.results.run import Run
from pallas_lab.results.verification import mismatch
from pallas_lab.stepping.collecting import assignments, names_in
from pallas_lab.topology import Topology


def _grouped(values: Sequence[NamedValue]) -> dict[object, list[NamedValue]]:
    groups = collections.defaultdict[object, list[NamedValue]](list)
    for one in values:
        groups[one.name, one.device, one.core, one.step].append(one)
    return groups


def _pairs(
    good: Sequence[NamedValue], bad: Sequence[NamedValue]
) -> Iterator[tuple[NamedValue, NamedValue]]:
    """In the order in which the bad kernel ran, so a cause comes before its effects."""
    theirs, partners = _grouped(good), dict[NamedValue, NamedValue]()
    for key, own in _grouped(bad).items():
        other = theirs.get(key, [])
        lines = [len({one.line for one in side}) for side in (own, other)]
        # If one takes more lines to compute a name, only what they end with is comparable.
        first = 0 if len(own) == len(other) or lines[0] == lines[1] else -1
        partners.update(zip(own[first:], other[first:], strict=False))
    return ((partners[one], one) for one in bad if one in partners)


def _divergence(
    good: NamedValue, bad: NamedValue, rtol: float | None, atol: float | None
) -> Divergence | None:
    got, want = bad.array, good.array
    if got.squeeze().shape != want.squeeze().shape or got.tobytes() == want.tobytes():
        return None
    wrong = mismatch(got, want.reshape(got.shape), rtol, atol).wrong
    if not wrong.any():
        return None
    index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    return Divergence(bad.name, bad.line, bad.device, bad.step, index, int(wrong.sum()), good, bad)


def _require_agreement(good: Run, bad: Run, rtol: float | None, atol: float | None) -> None:
    """`None` must not be said of kernels that did not finish, or whose outputs differ."""
    start = "No value of the same name differs, but"
    for role, run in (("first", good), ("second", bad)):
        if not run._finished:
            raise PallasLabError(f"{start} the {role} kernel did not finish.\n\n{run!r}")
    wanted, given = ([plain_value(x) for x in jax.tree.leaves(run.outputs)] for run in (good, bad))
    if [x.shape for x in wanted] != [x.shape for x in given] or any(
        mismatch(got, want, rtol, atol).wrong.any() for got, want in zip(given, wanted, strict=True)
    ):
        raise PallasLabError(
            f"{start} the outputs do. Look at the grids, the index maps of the outputs and the "
            "code around the kernels, or give the kernels' values the same names and shapes."
        )


def first_difference(
    good: Callable[..., Any],
    bad: Callable[..., Any],
    *args: Any,
    topology: Topology | str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Divergence | None:
    """The first variable or ref of the same name on which two kernels differ, or None.

    Values are paired by name, core and grid step, so the two should have the same grid.

    Args:
      good, bad: Functions of the same arguments that call Pallas TPU kernels.
      *args: As for `simulate`.
      topology: As for `simulate`.
      rtol: As for `verify`.
      atol: As for `verify`.
    """
    check_tolerances(rtol, atol)
    runs = [execute(trace(fn, args, topology), Options()) for fn in (good, bad)]
    inspectors: list[Inspector] = [run._inspector for run in runs]
    shared = set.intersection(*(names_in(one.code.points) for one in inspectors))
    if not shared:
        raise PallasLabError(
            "These functions' kernels have no variable or ref of the same name. "
            "lab.verify compares outputs alone."
        )
    expected, actual = (
        [value for _, value in one.collect(assignments(one.code.points, shared))]
        for one in inspectors
    )
    for pair in _pairs(expected, actual):
        if found := _divergence(*pair, rtol, atol):
            return found
    _require_agreement(runs[0], runs[1], rtol, atol)
    return None
