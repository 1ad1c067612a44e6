"""Patches on JAX hold in the thread that asked for them, and none outlives its last user."""

import ast
import concurrent.futures
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_lab as lab
from pallas_lab.examples.known_verdicts import ROWS, awaited_copy
from pallas_lab.frontend import patches, private_jax
from tests.building import TILE, outputs


def in_place():
    points = [point for group in private_jax.PATCH_POINTS.values() for point in group]
    return list(map(patches._own, points))


def test_two_threads_see_their_own_chips_and_leave_jax_as_it_was():
    before, both_inside = in_place(), threading.Barrier(2, timeout=60)

    def cores(topology):
        def kernel(out):
            both_inside.wait()
            out[...] = jax.numpy.full(out.shape, pltpu.get_tpu_info().num_cores, out.dtype)
            both_inside.wait()

        return outputs(pl.pallas_call(kernel, TILE), topology=topology)[0, 0]

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(cores, ["v5e:1x1", "v5p:1x1x1"])) == [1, 2]
    assert in_place() == before


def test_another_thread_is_not_intercepted():
    def elsewhere():
        call = pl.pallas_call(lambda x, out: out.set(x[...]), ROWS, interpret=True)
        return jax.default_backend(), np.asarray(call(ROWS))

    with lab.simulating("v6e:1x1") as runs, concurrent.futures.ThreadPoolExecutor(1) as pool:
        backend, result = pool.submit(elsewhere).result()
    assert (backend, runs) == ("cpu", []) and (result == ROWS).all()


def test_simulating_nests():
    before, racy = in_place(), jax.jit(awaited_copy(True))
    with lab.simulating("v6e:1x1") as outer:
        with lab.simulating("v5e:1x1", allow=["race"]) as inner:
            racy(ROWS)
        with pytest.raises(lab.KernelError, match="race"):
            racy(ROWS)
    assert [[run.topology for run in runs] for runs in (outer, inner)] == [["v6e:1x1"], ["v5e:1x1"]]
    assert in_place() == before


def test_a_missing_private_name_is_refused_with_the_supported_range():
    with pytest.raises(lab.PallasLabError, match=r"no BufferedRef.copy_inn.* 0.10.2 to 0.12"):
        private_jax.lookup(private_jax.pipeline, "BufferedRef.copy_inn")


def test_every_private_name_is_declared_in_one_place():
    declared = {
        (alias, choice.partition(".")[0])
        for alias, names in private_jax.NAMES.items()
        for name in names.split()
        for choice in name.split("|")
    }
    undeclared = []
    for path in Path(lab.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
        private = {n.name for i in imports if i.module.endswith("private_jax") for n in i.names}
        if path.name != "private_jax.py":
            assert not any(node.module.startswith("jax._src") for node in imports), path
            assert not private & private_jax.NAMES.keys() or "frontend" in path.parts, path
        undeclared += [
            f"{node.value.id}.{node.attr}"
            for node in nodes
            if isinstance(node, ast.Attribute)
            and getattr(node.value, "id", None) in private & private_jax.NAMES.keys()
            and (node.value.id, node.attr) not in declared
            and not node.attr.startswith("__")
        ]
    assert undeclared == []
