"""The exceptions that Pallas Lab raises."""

import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple


class PallasLabError(Exception):
    """A wrong call. The message says what to do instead."""


class KernelError(PallasLabError):
    """A kernel has error findings, and the caller asked for an exception.

    Attributes:
      findings: The error findings, likeliest cause first.
      result: The run or compile report that holds them.
    """

    def __init__(self, findings: Sequence[Any], result: Any = None) -> None:
        super().__init__("\n\n".join(map(str, findings)))
        self.findings = list(findings)
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.findings,)


class Crash(NamedTuple):
    """An exception in Pallas Lab's own code, kept for an `internal-error` finding."""

    headline: str
    traceback: str

    @classmethod
    def of(cls, operation: str, error: BaseException) -> "Crash":
        reason = str(error).strip().partition("\n")[0][:200]
        headline = f"Pallas Lab failed on {operation} ({type(error).__name__}: {reason})"
        return cls(headline, "".join(traceback.format_exception(error)))
