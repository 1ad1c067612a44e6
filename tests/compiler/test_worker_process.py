"""A stopped worker cannot answer, so these tests decide what happens during a compilation."""

import os
import signal
import subprocess
import sys
import textwrap

import jax
import pytest

import pallas_lab as lab
from pallas_lab.compiler import log, service, worker_process
from tests.compiler.samples import array, blocked, compiled, double


def fresh(**options):
    service.clear_cache()
    return lab.compile(*blocked(double, 8), **options)


@pytest.fixture
def frozen_worker():
    """The id of a warm worker that has been stopped. Afterwards, compiling must work."""
    assert fresh().ok
    pid, folder = service.worker.pid, service.worker._folder
    os.kill(pid, signal.SIGSTOP)
    try:
        yield pid
        assert not folder.exists() and service.worker.pid is None
    finally:
        service.worker.stop()
    assert fresh().ok


def while_waiting(patch, action):
    patch.setattr(service.worker, "_dump_bytes", lambda: action() or 0)


@pytest.mark.libtpu
@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGKILL, "was killed"), (signal.SIGINT, "was interrupted")]
)
def test_a_dead_worker_is_a_finding(frozen_worker, number, words):
    def end():
        os.kill(frozen_worker, number)
        os.kill(frozen_worker, signal.SIGCONT)

    with pytest.MonkeyPatch.context() as patch:
        while_waiting(patch, end)
        report = fresh()
    assert report.verdict == "not checked" and words in report.findings[0].message


@pytest.mark.libtpu
def test_a_time_out_is_a_finding(frozen_worker):
    [finding] = fresh(timeout_seconds=0.05).findings
    assert finding.kind == "limit" and "timeout_seconds" in finding.hint


@pytest.mark.libtpu
def test_dumps_are_bounded(frozen_worker):
    with open(service.worker._folder / "dumps/llo/huge", "wb") as sparse:
        sparse.truncate(worker_process.MAX_DUMP_BYTES + 1)
    [finding] = fresh().findings
    assert finding.kind == "limit" and "dumps passed 2 GiB" in finding.message


@pytest.mark.libtpu
def test_an_interrupt_stops_the_worker(frozen_worker):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        while_waiting(patch, interrupt)
        fresh()


@pytest.mark.libtpu
def test_the_users_libtpu_flags_are_obeyed(monkeypatch):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--no_such_flag=1")
    assert "no_such_flag" in fresh().findings[0].message
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_tpu_scoped_vmem_limit_kib=1024")
    assert compiled(double, 8).kernels[0].vmem_limit_bytes == 2**20
    assert "its limit is 1 MiB" in compiled(double, 1024, steps=512).findings[0].message


@pytest.mark.libtpu
def test_a_second_notebook_compiles_silently_and_leaves_nothing(tmp_path):
    assert fresh().ok and not service.worker._dump_files()
    script = """
        import pathlib, jax, pallas_lab as lab
        from jax.experimental import pallas as pl
        def kernel(x, o): o[...] = x[...]
        x = jax.ShapeDtypeStruct((8, 128), "float32")
        report = lab.compile(pl.pallas_call(kernel, x), x)
        jax.numpy.ones(3)
        loaded = "libtpu.so" in pathlib.Path("/proc/self/maps").read_text()
        print(report.ok, loaded)
    """
    env = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    env |= {"TMPDIR": str(tmp_path), "TPU_SKIP_MDS_QUERY": "1"}
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(script)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.stdout == "True False\n" and "tpu" not in done.stderr.lower(), done.stderr
    assert not list(tmp_path.glob("pallas-lab-*"))


def test_without_libtpu_only_lowering_is_checked(monkeypatch):
    monkeypatch.setattr(service, "libtpu_available", lambda: False)
    report = compiled(double)
    [finding] = report.findings
    assert (report.ok, report.verdict, finding.kind) == (False, "not checked", "unsupported")
    assert "jax[tpu]" in finding.hint
    assert [stage.name for stage in report.kernels[0].stages] == ["jaxpr"]
    refused = lab.compile(blocked(double, 12)[0], array(48, 128))
    assert (refused.verdict, refused.findings[0].kind) == ("rejected", "compile-error")


def test_compiler_warnings_lose_their_stamps_and_repeats():
    output = "I0101 00:00:01.1 7 a.cc:1] hello\n" + "W0101 00:00:01.2  7 b.cc:2] slow path\n" * 2
    assert [entry.message for entry in log.compiler_warnings(output)] == ["slow path"]


@pytest.mark.libtpu
def test_the_options_of_jit_reach_the_compiler():
    fn, x = blocked(double, 1024, steps=512)
    small = jax.jit(fn, compiler_options={"xla_tpu_scoped_vmem_limit_kib": 1024})
    assert lab.compile(fn, x).ok and "its limit is 1 MiB" in str(lab.compile(small, x).findings)
