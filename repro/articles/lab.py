"""A notebook's child process. The notebook's own functions run in it, so a crash is only a result."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import cloudpickle

from repro.articles import page
from repro.cases import runner
from repro.cases.checkup import device_name
from repro.process.child import Environment, Reply
from repro.records import Case, Measurement, Result, Verdict
from repro.system import native
from repro.system.diagnosis import diagnose
from repro.versions.environments import with_cudnn

TIMEOUT = 900.0

Measurements = tuple[Measurement, ...]


def measurements(group: str, values: Mapping[str, float], unit: str = "ms") -> Measurements:
    return tuple(Measurement(group, label, value, unit) for label, value in values.items())


def inconclusive(result: Result, why: str) -> Result:
    """The result of a run that could not have shown the fault: "not affected" becomes "not run"."""
    if result.verdict is not Verdict.NOT_AFFECTED:
        return result
    reason = f"the result is right, but that says nothing about this stack. {why}"
    return replace(result, verdict=Verdict.NOT_RUN, reason=reason)


class Lab:
    """The child process in which a notebook runs its experiments, and the stack that it has loaded.

    ``device`` "auto" is the GPU if there is one. ``cudnn`` is a version or a folder to load.
    """

    def __init__(
        self,
        device: str | int = "auto",
        cudnn: str = "",
        download: bool = False,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        environment = Environment(variables=variables or {})
        self.child = runner.torch_child(with_cudnn(environment, cudnn, download) if cudnn else environment)
        self._device_is_chosen = device != "auto"
        self.device = "cuda" if device == "auto" else device_name(str(device))
        self.stack = runner.stack_of(self.child, self.device)
        self.has_gpu = self.device != "cpu" and self.stack.has_gpu
        if device == "auto" and not self.has_gpu:
            self.device = "cpu"

    def __enter__(self) -> Lab:
        return self

    def __exit__(self, *_: object) -> None:
        self.child.close()

    def show(self) -> None:
        """Show the stack, and anything that is wrong with it."""
        page.table((), self.stack.rows())
        for finding in diagnose(self.stack, native.architectures(), native.nvcc_version()):
            fix = f"\nFix: {finding.fix}" if finding.fix else ""
            page.say(finding.message + fix, "bad" if finding.severity == "fault" else "muted")

    def call(self, function: Callable[..., Any], *args: Any, fresh: bool = False) -> Reply:
        """Run a function in the child. ``fresh`` gives it a new CUDA context, so cuDNN chooses anew."""
        if fresh:
            self.child.renew()
            if function.__module__.startswith("repro."):  # or else each new process would import it again
                self.child.share(function.__module__)
        job = cloudpickle.dumps((function, args))
        return self.child.call("repro.process.worker:call_pickled", job, timeout=TIMEOUT)

    def value_of(self, function: Callable[..., Any], *args: Any) -> Any:
        """What a function returns in a fresh child. If it fails, show why, and return None."""
        reply = self.call(function, *args, fresh=True)
        if not reply.ok:
            page.not_run(reply.failure)
        return reply.value

    def result(self, case: Case, verdict: Verdict, reason: str, measured: Measurements = ()) -> Result:
        """A verdict on this lab's stack and device."""
        return Result(case, verdict, reason, self.stack, self.device, measurements=measured)

    @property
    def why_no_gpu(self) -> str:
        return self.stack.gpu_error or "the device is the CPU"

    def device_for(self, case: Case) -> str:
        """The device to run a case on. With no GPU a GPU case keeps "cuda", so its verdict says why."""
        return self.device if case.device == "cuda" and self._device_is_chosen else case.device

    def run(self, case: Case, repeats: int = 0) -> Result:
        return runner.run_case(self.child, case, self.device_for(case), repeats=repeats)

    def lacks_gpu(self, what: str) -> bool:
        """Whether there is no GPU to use. If so, it tells the reader that ``what`` did not run."""
        if not self.has_gpu:
            page.not_run(f"{what} needs a GPU")
        return not self.has_gpu
