"""Finds the collectives in a partitioned HLO module."""

import dataclasses
import math
import re
from collections.abc import Iterator

import numpy as np

from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.partitioning.partitioner import MARK
from pallas_lab.timing.collective_costs import XLA_NAMES

_KINDS = set(XLA_NAMES.values())
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?(%?[\w.-]+) = (.*?) ([\w-]+)\((.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"


@dataclasses.dataclass(frozen=True)
class HloCollective:
    """Attributes:
    groups: Of positions in the mesh. For a permutation, pairs of a source and a target.
    size_bytes: Of the result on one device.
    mark: The number of the equation that it serves, if that is known.
    """

    kind: str
    groups: list[list[int]]
    size_bytes: int
    mark: int | None


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))


def _size_bytes(type_text: str) -> int:
    arrays = _ARRAY.findall(type_text)
    return sum(math.prod(_numbers(shape)) * int(bits or 8) for _, bits, shape in arrays) // 8


def _iota(shape: str, order: str | None) -> np.ndarray:
    sizes = _numbers(shape)
    devices = np.arange(math.prod(sizes))
    return devices.reshape(sizes).transpose(_numbers(order)).ravel() if order else devices


def _along_axes(text: str) -> list[list[int]]:
    """`mesh['a'=2,'b'=4], device_ids=(...) {'b':(1)2}`: the axes, or parts of them, that vary."""
    mesh, _, rest = text.partition("]")
    sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", mesh)}
    order, _, varying = rest.partition("{")
    count = math.prod(sizes.values())
    devices = np.arange(count)
    if match := re.search(_IOTA, order):
        devices = _iota(match[1], match[2])
    elif _numbers(order):
        devices = np.array(_numbers(order))
    where = dict(zip(sizes, np.indices(tuple(sizes.values())).reshape(len(sizes), -1), strict=True))
    members = 1
    for name, before, size in re.findall(
        r"'([^']*)'(?::\((\d+)\)(\d+))?", varying.partition("}")[0]
    ):
        length = int(size or sizes[name])
        step = sizes[name] // (int(before or 1) * length)
        where[name] = where[name] - where[name] // step % length * step
        members *= length
    group = np.ravel_multi_index(tuple(where.values()), tuple(sizes.values()))
    return devices[np.argsort(group, kind="stable")].reshape(-1, members).tolist()


def groups_in(attributes: str, device_count: int) -> list[list[int]]:
    text = re.split("replica_groups=|source_target_pairs=", attributes)[-1]
    if text.startswith("mesh["):
        return _along_axes(text)
    if match := re.match(rf"\[(\d+),(\d+)\]<={_IOTA}", text):
        return _iota(match[3], match[4]).reshape(int(match[1]), int(match[2])).tolist()
    if match := re.match(r"\{((?:\{[\d,]*\},?)*)\}", text):
        listed = [_numbers(group) for group in re.findall(r"\{[\d,]*\}", match[1])]
        return listed or [list(range(device_count))]
    raise PallasLabError(f"Cannot read the groups of a collective: {text[:80]}")


def collectives_in(hlo: str, device_count: int) -> Iterator[HloCollective]:
    instructions = _INSTRUCTION.findall(hlo)
    marks = {
        name: int(found[-1]) for name, *_, rest in instructions if (found := MARK.findall(rest))
    }
    # The reshard of an argument is unmarked, and is put down to what first uses its result.
    wanted_by: dict[str, int] = {}
    for name, _, _, rest in reversed(instructions):
        if (mark := marks.get(name, wanted_by.get(name))) is not None:
            wanted_by.update(dict.fromkeys(re.findall(r"%[\w.-]+", rest.partition(")")[0]), mark))
    for name, type_text, kind, rest in instructions:
        if kind in _KINDS:
            groups, mark = groups_in(rest, device_count), marks.get(name, wanted_by.get(name))
            yield HloCollective(kind, groups, _size_bytes(type_text), mark)
