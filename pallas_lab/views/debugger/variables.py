"""Answers the page's steps, and its questions about variables, from replays of a live run."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pallas_lab.errors import PallasLabError
from pallas_lab.program.ir import Var
from pallas_lab.record.run_record import Moment
from pallas_lab.results.named_value import exact_text
from pallas_lab.stepping.breakpoints import Breakpoint, Condition
from pallas_lab.stepping.provenance import origin
from pallas_lab.stepping.stepper import Position, Reading, Stepper
from pallas_lab.views.debugger.values import plane, real, spread
from pallas_lab.views.host import Payload

_TABLE = (8, 8)
_PICTURE = (48, 128)
_SUMMARISED_ELEMENTS = 1 << 20
Request = Mapping[str, Any]


def _not_finite(array: np.ndarray) -> np.ndarray:
    return ~np.isfinite(array if array.dtype.kind in "biufc" else array.astype(np.float32))


def _summary(array: np.ndarray) -> dict[str, Any]:
    if array.size > _SUMMARISED_ELEMENTS:
        return {"text": ""}
    odd = _not_finite(array)
    if array.size <= 1 or array.dtype.kind == "c":
        return {"text": ", ".join(map(exact_text, array.flat[:2])), "not_finite": int(odd.sum())}
    finite = array[~odd] if odd.any() else array.ravel()
    numbers = finite if finite.dtype.kind in "biuf" else finite.astype(np.float32)
    ends = (finite[numbers.argmin()], finite[numbers.argmax()]) if finite.size else ()
    return {"text": " … ".join(dict.fromkeys(map(exact_text, ends))), "not_finite": int(odd.sum())}


def _index(typed: object, shape: tuple[int, ...]) -> tuple[int, ...]:
    """`typed` is what the user wrote, or the index in another array, which is made to fit."""
    if not isinstance(typed, str):
        given = [0] * len(shape) + list(typed if isinstance(typed, list) else ())
        fitted = zip(given[len(given) - len(shape) :], shape, strict=True)
        return tuple(min(max(int(n), 0), size - 1) for n, size in fitted)
    try:
        index = [int(word) for word in typed.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        index = [*shape, 0]
    if len(index) > len(shape) or any(not -s <= n < s for n, s in zip(index, shape, strict=False)):
        raise PallasLabError(f"[{typed.strip('[]() ')}] is no index into the shape {list(shape)}.")
    return tuple(n % size for n, size in zip(index + [0] * len(shape), shape, strict=False))


def _next_not_finite(array: np.ndarray, index: tuple[int, ...]) -> tuple[int, ...]:
    found = np.flatnonzero(_not_finite(array))
    if not found.size:
        raise PallasLabError("Every element is finite.")
    later = np.searchsorted(
        found, np.ravel_multi_index(index, array.shape) if index else 0, "right"
    )
    return tuple(map(int, np.unravel_index(found[later % found.size], array.shape)))


def _table(array: np.ndarray, index: tuple[int, ...]) -> dict[str, Any]:
    """The page of the last two axes that holds an element."""
    sheet = np.atleast_2d(array[index[:-2]])
    top, left = (n - n % size for n, size in zip((0, 0, *index)[-2:], _TABLE, strict=True))
    page = sheet[top : top + _TABLE[0], left : left + _TABLE[1]]
    return {"top": top, "left": left, "cells": [list(map(exact_text, row)) for row in page]}


class Variables:
    def __init__(
        self, stepper: Stepper, files: Sequence[str], time_ns: Callable[[int, int], float]
    ) -> None:
        """`files` are the paths of the page's listings, and `time_ns` places an event."""
        self._stepper, self._files, self._time_ns = stepper, list(files), time_ns
        self._numbered: dict[int, Var] = {}
        self._lock = threading.Lock()

    def answer(self, request: Request) -> Payload:
        with self._lock:
            return self._value(request["value"]) if "value" in request else self._go(request["go"])

    def _row(self, reading: Reading) -> dict[str, Any]:
        name, var, (lane, time) = reading
        self._numbered[var.number] = var
        held = self._stepper.read(var, reading.at)
        kind = f"{var.dtype.name}{list(var.shape) if var.shape else ''}"
        row = {"name": name, "id": var.number, "lane": lane, "time": time, "space": var.space}
        lack = {"text": "" if var.space else "not computed"}
        return row | {"type": kind} | (_summary(held[1]) if held else lack)

    def _reading(self, row: Request) -> Reading:
        at = self._stepper.checked(row["lane"], row["time"])
        return Reading(row["name"], self._numbered[row["id"]], at)

    def _place(self, file: str, line: int) -> dict[str, int]:
        return {"file": self._files.index(file) if file in self._files else -1, "line": line}

    def _stop(self, at: Position) -> dict[str, Any]:
        point = self._stepper.point(at)

        def rows(named: Sequence[tuple[str, Var]]) -> list[dict[str, Any]]:
            return [self._row(Reading(name, var, at)) for name, var in named if var.dtype]

        frames = [
            {"function": one.function, "rows": rows(one.variables())} | self._place(*one[1:3])
            for one in reversed(point.stack)
        ]
        named = sum(len(one.variables()) for one in point.stack)
        made = self._stepper.made_by_line(at) if point.kind != "end" else []
        return {
            "lane": at.core,
            "time": at.time,
            "time_ns": self._time_ns(*self._stepper.event(at)),
            "step": self._stepper.grid_step(at),
            "is_end": point.kind == "end",
            "frames": frames,
            "refs": rows(point.variables()[named:]),
            "made": list(map(self._row, made)),
        }

    def _start(self, request: Request) -> Position:
        stepper, lane = self._stepper, request["lane"]
        if "time" in request:
            at = stepper.stop_before(stepper.checked(lane, request["time"]))
        else:
            cores = [lane, *range(len(stepper.paths))] if request["how"] == "run" else [lane]
            moments = (Moment(core, request["event"] * (core == lane)) for core in cores)
            at = next(filter(None, map(stepper.at_event, moments)), None)
        if at is None:
            raise PallasLabError("This core runs no line of a kernel. Follow another.")
        return at

    def _moved(self, at: Position, request: Request) -> tuple[Position | None, str]:
        """Also gives what to say: of the new position, or of why there is none."""
        stepper, how, direction = self._stepper, request["how"], request.get("direction", 1)
        way = "later" if direction > 0 else "earlier"
        if how == "line":
            found = stepper.at_line(at, self._files[request["file"]], request["line"])
            return found, "" if found else f"This core computes nothing on line {request['line']}."
        if how == "run":
            marks = [
                Breakpoint(self._files[one["file"]], one["line"], Condition(one["condition"]))
                for one in request["breakpoints"]
            ]
            found = stepper.run(at, direction, marks, leaves="time" in request)
            none = (
                f"No {way} breakpoint is met."
                if marks
                else "Click a line's number to set a breakpoint."
            )
            return found, "Stopped at a breakpoint." if found else none
        if how == "write":
            reading = self._reading(request["row"])
            element = f"{reading.name}{request['index']}"
            if not (write := stepper.to_write(reading, request["index"], at, direction)):
                return None, f"There is no {way} write of {element}."
            role = stepper.record.sites[stepper.record.event(write[1]).site].role
            writer = f"The {role} of the pipeline" if role else "This line"
            return write[0], f"{writer} writes {element}."
        if how == "stay" or "time" not in request:  # The first step only finds the cursor's line.
            return at, ""
        found = stepper.step(at, how, direction)
        return found, "" if found else f"This core runs no {way} line."

    def _go(self, request: Request) -> Payload:
        start = self._start(request)
        found, note = self._moved(start, request)
        return Payload({"stop": self._stop(found or start), "moved": bool(found), "note": note})

    def _value(self, request: Request) -> Payload:
        reading = self._reading(request["row"])
        held = self._stepper.read(reading.var, reading.at, insists=True)
        if held is None or not math.prod(reading.var.shape):
            raise PallasLabError(f"{reading.name} holds nothing here.")
        array = held[1]
        index = _index(request.get("index"), array.shape)
        index = _next_not_finite(array, index) if request.get("not_finite") else index
        data: dict[str, Any] = {
            "index": index,
            "shape": array.shape,
            "text": exact_text(array[index]),
        }
        data |= _table(array, index)
        if made := origin(self._stepper, reading):
            line = self._stepper.point(made.at).stack[-1] if made.at else None
            data["origin"] = {
                "operation": made.operation,
                "time": made.at and made.at.time,
                "line": line and line.line,
                "operands": list(map(self._row, made.operands)),
            }
        sheet = plane(array[index[:-2]])
        picture = real(sheet[np.ix_(*map(spread, sheet.shape, _PICTURE))])
        return Payload(data, {} if picture is None else {"picture": picture})
