import json
import zipfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import pallas_lab as lab
from pallas_lab.results import saving
from tests.building import kinds, simulated

SAMPLE = Path(__file__).parent / "samples/race_v1.plrun"


@pytest.mark.parametrize(
    "name", ["correct/ring_all_gather", "faulty/allreduce_run_ahead", "faulty/receive_before_send"]
)
def test_a_saved_run_opens_whole(name, tmp_path):
    run = simulated(name)
    run.save(tmp_path / "a.plrun")
    lab.load(tmp_path / "a.plrun").save(tmp_path / "b.plrun")
    loaded = lab.load(tmp_path / "b.plrun")
    assert (repr(loaded), repr(loaded.summary())) == (repr(run), repr(run.summary()))
    np.testing.assert_array_equal(loaded.outputs, run.outputs)
    for table in ("dmas", "semaphores", "accesses", "spans"):
        pd.testing.assert_frame_equal(getattr(loaded.trace, table), getattr(run.trace, table))


def test_outputs_keep_their_tree_and_types(tmp_path):
    lab.simulate(lambda x: {"a": (x.astype(jnp.bfloat16), None), "b": [x > 0]}, 1.5).save(
        tmp_path / "run"
    )
    found = lab.load(tmp_path / "run").outputs
    assert found == {"a": (1.5, None), "b": [True]} and found["a"][0].dtype == jnp.bfloat16


def test_the_version_1_sample_opens():
    run = lab.load(SAMPLE)
    assert kinds(run)[0] == "race" and run.outputs.shape == (32, 128)
    assert (run.trace.dmas["kind"] == "remote").sum() == 12 and saving.finding_values(run)


def test_the_version_2_sample_opens_as_a_witness():
    run = lab.load(SAMPLE.with_name("witness_v2.plrun"))
    assert "replayed as a witness" in run.headline() and run.estimated_seconds is None
    changed = (run.outputs != run._witness_of.outputs).sum()
    assert changed and f"{changed:,} of 4,096 elements" in run.findings[0].message
    assert (run.trace.spans["kind"] == "delay").sum() == 1


def edited(tmp_path, change):
    with zipfile.ZipFile(SAMPLE) as old, zipfile.ZipFile(tmp_path / "edited", "w") as new:
        manifest = json.loads(old.read("run.json"))
        change(manifest)
        for name in old.namelist():
            new.writestr(name, json.dumps(manifest) if name == "run.json" else old.read(name))
    return tmp_path / "edited"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: m.update(version=saving.VERSION + 1), "Upgrade"),
        (lambda m: m.update(format="other"), "not a saved"),
        (lambda m: m.pop("findings"), "damaged"),
        (lambda m: m["outputs"]["array"].update(dtype="object"), "damaged"),
        (lambda m: m["outputs"]["array"].update(shape=[10**9, 10**9]), "damaged"),
        (lambda m: m["trace"]["catalog"].update(buffers=[]), "damaged"),
    ],
)
def test_a_newer_or_damaged_file_is_refused(tmp_path, change, words):
    with pytest.raises(lab.PallasLabError, match=words):
        lab.load(edited(tmp_path, change))


@pytest.mark.parametrize(
    ("data", "words"),
    [(b"", "not a saved"), (b"\x80\x04K\x01.", "not a saved"), (b"PK\3\4", "truncated")],
)
def test_a_foreign_or_truncated_file_is_refused(tmp_path, data, words):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(lab.PallasLabError, match=words):
        lab.load(tmp_path / "file")


def test_an_oversized_run_is_refused_and_the_old_file_stays(tmp_path, monkeypatch):
    run = lab.load(SAMPLE)
    (tmp_path / "run").write_text("old")
    monkeypatch.setattr(saving, "MOST_BYTES", 1000)
    with pytest.raises(lab.PallasLabError, match="limit"):
        lab.load(SAMPLE)
    with pytest.raises(lab.PallasLabError, match="at most"):
        run.save(tmp_path / "run")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_missing_file_or_folder_is_named(tmp_path):
    for attempt in (lab.load, lab.load(SAMPLE).save):
        with pytest.raises(lab.PallasLabError, match="absent"):
            attempt(tmp_path / "absent/run.plrun")


def test_perfetto_gets_a_flow_for_each_remote_copy(tmp_path):
    run = simulated("correct/ring_all_gather")
    run.to_perfetto(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    starts, ends = ({e["id"]: e for e in events if e["ph"] == phase} for phase in "sf")
    assert (
        starts.keys() == ends.keys() and len(starts) == (run.trace.dmas["kind"] == "remote").sum()
    )
    assert all(ends[n]["pid"] != e["pid"] and ends[n]["ts"] >= e["ts"] for n, e in starts.items())


def test_perfettos_slices_nest_once_each_number_is_rounded(tmp_path):
    simulated("correct/megacore_matmul").to_perfetto(tmp_path / "trace.json")
    ends = {}
    for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]:
        if event.get("cat") in ("compute", "dma wait", "step", "fetch", "write-back"):
            start, length = (event[key] * 1000 for key in ("ts", "dur"))
            assert abs(start - round(start)) + abs(length - round(length)) < 1e-6
            assert round(start) >= ends.get(event["tid"], 0)
            ends[event["tid"]] = round(start) + round(length)
    assert len(ends) > 2


def test_the_rows_of_an_indirect_copy_are_saved(tmp_path):
    table, ids = np.zeros((16, 128), np.float32), np.int32([9, 2, 4])
    lab.simulate(lab.examples.embedding_lookup, table, ids, topology="v6e").save(tmp_path / "run")
    (runs,) = lab.load(tmp_path / "run").trace._catalog["scattered"]
    assert (runs["length"], runs["starts"]) == (128, [0, 2 * 128, 4 * 128, 9 * 128])
