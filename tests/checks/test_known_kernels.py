from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import all_gather
from jax.sharding import PartitionSpec as P

import pallas_lab as lab
from pallas_lab.dispatch.simulation import Options, execute
from pallas_lab.frontend.tracing.tracer import trace
from tests.building import built, case, case_names, fast_and_plain, kinds, normal, ring, simulated
from tests.kernels import cases


@pytest.mark.parametrize("name", case_names("correct", "production", "speed"))
def test_a_correct_kernel_is_clean_and_right(name):
    fn, args, topology = built(name)
    run = lab.simulate(fn, *args, topology=topology).raise_on_error()
    cases.assert_matches(case(name), args, run.outputs)
    assert run.estimated_seconds > 0
    assert run.trace.spans["end_ns"].max() == pytest.approx(run.estimated_seconds * 1e9)


@pytest.mark.parametrize("name", case_names("faulty"))
def test_a_fault_is_named_on_its_line(name):
    expected, path = case(name).EXPECT, cases.HERE / f"{name}.py"
    expected = {expected} if isinstance(expected, str) else set(expected)
    run = simulated(name)
    matching = [finding for finding in run.findings if finding.kind in expected]
    assert matching and not run.ok, kinds(run)
    named = {at.line for f in matching for at in f.locations if Path(at.file).name == path.name}
    assert named & cases.fault_lines(path) or not cases.fault_lines(path)
    assert all(finding.hint for finding in matching)


@pytest.mark.parametrize("name", case_names("correct", "faulty"))
def test_the_findings_do_not_depend_on_the_order_of_the_cores(name):
    fn, args, topology = built(name)
    traced = trace(fn, args, topology)
    texts = {str(execute(traced, Options(), seed=seed).findings) for seed in (None, 1, 2, 3)}
    assert len(texts) == 1, "\n\n".join(texts)


def test_a_race_reads_as_the_author_would_say_it():
    (race,) = [f for f in simulated("faulty/allreduce_run_ahead").findings if f.kind == "race"][:1]
    assert "slots[" in race.message and "other devices" in race.message
    assert "async_remote_copy" in race.locations[0].source
    assert race.locations[0].note.startswith("remote write from x=")


def test_jaxs_all_gather_is_right_but_relies_on_dma_order():
    mesh, x = ring(), normal(64, 128)

    def gather(x):
        return all_gather.all_gather(
            jax.lax.with_sharding_constraint(x, P("x")), mesh=mesh, axis_name="x"
        )

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        ordered = lab.simulate(gather, x, dma_order="fifo")
        unordered = lab.simulate(gather, x)
    assert ordered.findings == [] and (ordered.outputs == x).all()
    assert set(kinds(unordered)) == {"race"}
    assert all("fifo" in finding.hint for finding in unordered.findings)


@pytest.mark.parametrize(
    "name", case_names("correct", "faulty", "production", "speed", "numerics", "sparsecore")
)
def test_the_fast_paths_change_nothing(name):
    fn, args, topology = built(name)
    fast, plain = fast_and_plain(fn, *args, topology=topology)
    assert str(fast.findings) == str(plain.findings)
    for got, want in zip(*map(jax.tree.leaves, (fast.outputs, plain.outputs)), strict=True):
        # NumPy and XLA add in different orders, and a narrow output may then round the other way.
        tolerance = 0 if got.dtype.kind in "iub" else 1e-4 if got.itemsize > 2 else 2e-2
        np.testing.assert_allclose(got.astype(float), want.astype(float), tolerance, tolerance)


@pytest.mark.parametrize("name", case_names("numerics", "sparsecore"))
def test_a_case_of_either_sort(name):
    expected, path = case(name).EXPECT, cases.HERE / f"{name}.py"
    fn, args, topology = built(name)
    run = lab.simulate(fn, *args, topology=topology)
    if expected is None:
        assert run.ok and not {"nan", "overflow"} & set(kinds(run)), run
        cases.assert_matches(case(name), args, run.outputs)
    else:
        named = {at.line for f in run.findings if f.kind in expected for at in f.locations}
        assert named & cases.fault_lines(path), run
        assert run.ok == (expected in ("nan", "overflow"))


@pytest.mark.parametrize("name", [n for n in case_names("faulty") if "race" in case(n).EXPECT])
def test_a_race_is_found_from_shapes_alone(name):
    fn, args, topology = built(name)
    shapes = [a if a.dtype.kind == "i" else jax.ShapeDtypeStruct(a.shape, a.dtype) for a in args]
    unchecked, checked = (
        lab.estimate(fn, *shapes, topology=topology, compiler=False, races=races)
        for races in (False, True)
    )
    assert "race" in kinds(checked) or set(kinds(checked)) & {*case(name).EXPECT}
    assert "race" not in kinds(unchecked) and "races not looked for" in unchecked.headline()
