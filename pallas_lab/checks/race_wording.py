"""What a race may do, why nothing prevents it, and how it is usually repaired."""

from typing import NamedTuple

from pallas_lab.checks import wording
from pallas_lab.checks.race_search import Access, Race
from pallas_lab.program.ir import CoreKind
from pallas_lab.record import regions
from pallas_lab.record.events import ATOMIC, BY_DMA, WRITES, Copy, Use, Wait
from pallas_lab.record.run_record import Record

_CREDIT_HINT = (
    "Have the receiver signal a semaphore when it is free, and wait on that before sending."
)
_BARRIER_HINT = "Await the copies, and put plsc.subcore_barrier() between the two."
_EARLY_READ = "may be read before its DMA has arrived"


class Diagnosis(NamedTuple):
    what: str
    why: str
    hint: str


def _is_remote(record: Record, access: Access) -> bool:
    return (
        record.cores[access.core].device != record.cores[record.buffers[access.buffer].core].device
    )


def _copy(record: Record, access: Access) -> Copy:
    event = record.event(access.at)
    assert isinstance(event, Copy)
    return event


def note(record: Record, access: Access) -> str:
    where = wording.on(record, access.core) + wording.when(record, access.at)
    verbs = {Use.FREE: "freed", Use.ADD: "atomic add", Use.DMA_ADD: "add"}
    verb = verbs.get(access.use, "write" if access.writes else "read")
    if access.use not in BY_DMA:
        return f"{verb}{where}"
    if _is_remote(record, access):
        return f"remote write{where.replace(' on', ' from', 1)}"
    role = record.sites[access.site].role
    return f"pipeline {role}{where}" if role else f"DMA {verb}{where}"


def _shared_semaphore(record: Record, dma: Access, other: Access) -> str | None:
    """The semaphore's name, if the other core did wait on it but other bytes could end the wait."""
    copy = _copy(record, dma)
    semaphore = copy.received if dma.writes or copy.sent is None else copy.sent
    if semaphore is None or record.semaphores[semaphore].core != other.core:
        return None
    earlier = enumerate(record.cores[other.core].events[: other.position])
    waits = [(n, e.taken) for n, e in earlier if isinstance(e, Wait) and e.semaphore == semaphore]
    sizes = [
        (at, amount)
        for at, event in record.events()
        if isinstance(event, Copy)
        for credited, amount in record.credits(event)
        if credited == semaphore
    ]
    if dma.core == other.core:
        waited = bool(waits) and waits[-1][0] > dma.position
    else:
        owed = sum(size for at, size in sizes if at.core == dma.core and at <= dma.at)
        waited = sum(taken for _, taken in waits) >= owed
    return record.semaphores[semaphore].name if waited and len(sizes) > 1 else None


def _held_data(record: Record, race: Race) -> bool:
    """Whether either core had written the region before."""
    return any(
        buffer == race.buffer and use in WRITES and regions.intersection(region, race.region)
        for access in (race.first, race.second)
        for event in record.cores[access.core].events[: access.position]
        for buffer, region, use in event.uses()
    )


def _on_one_core(record: Record, race: Race, dma: Access, what: str) -> Diagnosis:
    if _is_remote(record, dma):
        why = "The sender's wait() does not tell it that its copy has arrived."
        return Diagnosis(what, why, _CREDIT_HINT)
    copy, buffer = _copy(record, dma), record.buffers[race.buffer]
    if copy.ids and copy.ids[0] == race.buffer:
        why = "An indirect copy is taken to read its list of ids until it is awaited."
        return Diagnosis(what, why, "Call the copy's wait() first, or use a second list.")
    wait = "wait_send()" if not dma.writes and copy.sent is not None else "wait()"
    hint = f"Call the copy's {wait} first"
    if dma.writes and race.region != regions.whole(buffer.var.shape):
        hint += ", or copy into a slot that is not in use"
    return Diagnosis(what, "Nothing waits for the DMA in between.", f"{hint}.")


def _subcore_hint(record: Record, race: Race) -> str:
    first, second, _ = race
    if second.writes and ATOMIC.isdisjoint([first.use, second.use]):
        return "Give each subcore its own part, or add atomically with add=True."
    if record.cores[first.core].place.group == record.cores[second.core].place.group:
        return _BARRIER_HINT
    return (
        "Await the copies, then signal a semaphore that the other waits on. subcore_barrier() "
        "does not reach another SparseCore."
    )


def diagnose(record: Record, race: Race) -> Diagnosis:
    first, second, _ = race
    if Use.FREE in (first.use, second.use):
        why = "Its memory may be given to something else once its scope ends."
        return Diagnosis(
            "may be freed while a DMA uses it", why, "Wait for the DMA inside the scope."
        )
    dmas = [access for access in (first, second) if access.use in BY_DMA]
    is_local = first.core == second.core
    dma = min(dmas, key=lambda a: a.at, default=None) if is_local else next(iter(dmas), None)
    if second.writes:
        what = "may be written twice at once"
    elif first.use is Use.DMA_WRITE and second.use is Use.LOAD and is_local:
        what = _EARLY_READ
    else:
        what = "may be overwritten while it is being read"
    if dma and (semaphore := _shared_semaphore(record, dma, second if dma is first else first)):
        why = f"Another DMA also signals {semaphore}, and its bytes "
        why += "can satisfy the wait for this one."
        hint = "Give each DMA in flight its own semaphore, or wait for all of them first."
        return Diagnosis(_EARLY_READ if dma is first and not second.writes else what, why, hint)
    if is_local and dma:
        return _on_one_core(record, race, dma, what)
    if all(record.sites[access.site].name == "block_copy" for access in (first, second)):
        hint = 'Mark an axis "parallel" only if its steps write different blocks.'
        return Diagnosis(what, "Each core keeps a block of its own, and both write it back.", hint)
    writer, reader = (wording.core_name(record, access.core) for access in (first, second))
    logs = [record.cores[access.core] for access in (first, second)]
    if all(log.place.kind is CoreKind.VECTOR for log in logs) and logs[0].device == logs[1].device:
        what = what if second.writes else "may be read while it is being written"
        return Diagnosis(
            what, f"Nothing orders {writer} and {reader}.", _subcore_hint(record, race)
        )
    if not second.writes and not _held_data(record, race):
        hint = "Read it only after wait_recv(), or after a barrier that follows the write."
        why = f"Nothing makes {reader} wait for {writer}'s write."
        return Diagnosis("may be read before it has arrived", why, hint)
    return Diagnosis(
        what, f"Nothing makes {writer} wait until {reader} has finished with it.", _CREDIT_HINT
    )
