"""Another core's DMA into a scoped buffer, which must fall within one of its scopes."""

import bisect
import collections
from collections.abc import Iterator

from pallas_lab.checks import wording
from pallas_lab.checks.evidence import Evidence
from pallas_lab.checks.stops import findings_of
from pallas_lab.record.events import Copy, Free, Open
from pallas_lab.record.faults import Fault
from pallas_lab.record.run_record import Moment
from pallas_lab.results.finding import Finding

_ELSEWHERE = "That memory may then belong to another buffer."


def _faults(evidence: Evidence) -> Iterator[tuple[Moment, Fault]]:
    record, ordering = evidence.record, evidence.ordering
    opens: dict[int, list[int]] = collections.defaultdict(list)
    frees: dict[int, list[int]] = collections.defaultdict(list)
    for at, event in record.events():
        if isinstance(event, (Open, Free)):
            (opens if isinstance(event, Open) else frees)[event.buffer].append(at.position)
    for at in map(Moment._make, ordering.copies):
        copy = record.event(at)
        if not isinstance(copy, Copy) or copy.target not in opens:
            continue
        if (owner := record.buffers[copy.target].core) == at.core:
            continue
        waits = (
            ordering.first_after(end, owner) for end in evidence.completion.arrived.get(at, ())
        )
        done = min((wait for wait in waits if wait is not None), default=None)
        ends, starts = frees[copy.target], opens[copy.target]
        scope = len(ends) if done is None else bisect.bisect_left(ends, done)
        what = record.buffers[copy.target].describe(copy.target_region) + wording.on(record, owner)
        if scope == len(starts):
            message = f"{what} may be freed while a DMA uses it\n{_ELSEWHERE}"
            yield at, Fault("race", copy.site, message, "Wait for the DMA inside the scope.")
        elif not ordering.before([(owner, starts[scope])], *at):
            message = f"{what} may be written before its scope opens\n{_ELSEWHERE}"
            hint = "Have the receiver signal from inside the scope, or use scratch_shapes."
            yield at, Fault("unsynchronized-entry", copy.site, message, hint, severity="warning")


def find(evidence: Evidence) -> list[Finding]:
    record = evidence.record
    has_scopes = any(
        site.name == "release" and site.kernel and site.kernel.params["kernel"].has_peers
        for site in record.sites
    )
    return (
        findings_of(record, list(_faults(evidence))) if has_scopes and evidence.checks_order else []
    )
