"""``pytest --repro-audit``. Every pytest run imports this file, so it imports nothing without the flag."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("repro", "checking PyTorch's results")
    group.addoption(
        "--repro-audit",
        action="store_true",
        help="Run each test under repro.audit(), and fail the test in which a result is wrong.",
    )
    group.addoption(
        "--repro-out", default="repro-cases", metavar="DIR", help="The folder for the cases of wrong results."
    )
    group.addoption(
        "--repro-every", type=int, metavar="N", help="Check each kind of call again after so many calls."
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("repro_audit"):
        from repro.launcher.audited_tests import AuditedTests

        config.pluginmanager.register(AuditedTests(config))
