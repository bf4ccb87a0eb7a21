"""`pytest --safeops`, and the `simulate` fixture.

pytest loads this wherever safeops is installed, so it uses nothing that an old pytest lacks.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any, Callable

import pytest

import safeops
from safeops._core.runtime import sync_points
from safeops._core.runtime.state import state


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("safeops").addoption(
        "--safeops",
        action="store_true",
        help="guard each test as the SAFEOPS_ variables say, and fail the one that leaves a fault pending",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("safeops"):
        try:
            _guard()
        except safeops.ConfigError as error:
            raise pytest.UsageError(f"--safeops: {error}") from None
        config.pluginmanager.register(_Guarding())


@pytest.fixture
def simulate() -> Iterator[Callable[..., Any]]:
    """`safeops.testing.simulate`. The device is called npu, and is healthy when the test starts and after it."""
    safeops.testing.simulate()
    yield safeops.testing.simulate
    safeops.testing.simulate()


def _guard() -> None:
    """Settings that a conftest.py or a fixture has given to `enable` are left in force."""
    if state.process is None:
        safeops.enable()


def _raise_pending(cause: BaseException | None) -> None:
    """Whatever its thread, task or mode: no later test may meet it."""
    __tracebackhide__ = True
    try:
        sync_points.refuse(sync_points.take(list(state.busy)))
    except safeops.SafeOpsError as fault:
        raise fault.with_traceback(None) from cause  # the message names the line, and our frames would bury it


class _Guarding:
    def pytest_report_header(self) -> str:
        return f"safeops: mode {state.process.policy.mode.name if state.process else 'off'}"

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, None]:
        """A fault from importing a module of tests is that module's, and not the first test's."""
        outcome = yield
        fault = sync_points.take(list(state.busy))
        if fault is not None and outcome.get_result().passed:
            report = outcome.get_result()
            report.outcome, report.longrepr = "failed", f"safeops.{type(fault).__name__}: {fault}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        _guard()  # an earlier test may have called `disable`

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        """After setup, the test and teardown alike. A replaced value may have failed the test, so the fault leads."""

        def raise_waiting() -> None:
            __tracebackhide__ = True
            _raise_pending(call.excinfo.value if call.excinfo else None)

        call.excinfo = call.from_call(raise_waiting, call.when).excinfo or call.excinfo
