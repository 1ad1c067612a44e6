"""`# pallas-lab: allow KIND[, KIND]` at the end of a line accepts the findings that name it."""

import contextlib
import dataclasses
import functools
import io
import linecache
import re
import tokenize
from collections.abc import Iterable

from pallas_lab.results.finding import Finding

NEVER_ALLOWED = "internal-error"
_COMMENT = re.compile(r"#\s*pallas-lab\s*:\s*allow\s+([\w-]+(?:\s*,\s*[\w-]+)*)", re.IGNORECASE)


@functools.lru_cache(maxsize=64)
def _comments(text: str) -> dict[int, tuple[str, ...]]:
    found = {}
    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # The file may be half edited.
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type == tokenize.COMMENT and (match := _COMMENT.search(token.string)):
                found[token.start[0]] = tuple(re.findall(r"[\w-]+", match[1].lower()))
    return found


def allowances(file: str) -> dict[int, tuple[str, ...]]:
    """The kinds that each line of a file or cell allows."""
    text = "".join(linecache.getlines(file))
    return _comments(text) if _COMMENT.search(text) else {}


def with_comments_applied(findings: Iterable[Finding]) -> list[Finding]:
    def is_allowed(finding: Finding) -> bool:
        kinds = (allowances(place.file).get(place.line, ()) for place in finding.locations)
        return finding.kind != NEVER_ALLOWED and any(finding.kind in each for each in kinds)

    return [dataclasses.replace(f, allowed=True) if is_allowed(f) else f for f in findings]
