"""`nan`: the line that made a NaN or an infinity which matters.

The program runs again one operation at a time, with each such value replaced as it is made. A line
is to blame if the outputs change when its values alone are left as they are.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from pallas_lab.checks import wording
from pallas_lab.checks.evidence import Evidence, Outcome
from pallas_lab.primitives.arrays import is_float
from pallas_lab.primitives.fusion import Fused
from pallas_lab.program.ir import Op, Var
from pallas_lab.record.run_record import Moment, Record
from pallas_lab.results.finding import Finding
from pallas_lab.simulator.conditions import Value

_MOST_SUSPECTS = 16
_STAND_IN = 0.5
_MAKE_NONE = frozenset(
    [
        "select_n",
        "reshape",
        "squeeze",
        "transpose",
        "broadcast_in_dim",
        "slice",
        "concatenate",
        "tile",
        "roll",
        "pad",
        "rev",
        "dynamic_slice",
        "dynamic_update_slice",
        "max",
        "min",
        "neg",
        "abs",
        "reduce_max",
        "reduce_min",
    ]
)
_TESTS = ("is_finite", "eq", "ne")
Test = Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class _Origin:
    at: Moment
    op: Op
    index: list[int]
    what: str


def _is_not_finite(value: np.ndarray) -> np.ndarray:
    return ~np.isfinite(value)


def _count(test: Test, values: Sequence[Value]) -> int:
    arrays = (np.asarray(value) for value in values if value is not None)
    return sum(int(np.count_nonzero(test(array))) for array in arrays if is_float(array.dtype))


def _has_nan(value: Value) -> bool:
    """Quick, since every run is asked."""
    if (
        not isinstance(value, np.ndarray | np.generic)
        or not is_float(value.dtype)
        or not value.size
    ):
        return False
    if value.dtype.name == "bfloat16":
        words = value.view(np.uint16)
        return bool(words.max() > 0xFF80 or words.view(np.int16).max() > 0x7F80)
    return bool(np.isnan(value.max() if value.dtype.kind == "f" else value).any())


def _without(test: Test, op: Op, operands: Sequence[Value]) -> Sequence[np.ndarray]:
    """The operation's results, had none of its operands passed the test."""
    arrays = [np.asarray(value, var.dtype) for value, var in zip(operands, op.inputs, strict=True)]
    clean = [
        np.where(test(a), np.array(_STAND_IN, a.dtype), a) if is_float(a.dtype) else a
        for a in arrays
    ]
    alone = dataclasses.replace(op, inputs=[Var(var.shape, var.dtype) for var in op.inputs])
    return Fused([alone], op.outputs, "exact").run(0, *clean)


class _Repairer:
    """An observer that replaces the NaNs, and perhaps infinities, that all lines but one make.

    Attributes:
      was_tested: The program asked whether such a value was finite.
    """

    def __init__(self, infinities: bool, spared: Hashable = None) -> None:
        self._spared = spared
        self._tests: list[tuple[str, Test, Test]] = [("a NaN", np.isnan, np.isnan)]
        self._tests += [("an infinity", np.isinf, _is_not_finite)] * infinities
        self.origins: dict[Hashable, _Origin] = {}
        self.was_tested = False

    def __call__(
        self, at: Moment, op: Op, operands: Sequence[Value], results: Sequence[Value]
    ) -> Sequence[Value] | None:
        if op.compute is None or op.name in _MAKE_NONE:
            return None
        self.was_tested |= op.name in _TESTS and bool(_count(_is_not_finite, operands))
        repaired, line = list(results), (op.frames, op.name)
        for what, is_bad, is_inherited in self._tests:
            if not _count(is_bad, results):
                continue
            own = (
                _without(is_inherited, op, operands) if _count(is_inherited, operands) else results
            )
            for n, var in enumerate(op.outputs):
                if is_float(var.dtype) and (made := is_bad(results[n]) & is_bad(own[n])).any():
                    self.origins.setdefault(
                        line, _Origin(at, op, np.argwhere(made)[0].tolist(), what)
                    )
                    repaired[n] = np.where(made, np.array(_STAND_IN, var.dtype), repaired[n])
        return None if line == self._spared else repaired


def _matters(evidence: Evidence, repaired: Record, line: Hashable) -> bool:
    assert evidence.rerun is not None
    repairer = _Repairer(evidence.check_nans, line)
    spared = evidence.rerun(garbage="zero", observer=repairer)
    if spared.outputs is None or repaired.outputs is None:
        return True
    test: Test = _is_not_finite if evidence.check_nans else np.isnan
    if _count(test, spared.outputs) > _count(test, repaired.outputs):
        return True
    is_heeded = evidence.check_nans and not repairer.was_tested
    return is_heeded and Outcome.of(spared) != Outcome.of(repaired)


def _finding(evidence: Evidence, origin: _Origin, why: str) -> Finding:
    record, at = evidence.record, origin.at
    where = f", first at index {origin.index}" if origin.index else ""
    note = (wording.on(record, at.core) + wording.at_step(record.grid_step(at))).strip(", ")
    return Finding(
        "nan",
        f"{origin.op.name} makes {origin.what}{where}\n{why}",
        "Check the range of this line's operands, or discard the result with jnp.where.",
        "error" if evidence.check_nans else "warning",
        wording.devices(record, [at.core]),
        tuple(wording.locations(record, 0, note, origin.op.frames)),
        wording.moments(at) | {"index": origin.index},
    )


def find(evidence: Evidence) -> list[Finding]:
    if evidence.rerun is None:
        return []
    is_explained = any(finding.severity == "error" for finding in evidence.earlier)
    is_wanted = not is_explained and any(map(_has_nan, evidence.record.outputs or ()))
    if not (evidence.check_nans or is_wanted):
        return []
    repairer = _Repairer(evidence.check_nans)
    repaired = evidence.rerun(garbage="zero", observer=repairer)
    for n, (line, origin) in enumerate(repairer.origins.items()):
        if n == _MOST_SUSPECTS:
            why = f"{n} earlier lines make such values harmlessly. This one was not followed up."
            return [_finding(evidence, origin, why)]
        if _matters(evidence, repaired, line):
            return [_finding(evidence, origin, "It reaches an output.")]
    return []
