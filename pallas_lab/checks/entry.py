"""`unsynchronized-entry`: a remote operation on a peer that may not be in the kernel."""

from collections.abc import Iterator
from typing import NamedTuple

from pallas_lab.checks import wording
from pallas_lab.checks.evidence import Evidence
from pallas_lab.record.events import Copy, Enter, Exit, Signal, Wait
from pallas_lab.record.run_record import Moment, Record
from pallas_lab.record.storage import BufferInfo, CallId, SemaphoreInfo
from pallas_lab.results.finding import Finding

_HINTS = {
    "entered": "Before any remote operation, signal the barrier semaphore of each device that will "
    "write to this one, and wait for as many signals.",
    "left": "Have the peer wait for it before the kernel ends.",
}


class _Remote(NamedTuple):
    """An operation on another device.

    Attributes:
      peer: The core whose memory it reaches.
      call: The kernel call that makes it.
      origin: The call in which that memory came to be.
    """

    at: Moment
    event: Copy | Signal
    peer: int
    call: CallId
    origin: CallId


class _Violation(NamedTuple):
    remote: _Remote
    side: str


def _remote_operations(record: Record) -> tuple[list[_Remote], dict[tuple[type, int, CallId], int]]:
    """Also gives the position at which each core enters and leaves each call."""
    found, bounds = [], {}
    target: BufferInfo | SemaphoreInfo
    for core, log in enumerate(record.cores):
        for position, event in enumerate(log.events):
            if type(event) is Enter or type(event) is Exit:
                call = event.call
                bounds[type(event), core, call] = position
            elif type(event) is Copy or type(event) is Signal:
                if isinstance(event, Copy):
                    target = record.buffers[event.target]
                elif (target := record.semaphores[event.semaphore]).kind == "barrier":
                    continue
                if record.cores[target.core].device != log.device:
                    origin = target.origin or call
                    found.append(_Remote(Moment(core, position), event, target.core, call, origin))
    return found, bounds


def _violations(evidence: Evidence) -> Iterator[_Violation]:
    record, ordering = evidence.record, evidence.ordering
    found, bounds = _remote_operations(record)
    for remote in found:
        at, event, peer, call, origin = remote
        first = peer - record.cores[peer].index
        entry, end = bounds.get((Enter, first, origin)), bounds.get((Exit, first, call))
        if entry is None or not ordering.before([(first, entry)], *at):
            yield _Violation(remote, "entered")
        elif end is not None and call not in record.open_calls:
            is_copy = isinstance(event, Copy)
            done = evidence.completion.arrived.get(at, ()) if is_copy else (at,)
            if (event.uses() or not is_copy) and not ordering.before(done, first, end):
                yield _Violation(remote, "left")


def _reuses_barrier(record: Record, core: int) -> bool:
    calls: dict[int, set[CallId]] = {}
    for event in record.cores[core].events:
        if isinstance(event, Enter):
            call = event.call
        elif isinstance(event, Wait) and record.semaphores[event.semaphore].kind == "barrier":
            calls.setdefault(event.semaphore, set()).add(call)
    return any(len(users) > 1 for users in calls.values())


def _finding(record: Record, group: list[_Violation]) -> Finding:
    (at, event, peer, _, _), side = group[0]
    sender = wording.core_name(record, at.core)
    if isinstance(event, Copy):
        act = f"writes to {record.buffers[event.target].describe(event.target_region)}"
    else:
        act = f"signals {record.semaphores[event.semaphore].name}"
    state = "may not have entered" if side == "entered" else "may have left"
    headline = f"{sender} {act} on {record.cores[peer].device_name}, which {state} the kernel"
    names = wording.devices(record, (violation.remote.at.core for violation in group))
    text = wording.message(headline, "That memory may then belong to another operation.", names)
    places = wording.locations(record, event.site, f"from {sender}{wording.when(record, at)}")
    hint = _HINTS[side]
    if side == "entered" and _reuses_barrier(record, at.core):
        hint += (
            " Kernels that share a collective_id can take each other's signals: give each its own."
        )
    details = wording.moments(at)
    return Finding("unsynchronized-entry", text, hint, "error", names, tuple(places), details)


def find(evidence: Evidence) -> list[Finding]:
    record = evidence.record
    if not evidence.checks_order or record.cores[0].device == record.cores[-1].device:
        return []
    groups = wording.grouped(
        _violations(evidence), lambda v: (wording.lines(record, v.remote.event.site), v.side)
    )
    return [_finding(record, group) for group in groups]
