"""`pytest --pallas-lab=v5e:2x2` sends every Pallas TPU call of a test suite to the simulator.

JAX is imported only if the option is given.
"""

import collections
import contextlib
from collections.abc import Generator
from typing import Any

import pytest

from pallas_lab.errors import PallasLabError
from pallas_lab.text import plural


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("pallas-lab")
    group.addoption(
        "--pallas-lab",
        metavar="TOPOLOGY",
        help="Simulate every Pallas TPU call on this slice, such as v5e:2x2.",
    )
    group.addoption(
        "--pallas-lab-allow",
        metavar="KIND",
        action="append",
        default=[],
        help="A kind of finding that fails no test.",
    )
    group.addoption(
        "--pallas-lab-dma-order",
        choices=("any", "fifo"),
        default="any",
        help="The order in which DMAs on one route may finish.",
    )


class _Simulating:
    def __init__(self, topology: Any, options: dict[str, Any]) -> None:
        self._topology, self._options = topology, options
        self._calls: collections.Counter[str] = collections.Counter()

    @contextlib.contextmanager
    def _intercepting(self, item: Any = None) -> Generator[None]:
        from pallas_lab.dispatch.interception import simulating

        runs: list[Any] = []
        try:
            with simulating(self._topology, **self._options) as runs:
                yield
        finally:
            if item is not None and runs:  # A report's properties reach the controller of xdist.
                item.user_properties.append(("pallas_lab_calls", len(runs)))

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, Any]:
        from pallas_lab.frontend.tracing.chip_identity import as_chip

        with as_chip(self._topology):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, Any, Any]:
        with self._intercepting(item):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        with self._intercepting(item):
            return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "teardown":
            counts: list[Any] = [
                n for name, n in report.user_properties if name == "pallas_lab_calls"
            ]
            self._calls += {report.nodeid: sum(counts)}  # type: ignore[arg-type]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._calls:
            counts = (
                f"{plural(self._calls.total(), 'kernel call')} in "
                f"{plural(len(self._calls), 'test')}"
            )
            terminalreporter.write_line(f"pallas-lab: simulated {counts} on {self._topology.name}")
        else:
            message = "pallas-lab: no Pallas call was intercepted, so no kernel was checked"
            terminalreporter.write_line(message, yellow=True, bold=True)


def _start(name: str | None) -> Any:
    if name is None:
        return None
    from pallas_lab.dispatch.interception import use_cpu_devices

    try:
        return use_cpu_devices(name)
    except PallasLabError as error:
        raise pytest.UsageError(f"--pallas-lab: {error}") from None


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Runs before any conftest can start JAX."""
    _start(early_config.known_args_namespace.pallas_lab)


def pytest_configure(config: pytest.Config) -> None:
    if topology := _start(config.getoption("pallas_lab")):
        from pallas_lab.dispatch.interception import check_kinds

        try:
            allow = check_kinds(config.getoption("pallas_lab_allow"))
        except PallasLabError as error:
            raise pytest.UsageError(f"--pallas-lab-allow: {error}") from None
        options = {"allow": allow, "dma_order": config.getoption("pallas_lab_dma_order")}
        config.pluginmanager.register(_Simulating(topology, options))
