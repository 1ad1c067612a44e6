"""How findings name lines, moments and devices."""

import collections
import sysconfig
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from pallas_lab.program.ir import Frame
from pallas_lab.record.events import Clear, Work
from pallas_lab.record.run_record import Moment, Record
from pallas_lab.results.finding import Location
from pallas_lab.text import plural

T = TypeVar("T")
_INSTALLED = sysconfig.get_path("purelib")


def locations(
    record: Record, site: int, note: str, frames: Sequence[Frame] | None = None
) -> list[Location]:
    """A site's own line, then its callers, up to the first that the author can edit."""
    place = record.sites[site]
    frames = (place.frames if frames is None else frames) or (
        place.kernel.frames if place.kernel else ()
    )
    if not frames:
        return []
    found = [Location.at(*frames[0], note)]
    outside = place.kernel.frames if place.kernel else frames
    callers = [
        Location.at(*frame, "called from here") for frame in frames[1:] if frame not in outside
    ]
    found += [caller for caller in callers if not caller.source.startswith(("@", "def "))][:2]
    if all(location.file.startswith(_INSTALLED) for location in found):
        own = [frame for frame in frames[1:] if not frame[0].startswith(_INSTALLED)]
        found += [Location.at(*frame, "called from here") for frame in own[:1]]
    return found


def lines(record: Record, site: int) -> Hashable:
    """Equal for sites that an author sees as one, such as the turns of an unrolled loop."""
    place = record.sites[site]
    return place.frames[:1], place.name, place.role, place.refs


def at_step(step: tuple[int, ...]) -> str:
    return f", grid step {step[0] if len(step) == 1 else step}" if step else ""


def when(record: Record, at: Moment, site: int | None = None, step: tuple[int, ...] = ()) -> str:
    """`, grid step (1, 2)` or `, step 3` of a loop; nothing for a line that runs once."""
    if step := step or record.grid_step(at):
        return at_step(step)
    happened = record.cores[at.core].events
    site = happened[at.position].site if site is None else site
    same = {n for n in range(len(record.sites)) if lines(record, n) == lines(record, site)}
    turns = [
        position
        for position, event in enumerate(happened)
        if event.site in same and not isinstance(event, Clear | Work)
    ]
    earlier = sum(position < at.position for position in turns)
    return f", step {earlier}" if earlier or len(turns) > 1 else ""


def several_cores(record: Record) -> bool:
    return len(record.active_cores) > 1 or len(record.mesh.devices) > 1


def core_name(record: Record, core: int) -> str:
    log = record.cores[core]
    if len(record.mesh.devices) > 1:
        return log.name if record.uses_second_cores else log.device_name
    return str(log.place) if several_cores(record) else "the core"


def on(record: Record, core: int) -> str:
    """` on x=2`, or nothing if there is one core."""
    return f" on {core_name(record, core)}" if several_cores(record) else ""


def devices(record: Record, cores: Iterable[int]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(record.cores[core].device_name for core in sorted(cores)))


def message(headline: str, explanation: str, names: Sequence[str]) -> str:
    others = f"Same on {plural(len(names) - 1, 'other device')}." if len(names) > 1 else ""
    return "\n".join(filter(None, [headline, " ".join(filter(None, [explanation, others]))]))


def moments(*ats: Moment) -> dict[str, Any]:
    """The details by which the debugger finds a finding's events."""
    return {"moments": [{"lane": at.core, "event": at.position} for at in ats]}


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
