import functools
import logging

import jax
import numpy as np
import pytest

import pallas_lab as lab
from tests.compiler.samples import compiled, double, line_of


def test_each_compilation_says_why():
    @functools.partial(jax.jit, static_argnums=1)
    def scale(x, factor):
        return jax.numpy.where(x > 0, x * factor, 0)

    def calls():
        scale(np.ones(3), 1)
        scale(np.ones(3), 1)
        scale(np.ones(4), 1)
        scale(np.ones(4), 2)

    with lab.compile_log() as log:
        calls()
    first, reshaped, static = log.entries
    assert (first.name, first.reason, first.repeat) == ("scale", "first call", False)
    assert min(first.trace_seconds, first.lower_seconds, first.compile_seconds) > 0
    assert "now f32[4] and before f32[3]" in reshaped.reason and reshaped.repeat
    assert static.reason == "the static argument factor is now 2, and was 1"
    assert static.location.line == line_of(calls, "(4), 2")
    assert list(log.table.arguments) == ["f32[3]", "f32[4]", "f32[4]"]
    assert "3 compilations, 2 repeated" in repr(log)


def test_the_nearest_earlier_call_is_compared_and_every_change_named():
    @functools.partial(jax.jit, static_argnames="factor")
    def scale(x, factor=1):
        return jax.tree.map(lambda leaf: leaf * factor, x)

    three, four = np.ones(3, np.float32), np.ones(4, np.float32)
    with lab.compile_log() as log:
        scale(three, 1)
        scale(three, factor=1)
        scale(four, 1)
        scale(np.ones(4, np.int32), 5)
        scale({"a": four}, 1)
        scale(four)
        with jax.default_matmul_precision("float32"):
            scale(three, 1)
        scale.lower(three, 7).compile()
    assert [entry.reason for entry in log.entries][1:] == [
        "factor is now passed by keyword, and was by position",
        "different input types: at x, now f32[4] and before f32[3]",
        "different input types: at x, now i32[4] and before f32[4]; "
        "the static argument factor is now 5, and was 1",
        "the pytree of x is now {'a': *}, and was *",
        "factor=1 is now left to its default",
        "jax_default_matmul_precision is now 'float32', and was None",
        "the static argument factor is now 7, and was 1",
    ]


def test_a_function_made_in_a_loop_is_named_as_such():
    with lab.compile_log() as log:
        for _ in range(2):
            jax.jit(lambda x: x + 1)(1.0)
    assert "new function object" in log.entries[-1].reason


def test_another_device_is_a_reason():
    negate = jax.jit(lambda x: -x)
    arrays = [jax.device_put(np.ones(3), device) for device in jax.devices()[:2]]
    with lab.compile_log() as log:
        for x in arrays:
            negate(x)
    assert "placed differently" in log.entries[-1].reason


def test_logs_overlap_print_nothing_and_restore_jax(caplog):
    logger = logging.getLogger("jax._src.interpreters.pxla")
    before = (jax.config.jax_explain_cache_misses, logger.level, list(logger.filters))
    first, second = lab.compile_log(), lab.compile_log()
    try:
        jax.jit(lambda x: x + 2)(1.0)
        first.stop()
        jax.jit(lambda x: x + 3)(1.0)
    finally:
        first.stop()
        second.stop()
    jax.jit(lambda x: x + 4)(1.0)
    assert (len(first.entries), len(second.entries)) == (1, 2)
    assert (jax.config.jax_explain_cache_misses, logger.level, logger.filters) == before
    assert not [record for record in caplog.records if record.name.startswith("jax")]


@pytest.mark.libtpu
def test_lab_compile_is_logged():
    with lab.compile_log() as log:
        for _ in range(2):
            compiled(double)
    assert [(entry.name, entry.target) for entry in log.entries] == [("double", "libtpu")] * 2
    assert log.entries[-1].cached
