"""Breaks each wait, signal and barrier of the correct kernels, and tries what is called clean."""

import dataclasses
import random

import pytest

from pallas_lab.dispatch.preparing import program_of
from pallas_lab.dispatch.simulation import Options, execute
from pallas_lab.frontend.tracing.tracer import trace
from pallas_lab.program.dataflow import uses
from pallas_lab.program.ir import View, Window, constant
from tests.building import built, case, case_names
from tests.kernels import cases

SYNCHRONISING = ("dma_wait", "fence", "semaphore_wait", "semaphore_signal", "subcore_barrier")
CORRECT = [name for name in case_names("correct", "sparsecore") if case(name).EXPECT is None]


def places(block):
    for n, op in enumerate(block.ops):
        if op.name in SYNCHRONISING:
            yield block, n
        for inner in op.blocks:
            yield from places(inner)


def deleted(ops, n, rng):
    return ops[:n] + ops[n + 1 :]


def moved(ops, n, rng):
    """Past a few operations that touch memory, but not out of its operands' scope."""
    rest, needed = deleted(ops, n, rng), set(uses(ops[n]))
    first = max((k + 1 for k, op in enumerate(rest) if needed & set(op.outputs)), default=0)
    ends = [k for k, op in enumerate(rest) if op.name == "release" and k >= n]
    stops = [k for k, op in enumerate(rest) if op.compute is None]
    earlier = [k for k in stops if first <= k < n][-3:]
    later = [k + 1 for k in stops if n <= k < min(ends, default=len(rest))][:3]
    if not (choices := earlier + later):
        return None
    return [*rest[: (to := rng.choice(choices))], ops[n], *rest[to:]]


def resized(ops, n, rng):
    op = dataclasses.replace(ops[n])
    if op.name == "dma_wait":
        view = op.views["target"]
        sizes = list(view.base.shape)
        for _, dims in view.steps:
            sizes[: len(dims)] = [dim.size.value for dim in dims if isinstance(dim, Window)]
        if not sizes or sizes[0] is None or sizes[0] < 2:
            return None
        half = "index", (Window(constant(0), constant(sizes[0] // 2)),)
        op.views = op.views | {"target": View(view.base, (*view.steps, half))}
    elif op.inputs and op.inputs[0].value is not None:
        op.inputs = [constant(op.inputs[0].value + rng.choice([-1, 1])), *op.inputs[1:]]
    else:
        return None
    return [*ops[:n], op, *ops[n + 1 :]]


def mutants(program, rng):
    """Changes the program in place, and puts it back after each."""
    for block, n in list(places(program.main)):
        ops = block.ops
        for mutate in (deleted, moved, resized):
            if (changed := mutate(ops, n, rng)) is not None:
                block.ops = changed
                yield f"{ops[n].name} at {ops[n].frames[:1]} {mutate.__name__}"
        block.ops = ops
    for kernel in program.kernels():
        if kernel.entry_barrier:
            object.__setattr__(kernel, "entry_barrier", False)
            yield "the entry barrier deleted"
            object.__setattr__(kernel, "entry_barrier", True)


@pytest.mark.parametrize("name", CORRECT)
def test_a_mutant_that_is_called_clean_is_right_in_any_order(name):
    fn, args, topology = built(name)
    traced = dataclasses.replace(trace(fn, args, topology), derived={})
    program, caught, count = program_of(traced), 0, 0
    (key,) = traced.derived
    for what in mutants(program, random.Random(name)):
        mutant, count = dataclasses.replace(traced, derived={key: program}), count + 1
        if not execute(mutant, Options()).ok:
            caught += 1
            continue
        for seed in range(3):
            late = execute(mutant, Options(), seed=seed, is_late=lambda _: True)
            assert late.outputs is not None, what
            cases.assert_matches(case(name), args, late.outputs)
    assert caught >= count / 3
