"""`pytest --pallas-lab=v5e:2x2` sends every Pallas TPU call of a test suite to the simulator.

JAX is imported only if the option is given.
"""

from pathlib import Path
from typing import Any

import pytest

from pallas_lab.errors import PallasLabError
from pallas_lab.files import file_path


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
    group.addoption(
        "--pallas-lab-report",
        metavar="FILE",
        action="append",
        default=[],
        help="Write the findings as SARIF (.sarif) or JSON (.json).",
    )
    group.addoption(
        "--pallas-lab-baseline", metavar="FILE", help="Allow the findings that this file lists."
    )
    group.addoption(
        "--pallas-lab-update-baseline",
        action="store_true",
        help="Accept today's errors into the baseline, and drop those that are gone.",
    )
    group.addoption(
        "--pallas-lab-lint-errors",
        action="store_true",
        help="Fail a test whose kernel the TPU compiler is sure to reject.",
    )
    group.addoption(
        "--pallas-lab-save", metavar="FOLDER", help="Save the faulty run of each failing test."
    )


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


def _folder(given: str | None) -> Path | None:
    if given is None:
        return None
    folder = file_path(given).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PallasLabError(f"Cannot make the folder {folder}: {error.strerror}.") from None
    return folder


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "pallas_lab_allow(*ids_or_kinds): findings that do not fail this test"
    )
    names = "allow", "report", "baseline", "update_baseline", "lint_errors", "save"
    given = {name: config.getoption(f"pallas_lab_{name}") for name in names}
    if not (topology := _start(config.getoption("pallas_lab"))):
        # An option that promises a check or a file must not silently do nothing.
        if name := next((name for name in names[1:] if given[name]), None):
            option = f"--pallas-lab-{name.replace('_', '-')}"
            raise pytest.UsageError(f"{option} needs --pallas-lab=TOPOLOGY, such as v5e:2x2.")
        return
    from pallas_lab.gating.pytest_hooks import SimulatingHooks
    from pallas_lab.gating.settings import Settings

    try:
        settings = Settings.of(topology, *(given[name] for name in names[:-1]))
        folder = _folder(given["save"])
    except PallasLabError as error:
        raise pytest.UsageError(f"pallas-lab: {error}") from None
    order = config.getoption("pallas_lab_dma_order")
    config.pluginmanager.register(SimulatingHooks(settings, folder, dma_order=order))
