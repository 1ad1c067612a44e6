"""Tidies the words of Pallas and of the compiler, and puts them in a finding."""

import re
from collections.abc import Sequence

from pallas_lab.frontend.export.kernel_sites import KernelSite
from pallas_lab.linter.problems import places
from pallas_lab.program.ir import Frame, Var
from pallas_lab.results.finding import Finding, Location

_MAX_WORDS = 1500
_PREAMBLE = re.compile(
    r"^(?:[A-Z_]{4,}: )?(?:Mosaic failed to compile TPU kernel[^:]*: )?(?:E\d+: \w+:\s*)?"
    r"(?:Pallas encountered an internal verification error.*?Error details: )?"
)
_NOISE = re.compile(
    r"^(?:at location| see current operation): .*\n?"
    r"| ?Please (?:file|report) (?:an issue|a bug) at:?\s+\S+"
    r"|\x1b\[[\d;]*m",  # JAX colours a jaxpr when it runs in a notebook.
    re.MULTILINE,
)


def clean(words: str) -> str:
    return re.sub(r"\n\s*\n", "\n", _NOISE.sub("", _PREAMBLE.sub("", words))).strip()


def cut(text: str) -> str:
    return text if len(text) <= _MAX_WORDS else f"{text[:_MAX_WORDS]}…"


def headline_of(words: str) -> str:
    first = re.split(r"(?<=\w\.) |\n", clean(words), maxsplit=1)[0].rstrip(".")
    if len(first.split()) < 3:  # Some errors are only a type's name.
        return "this operation cannot be compiled"
    return first if len(first) <= 200 else f"{first[:200]}…"


def places_in(site: KernelSite | None, frames: Sequence[Frame], note: str) -> list[Location]:
    if site is None:
        return places(frames, note)
    return places(frames, note, site.name, site.definition, site.frames)


def operand_at(site: KernelSite | None, frames: Sequence[Frame], primitive: str) -> Var | None:
    """The first array that an operation on this line takes, preferring the primitive's own."""
    on_line = [op for op in (site.ops if site and frames else ()) if op.frames[:1] == (frames[0],)]
    on_line.sort(key=lambda op: op.name != primitive)
    taken = (var for op in on_line for var in (*(v.base for v in op.views.values()), *op.inputs))
    return next((var for var in taken if var.shape and var.dtype), None)


def quoting(
    headline: str,
    words: str,
    speaker: str,
    hint: str,
    locations: Sequence[Location],
    site: KernelSite | None,
    brief: str | None = None,
) -> Finding:
    """A rejection. Its message quotes `brief` or else `words`, which its details keep uncut."""
    said = cut(clean(words if brief is None else brief))
    message = headline if said.rstrip(".") == headline else f"{headline}\n{speaker} says: {said}"
    details = {"compiler_message": words, "kernel": site.name if site else None}
    return Finding("compile-error", message, hint, locations=tuple(locations), details=details)
