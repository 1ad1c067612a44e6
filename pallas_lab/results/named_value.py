"""What a kernel's variable held, and where two kernels first differ."""

import dataclasses

import numpy as np

from pallas_lab.results.finding import Location
from pallas_lab.text import table_text


def exact_text(number: np.generic) -> str:
    """The fewest digits that tell a number from every other of its type."""
    if number.dtype.kind in "biufc" and not number.dtype.name.startswith("float8"):
        return str(number)
    return str(np.float32(number) if "float" in number.dtype.name else int(number))  # type: ignore[arg-type, call-overload]


def differing_elements(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A NaN is the same as another."""
    return np.asarray((first != second) & ((first == first) | (second == second)))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NamedValue:
    """Attributes:
    array: A copy of the value, or of the ref's contents.
    device: A name such as `x=2`.
    core: The core within that device, such as `core 0`.
    step: The grid indices; empty if there is no grid.
    """

    array: np.ndarray
    name: str
    file: str
    line: int
    device: str
    core: str
    step: tuple[int, ...]

    def _where(self) -> str:
        step = f", grid step {self.step}" if self.step else ""
        return f"line {self.line} on {self.device}{step}"

    def __repr__(self) -> str:
        array = self.array
        held = f"{array.dtype.name}{list(array.shape)}" if array.ndim else exact_text(array.flat[0])
        return f"<{self.name} = {held} after {self._where()}>"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Divergence:
    """The first value on which two kernels differ. `line` is in the second of them.

    Attributes:
      index: The first element that is outside the tolerance.
      count: How many are.
      good, bad: The value in each kernel.
    """

    name: str
    line: int
    device: str
    step: tuple[int, ...]
    index: tuple[int, ...]
    count: int
    good: NamedValue
    bad: NamedValue

    def __repr__(self) -> str:
        element = f"{self.name}{list(self.index) if self.index else ''}"
        rows = []
        for role, one in (("good", self.good), ("bad", self.bad)):
            place = Location.at(one.file, one.line)
            number = exact_text(one.array.reshape(self.bad.array.shape)[self.index])
            rows.append(("", role, place, place.source, f"{element} = {number}"))
        share = f"{self.count:,} of {self.bad.array.size:,} elements"
        headline = f"{self.name} is the first to differ: after {self.bad._where()}, in {share}"
        return f"{headline}\n\n{table_text(rows)}"
