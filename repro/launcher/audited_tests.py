"""The hooks of ``pytest --repro-audit``."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from repro import records
from repro.records.summary import Summary


class AuditedTests:
    """Each test gets an audit of its own, so its verdict does not depend on the tests that ran before it."""

    def __init__(self, config: pytest.Config) -> None:
        self._out = config.invocation_params.dir / config.getoption("repro_out")
        self._every = config.getoption("repro_every")
        if self._every is not None and self._every < 1:
            raise pytest.UsageError(f"--repro-every is {self._every}; expected 1 or more")
        if self._out.is_file():
            raise pytest.UsageError(f"--repro-out {self._out} is a file; expected a folder for the cases")
        self._reported = 0  # of the current audit's findings
        self._summaries: list[Summary] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, Any, Any]:
        """The audit starts only here, so that a conftest.py can set variables before torch is imported."""
        from repro.watch.audits import audit

        with audit(self._out, every=self._every) as self._audit:
            self._reported = 0
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        try:
            return (yield)
        finally:
            self._fail_on_findings()

    # A wrong result in a fixture is an error of its setup or its teardown.
    pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call

    def _fail_on_findings(self) -> None:
        """If the test has failed by itself, pytest shows that error too."""
        new, self._reported = self._audit.findings[self._reported :], len(self._audit.findings)
        if new:
            pytest.fail("\n".join(f"repro: {finding}" for finding in new), pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        """The summary goes with the last report, since under xdist another process prints it."""
        report = yield
        if call.when == "teardown":
            report.repro_summary = records.to_document(self._audit.summary())
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if document := getattr(report, "repro_summary", None):
            self._summaries.append(records.from_document(Summary, document))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        text = f"tests: {len(self._summaries)}, {Summary.merged(self._summaries)}"
        terminalreporter.write_line(f"repro audit: {text if self._summaries else 'no test ran'}")
