"""Faults that are easy for a checker to miss, each beside its repair."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from tests.building import (
    DMA,
    HBM,
    REGULAR,
    SMEM,
    TILE,
    kinds,
    normal,
    ring,
    shaped,
    sharded,
    simulated,
)

X, VMEM = normal(8, 128), pltpu.VMEM((8, 128), jnp.float32)
SEM = pl.BlockSpec(memory_space=pltpu.SEMAPHORE)
either = pytest.mark.parametrize("faulty", [True, False])


def verdict(run):
    return [(finding.kind, finding.severity) for finding in run.findings]


@either
@pytest.mark.parametrize("reader", ["xla", "kernel"])
@pytest.mark.parametrize("values", [True, False])
def test_a_read_between_the_kernels_that_start_and_await_a_copy(faulty, reader, values):
    def start(x, _, out, done):
        pltpu.make_async_copy(x, out, done).start()

    def finish(x, out, done, _):
        pltpu.make_async_copy(x, out, done).wait()

    read = jnp.tanh if reader == "xla" else pl.pallas_call(lambda x, out: out.set(x[...]), TILE)

    def fn(x):
        x, out, done = pl.pallas_call(
            start,
            (TILE, TILE, DMA(())),
            in_specs=[HBM],
            out_specs=(HBM, HBM, SEM),
            input_output_aliases={0: 0},
        )(x)
        early = read(out) if faulty else 0
        out = pl.pallas_call(
            finish, TILE, in_specs=[HBM, HBM, SEM], out_specs=HBM, input_output_aliases={1: 0}
        )(x, out, done)
        return early + read(out)

    run = lab.simulate(fn, X) if values else lab.estimate(fn, TILE, races=True, compiler=False)
    assert kinds(run) == ["race"] * faulty


@pytest.mark.parametrize("unrolled", [True, False])
@pytest.mark.parametrize(
    ("credit", "expected"),
    [("none", "race"), ("outside", "unsynchronized-entry"), ("inside", None)],
)
def test_a_scoped_inbox_is_at_one_address(credit, expected, unrolled):
    def kernel(x, out, sent, received, free):
        me = lax.axis_index("x")

        def exchange_credits():
            pl.semaphore_signal(free, device_id=((me + 3) % 4,))
            pl.semaphore_wait(free)

        def step(n):
            def send(inbox):
                if credit == "inside":
                    exchange_credits()
                pltpu.async_remote_copy(x, inbox, sent, received.at[n], ((me + 1) % 4,)).wait()
                out[...] = inbox[...]

            if credit == "outside":
                exchange_credits()
            pl.run_scoped(send, VMEM)

        list(map(step, range(3))) if unrolled else pl.loop(0, 3)(step)

    call = pl.pallas_call(kernel, TILE, scratch_shapes=[DMA, DMA((3,)), REGULAR])
    run = lab.simulate(sharded(call, ring()), normal(32, 128))
    assert kinds(run)[:1] == [expected] * bool(expected) and run.ok == (credit != "none")


@either
def test_an_index_map_that_reads_what_the_kernel_writes(faulty):
    def kernel(order, x, out):
        order[pl.program_id(0) + 1 if faulty else 3] = 0
        out[...] = x[...]

    picked, own = (
        pl.BlockSpec((8, 128), lambda n, order: (order[n], 0)),
        pl.BlockSpec((8, 128), lambda n, _: (n, 0)),
    )
    spec = pltpu.PrefetchScalarGridSpec(1, grid=(3,), in_specs=[picked], out_specs=own)
    run = lab.simulate(
        pl.pallas_call(kernel, shaped(24, 128), grid_spec=spec),
        np.arange(4, dtype=np.int32),
        normal(24, 128),
    )
    assert kinds(run) == ["race"] * faulty


@either
def test_output_blocks_that_overlap(faulty):
    rows = pl.BlockSpec((pl.Element(16), pl.Element(128)), lambda n: (n * (8 if faulty else 16), 0))
    call = pl.pallas_call(
        lambda out: out.set(jnp.ones(out.shape)),
        shaped(24 if faulty else 32, 128),
        grid=2,
        out_specs=rows,
    )
    assert kinds(lab.simulate(call)) == ["race"] * faulty


@either
def test_half_of_each_word_written_through_a_bitcast(faulty):
    def kernel(out):
        halves = out.bitcast(jnp.int16)
        for first in (0,) if faulty else (0, 1):
            halves[pl.ds(first, 8, stride=2)] = jnp.ones((8, 128), jnp.int16)

    run = lab.simulate(pl.pallas_call(kernel, shaped(8, 128, dtype=jnp.int32)))
    assert [kind for kind in kinds(run) if kind != "compile-error"] == [
        "uninitialized-read"
    ] * faulty


@pytest.mark.parametrize(
    "use",
    [
        lambda a, b, v: jnp.maximum(a[1] - a[0], 0),
        lambda a, b, v: jnp.maximum(a[0] - a[1], 0),
        lambda a, b, v: (a[0] == b[0]).astype(np.int32),
        lambda a, b, v: jnp.argmax(v[...], 1)[0],
    ],
)
def test_garbage_differs_from_element_to_element(use):
    def kernel(out, *scratch):
        out[...] = jnp.full(out.shape, use(*scratch), out.dtype)

    words = pltpu.SMEM((2,), np.int32)
    run = lab.simulate(pl.pallas_call(kernel, TILE, scratch_shapes=[words, words, VMEM]))
    assert set(kinds(run)) == {"uninitialized-read"}


@either
def test_a_replica_that_is_never_written(faulty):
    def kernel(out):
        pl.when(lax.axis_index("x") < (1 if faulty else 4))(lambda: out.set(jnp.ones(out.shape)))

    fn = jax.shard_map(
        pl.pallas_call(kernel, TILE), mesh=ring(), in_specs=(), out_specs=jax.P(), check_vma=False
    )
    assert kinds(lab.simulate(fn)) == ["uninitialized-read"] * faulty


def test_an_innocent_read_of_the_same_garbage_is_not_listed():
    def kernel(x, out, unwritten):
        innocent = jnp.where(x[...] > 99, unwritten[...], 0)
        guilty = unwritten[...]
        out[...] = innocent + guilty

    (finding,) = lab.simulate(pl.pallas_call(kernel, TILE, scratch_shapes=[VMEM]), X).findings
    assert [place.source for place in finding.locations] == ["guilty = unwritten[...]"]


@pytest.mark.parametrize(
    ("topology", "expected"),
    [("v5p:1x1x1", ("race", "error")), ("v5e:1x1", ("false-promise", "warning"))],
)
def test_a_parallel_reduction_axis_when_another_is_split(topology, expected):
    def kernel(x, out):
        out[...] = jnp.where(pl.program_id(1) == 0, 0, out[...]) + x[...]

    def run(*semantics):
        blocks = (
            pl.BlockSpec((8, 128), lambda i, k: (i, k)),
            pl.BlockSpec((8, 128), lambda i, k: (i, 0)),
        )
        options = pltpu.CompilerParams(dimension_semantics=semantics)
        call = pl.pallas_call(
            kernel,
            shaped(16, 128),
            grid=(2, 2),
            in_specs=blocks[:1],
            out_specs=blocks[1],
            compiler_params=options,
        )
        return lab.simulate(call, normal(16, 256), topology=topology)

    assert verdict(run("parallel", "parallel")) == [expected]
    assert verdict(run("parallel", "arbitrary")) == []


def test_an_overwritten_input_is_an_error_if_it_is_used_again():
    def kernel(x, out):
        out[...] = jnp.zeros_like(out)
        pltpu.sync_copy(out, x)

    call = pl.pallas_call(kernel, TILE, in_specs=[HBM])
    again = [
        lambda x: call(x) + x,
        lambda x: (call(x), x),
        lambda x: lax.fori_loop(0, 2, lambda _, y: y + call(x), x * 0),
    ]
    assert [verdict(lab.simulate(fn, X)) for fn in again] == [[("input-overwritten", "error")]] * 3
    assert verdict(lab.simulate(lambda x: call(2 * x) + x, X)) == [("input-overwritten", "warning")]


@either
def test_warnings_of_what_a_chip_leaves_open(faulty):
    def unseeded(out):
        if not faulty:
            pltpu.prng_seed(1)
        out[...] = pltpu.prng_random_bits(out.shape).astype(out.dtype)

    def counted(out, semaphore):
        count = pl.semaphore_read(semaphore)
        out[...] = jnp.full(out.shape, count if faulty else 0, out.dtype)

    def unstored(x, out):
        if not faulty:
            out[...] = x[...]

    runs = [
        lab.simulate(pl.pallas_call(unseeded, TILE)),
        lab.simulate(pl.pallas_call(counted, TILE, scratch_shapes=[REGULAR])),
        lab.simulate(pl.pallas_call(unstored, TILE, input_output_aliases={0: 0}), X),
    ]
    expected = ["uninitialized-read", "schedule-dependent", "uninitialized-read"]
    assert list(map(verdict, runs)) == [[(kind, "warning")] * faulty for kind in expected]


def test_fifo_is_not_offered_for_local_copies_and_does_not_hide_them():
    name = "faulty/shared_semaphore_large_first"
    assert "fifo" not in simulated(name).findings[0].hint
    assert verdict(simulated(name, dma_order="fifo")) == [("race", "warning")]


def applying(function, x, **options):
    def kernel(x, out):
        out[...] = function(x[...]).astype(out.dtype)

    return lab.simulate(pl.pallas_call(kernel, TILE), x, **options)


def test_a_nan_is_named_with_its_index_whatever_else_is_in_the_input():
    x = np.abs(X)
    x[0, 0], x[5, 7] = np.nan, -1
    for options, severity in (({}, "warning"), ({"check_nans": True}, "error")):
        run = applying(jnp.sqrt, x, **options)
        assert verdict(run) == [("nan", severity)] and "[5, 7]" in run.findings[0].message
        assert applying(jnp.abs, x, **options).findings == []


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.where(x == 0, 0, 1 / x),
        lambda x: jnp.where(x == 0, 0, x / x),
        lambda x: jnp.where(jnp.isnan(x / x), 0, x / x),
    ],
)
def test_a_value_that_a_select_discards_is_no_fault(function):
    assert applying(function, np.maximum(X, 0), check_nans=True).findings == []


@pytest.mark.parametrize(
    ("narrow", "wraps"),
    [
        (lambda x: x.astype(jnp.int16), True),
        (lambda x: (x & 0x1FF).astype(jnp.int8), True),
        (lambda x: jnp.clip(x, -128, 127).astype(jnp.int8), False),
        (lambda x: (x & 0xFF).astype(jnp.int8), False),
        (lambda x: x.astype(jnp.int8) + (x >> 8).astype(jnp.int8), False),
        (lambda x: lax.bitcast_convert_type(x.astype(jnp.int16), jnp.bfloat16) > 0, False),
    ],
)
def test_narrowing_an_integer(narrow, wraps):
    run = applying(narrow, np.full((8, 128), 40_200, np.int32))
    assert verdict(run) == [("overflow", "warning")] * wraps


def test_a_run_says_which_lines_never_ran(tmp_path):
    def kernel(count, out):
        out[...] = jnp.zeros_like(out)

        @pl.when(count[0] > 1)
        def _():
            out[...] += 1

    call = pl.pallas_call(kernel, TILE, in_specs=[SMEM])
    idle, busy = (lab.simulate(call, np.int32([count])) for count in (0, 2))
    idle.save(tmp_path / "run")
    assert [place.source for place in lab.load(tmp_path / "run").never_ran] == ["out[...] += 1"]
    assert "1 line never ran" in idle.headline() and busy.never_ran == ()


def test_a_comment_allows_only_its_own_kind_on_its_own_line():
    def kernel(x, out, first, second, done):
        copies = [
            pltpu.async_copy(x, first, done.at[0]),  # pallas-lab: allow nan, race
            pltpu.async_copy(x, second, done.at[1]),  # pallas-lab: allow deadlock
        ]
        out[...] = first[...] + second[...] * len("# pallas-lab: allow race")
        for copy in copies:
            copy.wait()

    run = lab.simulate(pl.pallas_call(kernel, TILE, scratch_shapes=[VMEM, VMEM, DMA((2,))]), X)
    allowed = {finding.message.split()[0]: finding.allowed for finding in run.findings}
    assert allowed == {"first": True, "second": False} and not run.ok
