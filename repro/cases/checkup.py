"""``repro check``: the stack, its diagnosis and the verdicts, for each environment and device."""

from __future__ import annotations

import re
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from repro.cases.runner import TIMEOUT, run_case, stack_of, torch_child
from repro.cases.target import Target
from repro.process.child import Child, Environment
from repro.records import Case, Result, Verdict
from repro.records.codec import OMIT_DEFAULT
from repro.system import native
from repro.system.diagnosis import Finding, diagnose
from repro.system.loaded import Stack


@dataclass(frozen=True)
class Report:
    """One device under one environment."""

    device: str
    stack: Stack
    findings: tuple[Finding, ...]
    results: tuple[Result, ...]
    seconds: tuple[float, ...] = field(default=(), metadata=OMIT_DEFAULT)  # that each case took


@dataclass(frozen=True)
class Checkup:
    FORMAT = "repro.checkup"

    reports: tuple[Report, ...]
    host: str = ""
    verdict: Verdict | None = None  # over all reports; worked out here, and stored for readers of the JSON

    def __post_init__(self) -> None:
        clear = Verdict.NOT_RUN if self.incomplete or not self.reports else Verdict.NOT_AFFECTED
        object.__setattr__(self, "verdict", Verdict.AFFECTED if self.fault else clear)

    def place(self, report: Report) -> str:
        """A report's device, with its interpreter if several were compared."""
        several = len({each.stack.executable for each in self.reports}) > 1
        return f"{report.stack.executable} on {report.device}" if several else report.device

    @property
    def fault(self) -> bool:
        faulty_stack = any(f.severity == "fault" for report in self.reports for f in report.findings)
        return faulty_stack or self._has(Verdict.AFFECTED)

    @property
    def incomplete(self) -> bool:
        return self._has(Verdict.NOT_RUN)

    def _has(self, verdict: Verdict) -> bool:
        return any(result.verdict is verdict for report in self.reports for result in report.results)


def device_name(text: str) -> str:
    """The name "cpu", "cuda" or "cuda:N". A bare number is a GPU."""
    name = f"cuda:{text}" if text.isdecimal() else text
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,4})?", name):
        raise ValueError(f"unknown device {text!r}; expected cpu, cuda or cuda:N")
    return name


def check(
    cases: Sequence[Case],
    environments: Sequence[Environment],
    device: str | None = None,
    target: Callable[[Case], Target] = lambda case: Target(case.backend),
    timeout: float = TIMEOUT,
    show: Callable[[Report | Result], None] = lambda _: None,
) -> Checkup:
    """``device`` may be "all". ``show`` gets each report before its results, then each result."""
    reports = []
    for environment in environments:
        with torch_child(environment) as child:
            for place in _every_gpu(child) if device == "all" else [device]:
                name = place or ("cuda" if any(case.device == "cuda" for case in cases) else "cpu")
                stack = stack_of(child, name)
                findings = tuple(diagnose(stack, native.architectures(), native.nvcc_version()))
                show(Report(name, stack, findings, ()))
                results, seconds = [], []
                for case in cases:
                    start = time.monotonic()
                    results.append(run_case(child, case, place, target(case), timeout))
                    seconds.append(round(time.monotonic() - start, 3))
                    show(results[-1])
                reports.append(Report(name, stack, findings, tuple(results), tuple(seconds)))
                child.renew()  # which frees this GPU
    return Checkup(tuple(reports), socket.gethostname())


def _every_gpu(child: Child) -> Sequence[str | None]:
    """With no GPU this still names the first, so that its absence is reported."""
    reply = child.call("repro.system.driver:count", timeout=TIMEOUT)
    return [f"cuda:{index}" for index in range(max(reply.value or 0, 1))]
