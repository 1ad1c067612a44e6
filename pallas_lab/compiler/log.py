"""The steps of a compilation, with their durations."""

import dataclasses
import re
from collections.abc import Callable

from pallas_lab.text import table_text, time_text


@dataclasses.dataclass(frozen=True)
class LogEntry:
    """One step or warning.

    Attributes:
      stage: `trace`, `lower`, `lint`, `start` (of the worker), `compile` or `warning`.
      seconds: How long it took. 0 for a warning.
      cached: Whether an earlier result was reused.
    """

    stage: str
    seconds: float = 0.0
    message: str = ""
    cached: bool = False


class Log(list[LogEntry]):
    """A list of `LogEntry` that prints as a table."""

    @property
    def warnings(self) -> list[str]:
        return [entry.message for entry in self if entry.stage == "warning"]

    def __repr__(self) -> str:
        return table_text(
            [
                (
                    entry.stage,
                    "" if entry.stage == "warning" else time_text(entry.seconds),
                    "cached" if entry.cached else "",
                    entry.message,
                )
                for entry in self
            ],
            right=(1,),
        )


# `lab.compile` works in another process, unseen by JAX's monitoring, so it reports here.
listeners: list[Callable[[str, Log], None]] = []

_PREFIX = re.compile(r"^[WEF]\d{4} [\d:.]+ +\d+ \S+\] ")
_ROUTINE = re.compile(r"^I\d{4} |absl::InitializeLog|^\s*$")


def compiler_warnings(output: str, most: int = 20) -> list[LogEntry]:
    """The distinct lines that the compiler printed, without time stamps and routine notices."""
    lines = (_PREFIX.sub("", line) for line in output.splitlines() if not _ROUTINE.search(line))
    return [LogEntry("warning", message=line[:400]) for line in list(dict.fromkeys(lines))[:most]]
