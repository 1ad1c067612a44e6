"""Reads the compiler's final VLIW bundles, and its table of how full each one is."""

import dataclasses
import functools
import re
from collections.abc import Sequence

import numpy as np

from pallas_lab.frontend.export.mlir_locations import FILE_LINE, Frame, unescape

UNITS = ("mxu", "vector", "load", "store", "scalar", "dma")

_HEAD = re.compile(r"^ *(0|0x[0-9a-f]+) ([A-Z, ]*): *(>*) *\{", re.MULTILINE)
# On tpu7x an accumulator's number stands inside the opcode: `vpop.f32.mrb[4].mxu1`.
_INSTRUCTION = re.compile(r"(?:(%[^=]*) = )?([a-z][\w.]*)(?:\[\d+\]([\w.]*))?")
_VALUE = re.compile(r"%\w+")
_MXU = re.compile(r"\.(mxu\d+)")
_ANNOTATIONS = ("sphi", "vphi", "vmphi", "pphi", "inlined_call_operand", "int_to_ptr")


class UnreadableDump(Exception):
    """A dump is not in a format that we know."""


@dataclasses.dataclass(frozen=True, slots=True)
class Instruction:
    """One operation of a bundle.

    Attributes:
      opcode: With its suffixes, such as `vmatmul.bf16.gmra.mxu0`.
      text: As the compiler prints it, without comments.
      file: With `line`, where it came from. Empty and 0 for the compiler's own code.
      inferred: The compiler gave no line, and this is that of the instruction that it serves.
    """

    opcode: str
    text: str
    file: str = ""
    line: int = 0
    inferred: bool = False

    @property
    def unit(self) -> str:
        """One of `UNITS`, or empty for an annotation that takes no slot."""
        return _unit(self.opcode)

    @property
    def is_spill(self) -> bool:
        """Whether it stores a vector register that had to make room."""
        return self.unit == "store" and "_spill" in self.text

    @property
    def is_fill(self) -> bool:
        """Whether it loads a spilled register back."""
        return self.unit == "load" and "_spill" in self.text


@dataclasses.dataclass(frozen=True, slots=True)
class Bundle:
    """Instructions that issue together.

    Attributes:
      label: `LB` starts a loop body and `PF` ends a region that may be skipped; usually empty.
      depth: How many loops are around it.
    """

    address: int
    label: str
    instructions: tuple[Instruction, ...]
    depth: int = 0


@dataclasses.dataclass(frozen=True)
class Utilization:
    """Issue slots used, as the compiler counts them.

    Attributes:
      units: The compiler's names, which vary with the chip and with libtpu.
      capacity: Slots of each unit in one bundle.
      used: Shape `[bundles, units]`.
    """

    units: tuple[str, ...]
    capacity: tuple[int, ...]
    used: np.ndarray = dataclasses.field(repr=False, compare=False)

    @property
    def fractions(self) -> np.ndarray:
        return self.used / np.maximum(self.capacity, 1)

    @property
    def mean(self) -> dict[str, float]:
        """The share of each unit's slots that are used, with every bundle counted once."""
        return dict(zip(self.units, self.fractions.mean(axis=0).tolist(), strict=True))


@functools.cache
def _unit(opcode: str) -> str:
    stem = opcode.partition(".")[0]
    if stem in _ANNOTATIONS:
        return ""
    if stem.startswith(("dma", "vsync", "vwait")):
        return "dma"
    if ".mxu" in opcode or stem.startswith("vmat"):
        return "mxu"
    if stem in ("vld", "vst"):
        return "load" if stem == "vld" else "store"
    return "vector" if stem.startswith("v") else "scalar"


def parse_bundles(text: str) -> tuple[Bundle, ...]:
    heads = list(_HEAD.finditer(text))
    if not heads:
        raise UnreadableDump("no bundle was found in it")
    ends = [head.start() for head in heads[1:]] + [len(text)]
    rows = [_parse_row(text[head.end() : end]) for head, end in zip(heads, ends, strict=True)]
    _infer_lines(rows)
    return tuple(
        Bundle(int(head[1], 16), head[2].strip(), tuple(row), len(head[3]))
        for head, row in zip(heads, rows, strict=True)
    )


def _parse_row(body: str) -> list[Instruction]:
    if body.lstrip().startswith("}"):
        return []
    row = []
    for piece in body.split(" ;; "):
        # Operands are labelled `/*so*/`, with no space; what follows `/* ` is a comment.
        text = piece.partition(" /* ")[0].strip().removesuffix(" }")
        if not (match := _INSTRUCTION.match(text)):
            raise UnreadableDump(f"{text[:60]!r} is not an instruction")
        place = FILE_LINE.search(piece, len(text))
        file, line = (unescape(place[1]), int(place[2])) if place else ("", 0)
        row.append(Instruction(match[2] + (match[3] or ""), text, file, line))
    return row


def _infer_lines(rows: Sequence[list[Instruction]]) -> None:
    """Late passes make vector instructions with no line. Charges each to the one that it feeds.

    An MXU's operands feed its next result, and a spill is charged to the value's maker.
    """
    wanted_by: dict[str, Frame] = {}
    for row in reversed(rows):
        for n, instruction in enumerate(row):
            if instruction.unit not in ("mxu", "vector", "load", "store"):
                continue
            result, _, operands = instruction.text.partition(" = ")
            mxu = _MXU.search(instruction.opcode)
            frame = (instruction.file, instruction.line) if instruction.line else None
            if not frame and (frame := wanted_by.get(mxu[1] if mxu else result)):
                row[n] = _charged(instruction, frame)
            if frame:
                wanted_by.update(dict.fromkeys(_VALUE.findall(operands), frame))
                if mxu:
                    wanted_by[mxu[1]] = frame
    made_by: dict[str, Frame] = {}
    for row in rows:
        for n, instruction in enumerate(row):
            if instruction.line:
                made_by[instruction.text.partition(" = ")[0]] = instruction.file, instruction.line
            elif instruction.is_spill and (
                frame := made_by.get(instruction.text[instruction.text.rfind("%") :])
            ):
                row[n] = _charged(instruction, frame)


def _charged(instruction: Instruction, frame: Frame) -> Instruction:
    return Instruction(instruction.opcode, instruction.text, *frame, inferred=True)


def parse_utilization(text: str) -> Utilization:
    # libtpu 0.0.42 to 0.0.53 spell the heading CAPACTIY.
    match = re.search(r"== CAPAC\w+:\n(.+)\n(.+)\n== UTILIZATION:\n([\d\s]*)", text)
    if match is None:
        raise UnreadableDump("its headings were not found")
    units = tuple(name.strip() for name in match[1].split(","))
    try:
        capacity = np.array(match[2].split(), np.int32).reshape(len(units))
        used = np.array(match[3].split(), np.int32).reshape(-1, len(units))
    except ValueError:
        raise UnreadableDump("its rows do not match its heading") from None
    if not len(used):
        raise UnreadableDump("it has no rows")
    return Utilization(units, tuple(capacity.tolist()), used)
