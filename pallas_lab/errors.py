"""The exceptions that Pallas Lab raises."""

import functools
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
        return KernelError, (self.findings,)

    @staticmethod
    @functools.cache
    def also(kind: type[Exception]) -> type["KernelError"]:
        """For a kernel that Pallas refuses, so that code which expects its exception catches it."""
        return type("KernelError", (KernelError, kind), {"__module__": __name__})


class Crash(NamedTuple):
    """An exception in Pallas Lab's own code, kept for an `internal-error` finding."""

    headline: str
    traceback: str

    @classmethod
    def of(cls, operation: str, error: BaseException) -> "Crash":
        reason = str(error).strip().partition("\n")[0][:200]
        headline = f"Pallas Lab failed on {operation} ({type(error).__name__}: {reason})"
        return cls(headline, "".join(traceback.format_exception(error)))
