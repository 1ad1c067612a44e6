"""What a rule is given, and how what it finds becomes a finding."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

from pallas_lab.program.ir import Block, CoreKind, Frame, Kernel, Op, Var, bits
from pallas_lab.results.finding import Finding, Location
from pallas_lab.topology import Topology

_FRAMES_SHOWN = 4
_CHIPS_IN_ORDER = ("v4", "v5e", "v5p", "v6e", "tpu7x")


@dataclasses.dataclass(frozen=True)
class Problem:
    """One rule, broken once.

    Attributes:
      rule: Its name in docs/lint.md.
      is_certain: Whether the compiler surely rejects it, and not just likely.
      frames: The author's lines, innermost first.
      note: What the first of them does.
    """

    rule: str
    is_certain: bool
    message: str
    hint: str
    frames: Sequence[Frame]
    note: str = ""


@dataclasses.dataclass(frozen=True)
class Subject:
    """One call of a kernel, and the slice that it is for."""

    name: str
    call: Op
    topology: Topology

    @property
    def kernel(self) -> Kernel:
        return self.call.params["kernel"]

    @functools.cached_property
    def ops(self) -> list[Op]:
        """What the TensorCore runs, at every depth."""
        return [op for block in tensor_blocks(self.kernel) for op in block.walk()]

    @property
    def chip(self) -> str:
        return self.topology.generation.name

    def is_before(self, chip: str) -> bool:
        return _CHIPS_IN_ORDER.index(self.chip) < _CHIPS_IN_ORDER.index(chip)

    def finding(self, problem: Problem) -> Finding:
        found = places(
            problem.frames, problem.note, self.name, self.kernel.definition, self.call.frames
        )
        return as_finding(problem, found, self.name)


def as_finding(problem: Problem, locations: Iterable[Location], kernel: str | None) -> Finding:
    return Finding(
        "compile-error",
        problem.message,
        problem.hint,
        severity="error" if problem.is_certain else "warning",
        locations=tuple(locations),
        details={"kernel": kernel, "rule": problem.rule},
    )


def places(
    frames: Sequence[Frame],
    note: str,
    kernel: str = "",
    definition: Frame | None = None,
    callers: Sequence[Frame] = (),
) -> list[Location]:
    """The lines at fault, or else the kernel's `def`; and then the line that calls the kernel."""
    own = [frame for n, frame in enumerate(frames) if not n or frame not in callers]
    notes = {frame: "" if n else note for n, frame in enumerate(own[:_FRAMES_SHOWN])}
    if not notes and definition:
        notes[definition] = note or "the kernel"
    if callers and callers[-1] != definition:
        # The outermost frame is the author's own even when the kernel is a library's.
        notes.setdefault(callers[-1], f"calls {kernel}")
    return [Location.at(*frame, text) for frame, text in notes.items()]


def tensor_blocks(kernel: Kernel) -> list[Block]:
    """The rules are those of the TensorCore, and say nothing of a SparseCore's body."""
    return [body.block for body in kernel.bodies if body.kind == CoreKind.TENSOR]


def stored_bits(var: Var) -> int:
    """The width of an element in VMEM or SMEM, where a Boolean is a whole word."""
    return 32 if var.dtype.kind == "b" else bits(var.dtype)


def type_text(var: Var) -> str:
    return f"{var.dtype}{list(var.shape)}"
