import dataclasses
import functools
import random

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

from pallas_lab.dispatch.simulation import Options, execute
from pallas_lab.frontend.tracing.tracer import trace
from tests.building import DMA, REGULAR, SMEM, TILE, ring, sharded
from tests.checks import oracle

LONGEST = 24
CODES = [
    "copy",
    "signal",
    "read",
    "write",
    "received",
    "sent",
    "regular",
    "add",
    "stream",
    "barrier",
]


def interpreter(table, out, slots, received, sent, regular):
    """One kernel for all protocols, which it takes as data, so that it is traced once."""
    slots[...] = jnp.zeros_like(slots)
    out[...] = jnp.zeros_like(out)
    barrier = pltpu.get_barrier_semaphore()
    for peer in range(3):
        pl.semaphore_signal(barrier, device_id=(peer,))
    pl.semaphore_wait(barrier, 3)

    @pl.loop(0, LONGEST)
    def _(n):
        a, b, c, d, e = (table[n, k] for k in range(1, 6))

        def copy(source, target, send, receive, peer):
            return pltpu.make_async_remote_copy(
                slots.at[source], slots.at[target], sent.at[send], received.at[receive], (peer,)
            )

        actions = [
            lambda: copy(b, c, e, d, a).start(),
            lambda: pl.semaphore_signal(regular.at[b], device_id=(a,)),
            lambda: out.__setitem__(..., slots[a]),
            lambda: slots.__setitem__(a, out[...]),
            lambda: copy(0, 0, 0, a, 0).wait_recv(),
            lambda: copy(0, 0, a, 0, 0).wait_send(),
            lambda: pl.semaphore_wait(regular.at[a]),
            lambda: None,
        ]
        lax.switch(table[n, 0], actions)


@functools.cache
def function():
    scratch = [pltpu.VMEM((oracle.SLOTS, 8, 128), jnp.float32), DMA((2,)), DMA((8,)), REGULAR((2,))]
    options = pltpu.CompilerParams(collective_id=0)
    call = pl.pallas_call(
        interpreter, TILE, in_specs=[SMEM], scratch_shapes=scratch, compiler_params=options
    )
    return sharded(call, ring(3, "v6e:2x2"))


def subcore_interpreter(table_hbm, rows, out, table, words, own, shared, sent, regular):
    pltpu.sync_copy(table_hbm, table)
    words[0] = words[1] = 0
    plsc.subcore_barrier()

    @pl.loop(0, LONGEST)
    def _(n):
        step = table[lax.axis_index("sub") * LONGEST + n]
        code, a, b, c = (step[k] for k in range(4))
        slot, mine, done = shared.at[pl.ds(8 * b, 8)], own.at[c], sent.at[c]
        by_ids = shared.at[8 * b + jnp.arange(8)]
        streams = [
            lambda: pltpu.make_async_copy(slot, mine, done).start(),
            lambda: pltpu.make_async_copy(rows, slot, done).start(),
            lambda: pltpu.make_async_copy(mine, by_ids, done).start(add=True),
        ]

        def add():
            plsc.fetch_and_add(words.at[0], 1, subcore_id=a)

        actions = {
            "signal": lambda: pl.semaphore_signal(regular, device_id={"sub": a}),
            "read": lambda: words.__setitem__(1, words[0]),
            "write": lambda: words.__setitem__(0, 1),
            "sent": lambda: pltpu.make_async_copy(rows, own.at[0], sent.at[a]).wait(),
            "regular": lambda: pl.semaphore_wait(regular),
            "add": add,
            "stream": lambda: lax.switch(a, streams),
            "barrier": plsc.subcore_barrier,
        }
        lax.switch(code, [actions.get(name, lambda: None) for name in [*CODES, "none"]])


def on_subcores(table):
    mesh = plsc.VectorSubcoreMesh(
        core_axis_name="core", subcore_axis_name="sub", num_cores=1, num_subcores=3
    )
    scratch = [
        pltpu.VMEM((3 * LONGEST, 8), np.int32),
        pltpu.SMEM((2,), np.int32),
        pltpu.VMEM((8, 8, 8), np.int32),
        pltpu.VMEM_SHARED((16, 8), np.int32),
        DMA((8,)),
        REGULAR(()),
    ]
    table, rows = jnp.pad(table, ((0, 0), (0, 2))), jnp.ones((8, 8), np.int32)
    pl.kernel(subcore_interpreter, rows, mesh=mesh, scratch_types=scratch)(table, rows)


def table_of(programs):
    table = np.zeros((3, LONGEST, 6), np.int32)
    table[..., 0] = len(CODES)
    for device, program in enumerate(programs):
        for n, step in enumerate(program):
            name, *operands = step[1] if step[0] == "wait" else step
            table[device, n, : 1 + len(operands)] = CODES.index(name), *operands
    return table.reshape(-1, 6)


def races(findings):
    """The oracle's scatters have landed by their wait. That they may linger is only a warning."""
    return [f.kind for f in findings if "scatter's wait" not in f.message]


@pytest.mark.parametrize(("subcores", "count"), [(False, 1500), (True, 400)])
def test_races_agree_with_every_interleaving(subcores, count):
    rng, racy, free, false_alarms = random.Random(0), 0, 0, []
    traced = trace(on_subcores if subcores else function(), [table_of([])], "v6e:2x2")
    for _ in range(count):
        programs = (oracle.generate_for_subcores if subcores else oracle.generate)(rng)
        run = execute(dataclasses.replace(traced, args=(table_of(programs),)), Options())
        found = races(run.findings)
        assert set(found) <= {"race"}, (programs, found)
        if oracle.has_race(programs):
            racy += 1
            assert found, f"missed a race in {programs}"
        else:
            free += 1
            false_alarms += [programs] * bool(found)
    assert min(racy, free) > count / 5
    assert len(false_alarms) <= 0.02 * free, false_alarms
