"""Small random protocols of DMAs and semaphores, and their races by brute force.

Each device runs a list of steps. `("copy", peer, source, target, semaphore)` starts a DMA between
slots, which credits `semaphore` on the peer and one of its own on the sender. A DMA reads its
source, writes its target and gives each credit in two halves, at any moment after it starts.

Subcores also have `("barrier",)`, `("add", peer, slot)`, which is atomic, and
`("stream", use, slot, number)`: a DMA that reads, writes or adds to a slot of their shared memory.
"""

import random

SLOTS, SEMAPHORES, HALVES = 3, 2, 2
USES = "read", "write", "add"


def generate(rng: random.Random):
    """Adds whole operations in one order, so that most protocols can finish."""
    count = rng.choice([2, 2, 3])
    programs, owed = [[] for _ in range(count)], []
    for number in range(rng.randint(3, 7)):
        device, choice = rng.randrange(count), rng.random()
        peer = rng.randrange(count)
        if choice < 0.4:
            source, target = rng.sample(range(SLOTS), 2)
            semaphore = rng.randrange(SEMAPHORES)
            programs[device].append(("copy", peer, source, target, semaphore, number))
            owed += [
                (peer, ("wait", ("received", semaphore))),
                (device, ("wait", ("sent", number))),
            ]
        elif choice < 0.65:
            semaphore = rng.randrange(SEMAPHORES)
            programs[device].append(("signal", peer, semaphore))
            owed.append((peer, ("wait", ("regular", semaphore))))
        else:
            programs[device].append((rng.choice(["read", "write"]), rng.randrange(SLOTS)))
        while owed and rng.random() < 0.7:
            waiter, step = owed.pop(rng.randrange(len(owed)))
            programs[waiter].append(step)
    for waiter, step in owed:
        programs[waiter].append(step)
    return programs


def generate_for_subcores(rng: random.Random):
    programs, owed = [[] for _ in range(3)], []
    for number in range(rng.randint(4, 8)):
        core, peer, slot, choice = *(rng.randrange(n) for n in (3, 3, 2)), rng.random()
        if choice < 0.15:
            for program in programs:
                program.append(("barrier",))
        elif choice < 0.3:
            programs[core].append(("signal", peer, 0))
            owed.append((peer, ("wait", ("regular", 0))))
        elif choice < 0.6:
            programs[core].append(("stream", rng.randrange(len(USES)), slot, number))
            owed.append((core, ("wait", ("sent", number))))
        elif choice < 0.8:
            programs[core].append(("add", peer, 0))
        else:
            programs[core].append((rng.choice(["read", "write"]), 0))
        while owed and rng.random() < 0.6:
            waiter, step = owed.pop(rng.randrange(len(owed)))
            programs[waiter].append(step)
    for waiter, step in owed:
        programs[waiter].append(step)
    return programs


def _next_steps(programs, positions):
    return [(*program, ("end",))[n] for program, n in zip(programs, positions, strict=True)]


def _accesses(programs, positions, flights):
    """Each (owner of the access, device, slot, use) that is under way or can come next."""
    for device, (name, *operands) in enumerate(_next_steps(programs, positions)):
        if name in USES:
            yield ("core", device), operands[0] if name == "add" else device, operands[-1], name
    for device, step, left, arrived in flights:
        if step[0] == "stream":
            yield step[-1], "shared", step[2], USES[step[1]]
            continue
        _, peer, source, target, _, number = step
        if left < HALVES:
            yield number, device, source, "read"
        if arrived < HALVES:
            yield number, peer, target, "write"


def _conflict(one, other):
    """Reads agree with reads, and atomic adds with each other."""
    is_shared = one[0] != other[0] and one[1:3] == other[1:3]
    return is_shared and (one[3] != other[3] or one[3] == "write")


def _added(counts, key, amount):
    changed = dict(counts)
    changed[key] = changed.get(key, 0) + amount
    return frozenset((key, value) for key, value in changed.items() if value)


def _successors(programs, state):
    positions, counts, flights = state
    for flight in flights:
        device, step, left, arrived = flight
        rest = flights - {flight}
        if step[0] == "stream":
            going = {(device, step, left + 1, arrived)} if left + 1 < HALVES else set()
            yield positions, _added(counts, (device, "sent", step[-1]), 1), rest | going
            continue
        if left < HALVES:
            yield (
                positions,
                _added(counts, (device, "sent", step[5]), 1),
                rest | {(device, step, left + 1, arrived)},
            )
        if arrived < left:
            going = {(device, step, left, arrived + 1)} if arrived + 1 < HALVES else set()
            yield positions, _added(counts, (step[1], "received", step[4]), 1), rest | going
    steps = _next_steps(programs, positions)
    if set(steps) == {("barrier",)}:
        yield tuple(position + 1 for position in positions), counts, flights
    for device, (position, step) in enumerate(zip(positions, steps, strict=True)):
        if step[0] in ("end", "barrier"):
            continue
        moved = (*positions[:device], position + 1, *positions[device + 1 :])
        if step[0] in ("copy", "stream"):
            yield moved, counts, flights | {(device, step, 0, 0)}
        elif step[0] == "signal":
            yield moved, _added(counts, (step[1], "regular", step[2]), HALVES), flights
        elif step[0] != "wait":
            yield moved, counts, flights
        elif dict(counts).get((device, *step[1]), 0) >= HALVES:
            yield moved, _added(counts, (device, *step[1]), -HALVES), flights


def has_race(programs):
    """Whether any interleaving has two accesses at once that conflict."""
    start = (0,) * len(programs), frozenset(), frozenset()
    seen, frontier = {start}, [start]
    while frontier:
        state = frontier.pop()
        now = list(_accesses(programs, state[0], state[2]))
        if any(_conflict(one, other) for one in now for other in now):
            return True
        fresh = set(_successors(programs, state)) - seen
        seen |= fresh
        frontier += fresh
    return False
