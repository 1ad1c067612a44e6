import concurrent.futures
import fcntl
import os

import pytest

from pallas_lab.errors import PallasLabError
from pallas_lab.launch import chips, targets, usage
from tests.launch.parts import holding, lay_out_chips

VARIABLES = (
    "import os; print(*map(os.getenv, ['TPU_VISIBLE_CHIPS', 'TPU_CHIPS_PER_PROCESS_BOUNDS']))"
)


@pytest.fixture
def present(tmp_path):
    lay_out_chips(tmp_path / "system")
    targets.refresh_targets()
    return chips.find_chips()


@pytest.fixture
def metrics_port(request):
    """A server of libtpu's metrics protocol, for a process that has one chip."""
    devices = getattr(request, "param", 1)
    proto = pytest.importorskip("tpu_info.proto.tpu_metric_service_pb2")
    import grpc
    from tpu_info.proto import tpu_metric_service_pb2_grpc as service

    class Metrics(service.RuntimeMetricServiceServicer):
        def GetRuntimeMetric(self, request, context):
            response = proto.MetricResponse()
            for _ in range(devices):
                gauge = response.metric.metrics.add().gauge
                if "duty" in request.metric_name:
                    gauge.as_double = 37.5
                else:
                    gauge.as_int = 16 if "total" in request.metric_name else 3
            return response

    server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
    service.add_RuntimeMetricServiceServicer_to_server(Metrics(), server)
    port = server.add_secure_port("127.0.0.1:0", grpc.local_server_credentials())
    server.start()
    yield port
    server.stop(None).wait()


@pytest.mark.parametrize(
    ("model", "subsystem", "generation", "device"),
    [
        ("0x0027", "0x004f", "v3", "dev/accel1"),
        ("0x005e", "0x0000", "v4", "dev/accel1"),
        ("0x006f", "0x0000", "v6e", "dev/vfio/11"),
    ],
)
def test_discovery(tmp_path, model, subsystem, generation, device):
    assert chips.find_chips() == []
    lay_out_chips(tmp_path / "system", 2, model, subsystem)
    _, second = chips.find_chips()
    assert (second.generation, second.device) == (generation, tmp_path / "system" / device)


def test_only_groups_that_form_a_mesh_are_offered():
    assert chips.subset_sizes(1) == [1]
    assert chips.subsets(8, 4) == [(0, 1, 2, 3), (4, 5, 6, 7)]
    with pytest.raises(PallasLabError, match="1 or 2 or 4, not 3"):
        chips.subsets(4, 3)


@pytest.mark.parametrize(
    ("model", "total", "subset", "bounds"),
    [
        ("0x0063", 8, range(8), "4,2,1"),
        ("0x006f", 8, range(8), "2,4,1"),
        ("0x0063", 2, range(2), "2,1,1"),
        ("0x0062", 2, range(2), "1,2,1"),
        ("0x0083", 4, range(4), "4,1,1"),
        ("0x0083", 4, (2, 3), "2,1,1"),
    ],
)
def test_a_kernel_is_a_slice_of_its_own(tmp_path, model, total, subset, bounds):
    lay_out_chips(tmp_path / "system", total, model)
    variables = chips.chip_variables(chips.find_chips(), subset)
    assert variables["TPU_CHIPS_PER_PROCESS_BOUNDS"] == bounds
    assert (variables["TPU_PROCESS_BOUNDS"], variables["CLOUD_TPU_TASK_ID"]) == ("1,1,1", "0")
    assert variables["TPU_PROCESS_ADDRESSES"] == f"localhost:{variables['TPU_PROCESS_PORT']}"


def test_a_server_that_is_confined_to_some_chips_gives_out_only_those(
    present, start_kernel, monkeypatch
):
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", "2,3")
    assert [target.count for target in targets.chip_targets(present)] == [2, 1]
    assert start_kernel("pallas-chips-1").run(VARIABLES) == "2 1,1,1"


def test_notebooks_share_a_host_and_a_busy_chip_names_its_holder(present, start_kernel):
    first, second = start_kernel("pallas-chips-1", "a.ipynb"), start_kernel("pallas-chips-2")
    assert first.run(VARIABLES) == "0 1,1,1"
    assert second.run(VARIABLES) == "2,3 1,2,1"
    with pytest.raises(PallasLabError, match=r"Chip 0: held by the notebook a\.ipynb.*Chips 2, 3"):
        start_kernel("pallas-chips-2")

    first.manager.shutdown_kernel(now=True)
    second.restart()
    assert second.run(VARIABLES) == "2,3 1,2,1"
    second.stop()
    assert start_kernel("pallas-chips-4").run(VARIABLES) == "0,1,2,3 2,2,1"


def test_a_reservation_holds_even_when_its_holder_cannot_be_seen(present, start_kernel):
    lock = os.open(present[3].pci, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    with pytest.raises(PallasLabError, match="Chip 3: held by a kernel of another user"):
        start_kernel("pallas-chips-4")
    os.close(lock)


def test_another_process_is_named_and_measured(present, start_kernel, metrics_port):
    with holding(present[1].device, metrics_port) as process:
        with pytest.raises(PallasLabError, match=f"Chip 1: held by process {process.pid}"):
            start_kernel("pallas-chips-4")
        assert usage.read_usage(present, chips.find_holders(present), deadline_s=120) == {
            1: {"hbm_used_bytes": 3, "hbm_total_bytes": 16, "duty_cycle_percent": 37.5}
        }


@pytest.mark.parametrize("metrics_port", [2], indirect=True)
def test_a_tpu7x_reports_for_each_of_its_two_devices(tmp_path, metrics_port):
    lay_out_chips(tmp_path / "system", model="0x0076")
    present = chips.find_chips()
    with holding(present[0].device, metrics_port):
        assert usage.read_usage(present, chips.find_holders(present), deadline_s=120) == {
            0: {"hbm_used_bytes": 6, "hbm_total_bytes": 32, "duty_cycle_percent": 37.5}
        }


def test_the_simulator_takes_no_chip(present, start_kernel, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    assert start_kernel("pallas-simulator").run("import os; os.getenv('JAX_PLATFORMS')") == "'cpu'"
    assert chips.find_holders(present) == {}
