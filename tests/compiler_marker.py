"""`@pytest.mark.libtpu`: a test that needs the TPU compiler skips without it, and is counted."""

import importlib.util

import pytest

REASON = "needs libtpu, the TPU compiler, which is not installed"


def pytest_addoption(parser):
    parser.addoption(
        "--require-libtpu", action="store_true", help="Fail, not skip, the tests that need libtpu."
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "libtpu: needs the TPU compiler")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("libtpu") and importlib.util.find_spec("libtpu") is None:
        if item.config.getoption("require_libtpu"):
            pytest.fail(REASON, pytrace=False)
        pytest.skip(REASON)


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", ())
    if count := sum(REASON in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(
            f"{count} skipped for want of libtpu; --require-libtpu makes them fail."
        )
