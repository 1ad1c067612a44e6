"""`unwaited-dma` and `semaphore-leak`: counts that are left over."""

from pallas_lab.checks import wording
from pallas_lab.checks.evidence import Evidence
from pallas_lab.record.events import Copy, Wait
from pallas_lab.record.run_record import Moment, Record
from pallas_lab.results.finding import Finding
from pallas_lab.text import plural


def _finding(record: Record, group: list[int], at: Moment, wait: Wait | None) -> Finding:
    """`at` is the last credit of the group's first semaphore, and `wait` its last wait."""
    semaphore, event = record.semaphores[group[0]], record.event(at)
    is_dma = semaphore.kind == "dma"
    verb, unit = (
        "started" if isinstance(event, Copy) else "signalled",
        "byte" if is_dma else "signal",
    )
    note = f"last {verb}{wording.on(record, at.core)}{wording.when(record, at)}"
    places = wording.locations(record, event.site, note)
    if wait:
        note = f"last wait, which takes {plural(wait.taken, unit)}"
        places += wording.locations(record, wait.site, note)
    end = "the program" if semaphore.kind == "barrier" else "the kernel"
    headline = (
        f"{semaphore.name}{wording.on(record, semaphore.core)} still holds "
        f"{plural(semaphore.left, unit)} when {end} ends"
    )
    why = "The next kernel to use it would start with that count."
    hint = "Wait for exactly as many signals as are sent."
    if is_dma:
        call = "wait_send()" if isinstance(event, Copy) and event.sent == group[0] else "wait()"
        why = "A DMA may still be running then."
        hint = f"Call {call} once for each copy, with a descriptor of its size."
    names = wording.devices(record, (record.semaphores[each].core for each in group))
    kind, text = (
        "unwaited-dma" if is_dma else "semaphore-leak",
        wording.message(headline, why, names),
    )
    return Finding(kind, text, hint, "error", names, tuple(places), wording.moments(at))


def find(evidence: Evidence) -> list[Finding]:
    record = evidence.record
    semaphores = record.semaphores
    leaked = [n for n, semaphore in enumerate(semaphores) if semaphore.left]
    if record.outputs is None or not leaked:
        return []
    credits: dict[int, Moment] = {}
    waits: dict[int, Wait] = {}
    for at, event in record.events():
        if isinstance(event, Wait):
            waits[event.semaphore] = event
        for semaphore, _ in record.credits(event):
            credits[semaphore] = at

    def sameness(n: int) -> object:
        return semaphores[n].var.name, wording.lines(record, record.event(credits[n]).site)

    leaked.sort(key=lambda n: (semaphores[n].core, credits[n], semaphores[n].name))
    groups = wording.grouped(leaked, sameness)
    return [_finding(record, group, credits[group[0]], waits.get(group[0])) for group in groups]
