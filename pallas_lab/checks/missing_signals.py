"""Why a wait that nothing will end was not signalled: a send was skipped, or went elsewhere."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pallas_lab.checks import wording
from pallas_lab.program.ir import Block, Op
from pallas_lab.record.events import Copy, Enter, Step
from pallas_lab.record.run_record import Blocked, Moment, Record
from pallas_lab.results.finding import Location

_NAMED = 3


class Cause(NamedTuple):
    """`cores` should have signalled."""

    explanation: str
    hint: str
    places: list[Location]
    cores: list[int]


class _Credit(NamedTuple):
    at: Moment
    site: int
    semaphore: int


class _Guarded(NamedTuple):
    """An operation that signals, and the conditions around it with the branch that it is in."""

    op: Op
    guards: tuple[tuple[Op, int], ...]


def _credits(record: Record, blocked: Blocked) -> list[_Credit]:
    """To any core's copy of the awaited array of semaphores."""
    var = record.semaphores[blocked.semaphore or 0].var
    return [
        _Credit(at, event.site, semaphore)
        for at, event in record.events()
        for semaphore, _ in record.credits(event)
        if record.semaphores[semaphore].var is var
    ]


def _usual_senders(record: Record, credits: Sequence[_Credit], receiver: int) -> list[int]:
    """Who would send to this core, if it stood to its sender as the others do to theirs."""
    sizes = [size for _, size in record.mesh.axes]
    positions = {device: n for n, device in enumerate(record.mesh.devices)}

    def offset(sender: int, owner: int) -> tuple[object, ...]:
        logs = record.cores[sender], record.cores[owner]
        a, b = (record.mesh.coordinates(positions.get(log.device, 0)).values() for log in logs)
        steps = ((j - i) % size for i, j, size in zip(a, b, sizes, strict=True))
        return (*steps, logs[1].index - logs[0].index)

    pairs = {(one.at.core, record.semaphores[one.semaphore].core) for one in credits}
    counts = collections.Counter(offset(*pair) for pair in pairs)
    ranks = {
        core: (-counts[away], sum(map(bool, away)))
        for core in range(len(record.cores))
        if (away := offset(core, receiver)) in counts
    }
    return sorted(ranks, key=ranks.__getitem__)


def _signallers(
    block: Block, blocked_on: object, guards: tuple[tuple[Op, int], ...] = ()
) -> Iterator[_Guarded]:
    for op in block.ops:
        roles = {"dma_start": ("received", "sent"), "semaphore_signal": ("semaphore",)}
        views = (op.views.get(role) for role in roles.get(op.name, ()))
        if guards and any(view and view.base is blocked_on for view in views):
            yield _Guarded(op, guards)
        for n, inner in enumerate(op.blocks):
            yield from _signallers(inner, blocked_on, guards + ((op, n),) * (op.name == "cond"))


def _names(record: Record, cores: Sequence[int]) -> str:
    named = ", ".join(wording.core_name(record, core) for core in cores[:_NAMED])
    return named + (f" and {len(cores) - _NAMED} more" if len(cores) > _NAMED else "")


def _skipped_this_turn(record: Record, blocked: Blocked, sites: set[int]) -> bool:
    """Whether the core used to run one of these sites before each such wait, and now has not."""
    turns = [False]
    for event in record.cores[blocked.at.core].events:
        if event.site == blocked.site:
            turns.append(False)
        elif isinstance(event, Enter):
            turns = [False]
        turns[-1] |= event.site in sites and not isinstance(event, Step)
    return any(turns) and not turns[-1]


def _skipped(record: Record, blocked: Blocked, credits: Sequence[_Credit]) -> Cause | None:
    kernel, me = record.sites[blocked.site].kernel, blocked.at.core
    var = record.semaphores[blocked.semaphore or 0].var
    branches = {(branch.op, branch.index): n for n, branch in enumerate(record.branches)}
    for op, guards in (
        one for b in (kernel.blocks if kernel else ()) for one in _signallers(b, var)
    ):
        sites = {
            n for n, s in enumerate(record.sites) if (s.name, s.frames) == (op.name, op.frames)
        }
        own = [one for one in credits if one.site in sites]
        runs = collections.Counter(one.at.core for one in own)
        is_local = not op.params.get("peer") or (
            "sent" in op.views and op.views["sent"].base is var
        )
        usual = [me] if is_local else _usual_senders(record, own, me)[:1]
        candidates = usual or [core for core in record.active_cores if core != me] or [me]
        for condition, taken in guards:
            others = [
                branches.get((condition, n)) for n in range(len(condition.blocks)) if n != taken
            ]
            skippers = [
                core
                for core in candidates
                if any(n is not None and record.cores[core].ran[n] for n in others)
                and (
                    runs[core] < max(runs.values(), default=1)
                    or (core == me and _skipped_this_turn(record, blocked, sites))
                )
            ]
            if skippers and op.frames and condition.frames:
                who = _names(record, skippers)
                what = "copy" if op.name == "dma_start" else "signal"
                places = [
                    Location.at(*op.frames[0], f"{who} skipped this {what}"),
                    Location.at(*condition.frames[0], "because of this condition"),
                ]
                lines = dict.fromkeys(f"`{place.source}`" for place in places)
                explanation = f"The {what} that would end the wait was skipped by {who}: "
                explanation += f"{' is under '.join(lines)}."
                hint = f"Skip the wait whenever its {what} is skipped, or always make both."
                return Cause(explanation, hint, places, skippers)
    return None


def _misdirected(record: Record, blocked: Blocked, credits: Sequence[_Credit]) -> Cause | None:
    """A semaphore of the same name that was given more than its core has taken, or waits for."""
    me = blocked.at.core
    stuck = {one.semaphore for one in record.blocked}
    senders = collections.defaultdict(set)
    for one in credits:
        senders[one.semaphore].add(one.at.core)
    waiting = {one.at.core for one in record.blocked if one.semaphore is not None}

    def is_surplus(semaphore: int) -> bool:
        """A core that is itself stuck may just not have come to its wait."""
        info = record.semaphores[semaphore]
        is_explained = info.core in waiting and len(senders[semaphore]) < 2
        return info.left > 0 and semaphore not in stuck and not is_explained

    strays = [one for one in credits if is_surplus(one.semaphore)]
    reaching = {one.at.core for one in credits if one.semaphore == blocked.semaphore}
    strays = [one for one in strays if one.at.core not in reaching]
    if not strays:
        return None
    usual = {core: n for n, core in enumerate(_usual_senders(record, credits, me))}
    stray = min(strays, key=lambda one: usual.get(one.at.core, len(usual)))
    info, sender = record.semaphores[stray.semaphore], wording.core_name(record, stray.at.core)
    what = "copy" if isinstance(record.event(stray.at), Copy) else "signal"
    target = wording.core_name(record, info.core)
    explanation = (
        f"The {what} from {sender} went to {target} instead, where {info.name} is left with "
        "more than was waited for."
    )
    places = wording.locations(record, stray.site, f"{sender} sent this to {target}")
    hint = "Check the device_id: each device must be sent exactly what it waits for."
    return Cause(explanation, hint, places, [stray.at.core])


def find_cause(record: Record, blocked: Blocked) -> Cause | None:
    if blocked.semaphore is None:
        return None
    credits = _credits(record, blocked)
    return _skipped(record, blocked, credits) or _misdirected(record, blocked, credits)
