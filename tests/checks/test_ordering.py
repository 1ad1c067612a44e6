import dataclasses
import functools
import random

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_lab.dispatch.simulation import Options, execute
from pallas_lab.frontend.tracing.tracer import trace
from tests.building import DMA, REGULAR, SMEM, TILE, kinds, ring, sharded
from tests.checks import oracle

LONGEST = 24
CODES = ["copy", "signal", "read", "write", "received", "sent", "regular"]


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
    return sharded(call, ring(3))


def table_of(programs):
    table = np.zeros((3, LONGEST, 6), np.int32)
    table[..., 0] = len(CODES)
    for device, program in enumerate(programs):
        for n, step in enumerate(program):
            name, *operands = step[1] if step[0] == "wait" else step
            table[device, n, : 1 + len(operands)] = CODES.index(name), *operands
    return table.reshape(-1, 6)


def test_races_agree_with_every_interleaving():
    rng, racy, free, false_alarms = random.Random(0), 0, 0, []
    traced = trace(function(), [table_of([])])
    for _ in range(1500):
        programs = oracle.generate(rng)
        found = kinds(execute(dataclasses.replace(traced, args=(table_of(programs),)), Options()))
        assert set(found) <= {"race"}, (programs, found)
        if oracle.has_race(programs):
            racy += 1
            assert found, f"missed a race in {programs}"
        else:
            free += 1
            false_alarms += [programs] * bool(found)
    assert min(racy, free) > 300
    assert len(false_alarms) <= 0.02 * free, false_alarms
