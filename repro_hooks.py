"""What torch and pytest call wherever repro is installed: ``REPRO_GUARD``, and ``pytest --repro-audit``.

Every ``import torch`` and every pytest run imports this file. It lies outside the package and imports
none of it unasked, since a user's own repro.py, or a folder of that name, may hide the package.
"""

from __future__ import annotations

import os
import runpy
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest


def torch_imported() -> None:
    if "REPRO_WATCH" in os.environ or os.environ.get("REPRO_GUARD", "") not in ("", "0"):
        runpy.run_path(str(Path(__file__).parent / "repro/launcher/startup/repro_startup.py"))["start"]()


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
