import concurrent.futures
import functools
import textwrap

import ipyparallel
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from tests.building import shaped

X = shaped(4096, 128)
CELL = """
    import jax
    from jax.experimental import pallas as pl

    def kernel(x, out):
        out[...] = x[...] + 1

    def make(rows):
        block = pl.BlockSpec((rows, 128), lambda i: (i, 0))
        result = jax.ShapeDtypeStruct((4096, 128), "float32")
        grid = (4096 // rows,)
        return pl.pallas_call(kernel, result, grid=grid, in_specs=[block], out_specs=block)
"""


def from_a_cell():
    namespace = {"__name__": "__main__"}
    exec(textwrap.dedent(CELL), namespace)
    return namespace["make"]


def test_configurations_are_ranked_and_failures_keep_their_reason():
    sweep = lab.sweep(from_a_cell(), {"rows": [8, 0, 1024, 12]}, X)
    table = sweep.table.set_index("rows")
    assert sweep.best == {"rows": 1024} and table["status"].to_dict() == {
        1024: "ok",
        8: "ok",
        0: "failed",
        12: "rejected",
    }
    assert "(12, 128)" in table["reason"][12] and "ZeroDivisionError" in table["reason"][0]
    assert len(sweep.plot().axes[0].patches) == 2 and "rows=1024" in repr(sweep)


def test_what_lint_rejects_is_never_best():
    x = shaped(8192, 8192, dtype=jnp.bfloat16)
    space = [{"bm": side, "bk": 1024, "bn": side} for side in (1024, 2048)]

    def make(**blocks):
        return functools.partial(lab.examples.matmul, **blocks)

    sweep = lab.sweep(make, space, x, x, topology="v6e", compiler=False)
    assert sweep.best == space[0] and sweep.table["status"].tolist() == ["ok", "rejected"]
    assert "needs 48 MiB" in sweep.table["reason"][1]
    assert all("lint" in checks for checks in sweep.table["checks"])


def test_a_configuration_that_races_is_dropped_unless_that_is_turned_off():
    def make(waits):
        def kernel(x, out, buffer, sem):
            copy = pltpu.async_copy(x.at[:8], buffer, sem)
            if waits:
                copy.wait()
            out[...] = buffer[...]
            if not waits:
                copy.wait()

        scratch = [pltpu.VMEM((8, 128), jnp.float32), pltpu.SemaphoreType.DMA]
        specs = [pl.BlockSpec(memory_space=pl.ANY)]
        return pl.pallas_call(kernel, shaped(8, 128), in_specs=specs, scratch_shapes=scratch)

    space = {"waits": [False, True]}
    checked, timed = (lab.sweep(make, space, X, compiler=False, races=r) for r in (True, False))
    assert checked.best == {"waits": True} and checked.table["status"].tolist() == ["ok", "faulty"]
    assert set(checked.table["checks"]) == {"lint, races"} and set(timed.table["checks"]) == {
        "lint"
    }
    assert set(timed.table["status"]) == {"ok"}


def test_rows_left_out_are_counted_and_no_bars_are_no_plot():
    sweep = lab.sweep(lambda n: jnp.sin, {"n": range(24)}, X, compiler=False)
    assert "and 4 more rows in .table" in repr(sweep)
    assert sweep.plot().axes[0].get_title("left") == "The fastest 20 of 24"
    failed = lab.sweep(from_a_cell(), {"rows": [0]}, X, compiler=False).plot()
    assert not failed.axes and failed.texts[0].get_text() == "No configuration is ok: 1 failed."


def test_an_interrupt_keeps_what_is_done():
    def make(rows):
        if rows == 16:
            raise KeyboardInterrupt
        return from_a_cell()(rows)

    sweep = lab.sweep(make, {"rows": [512, 16, 8]}, X, compiler=False)
    assert sweep.interrupted and sweep.table["status"].tolist() == ["ok", "not run", "not run"]


def test_threads_give_the_same_table():
    space = {"rows": [64, 128, 256, 512]}
    with concurrent.futures.ThreadPoolExecutor(4) as executor:
        spread = lab.sweep(from_a_cell(), space, X, compiler=False, executor=executor)
    assert spread.table.equals(lab.sweep(from_a_cell(), space, X, compiler=False).table)


def test_on_an_ipyparallel_cluster(tmp_path):
    space, tpu = {"rows": [128, 0, 512]}, lab.Topology("v6e:2x2")
    cluster = ipyparallel.Cluster(
        n=2, profile_dir=str(tmp_path), controller_ip="127.0.0.1", engine_timeout=300
    )
    with cluster as client:
        spread = lab.sweep(
            from_a_cell(), space, X, topology=tpu, compiler=False, executor=client.executor()
        )
    assert spread.table.equals(
        lab.sweep(from_a_cell(), space, X, topology=tpu, compiler=False).table
    )
    assert spread.table["status"].tolist() == ["ok", "ok", "failed"]


@pytest.mark.parametrize(
    "space", [{}, {"rows": 8}, {"rows": []}, {"status": [1]}, {"rows": range(10**9)}, 3]
)
def test_a_wrong_space_is_refused(space):
    with pytest.raises(lab.PallasLabError):
        lab.sweep(lambda **_: jnp.sin, space, X)
