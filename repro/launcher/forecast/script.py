"""The watcher of ``repro forecast``, in each of the job's processes."""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from repro.intercept.state import announce
from repro.internals import autograd, patches
from repro.launcher.forecast import fake_cuda, kernels, ranks, stops
from repro.launcher.forecast.devices import Devices, as_the_script_sees
from repro.launcher.forecast.files import Scratch
from repro.launcher.forecast.steps import Steps
from repro.launcher.forecast.tensors import Place, place_of
from repro.records import Args, signature
from repro.system import machines
from repro.watch.forecast_report import Report
from repro.watch.forecasts import Forecast

REPORT_SECONDS = 2  # a process that is killed leaves a report that is at most so old
_WAIT_SECONDS = 10  # for the launcher, which ends the whole job once it reads that one process has stopped


def _run_backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with as_the_script_sees():
        return original(*args, **kwargs)


def _with_hooks(original: Callable[..., None], hooks: Any, pack_hook: Any, unpack_hook: Any) -> None:
    original(hooks, as_the_script_sees()(pack_hook), as_the_script_sees()(unpack_hook))


class ScriptForecast(Forecast):
    """It is on in every thread, until the process ends."""

    def __init__(
        self, machine: dict[str, Any], fast: bool, steps: int | None, scratch: str, caches: list[str]
    ) -> None:
        super().__init__(machines.stack(**machine), fast)
        self._steps = Steps(steps, self._memory)
        self._repeated: str | None = None
        self._problem: str | None = None
        self._stopped = False
        self._reported = time.monotonic()
        self._depths: dict[int, int] = {}  # of each thread's calls of modules
        self._files = Scratch(scratch, caches)
        self._files.install()
        stops.on_stop = self._give_up
        fake_cuda.install(self.stack, self._memory)
        ranks.install()
        patches.SAVED_TENSOR_HOOKS.wrap(_with_hooks)
        patches.CALL_MODULE.wrap(self._call_module)
        patches.RUN_BACKWARD.wrap(_run_backward)
        patches.Patch("torch.optim", "Optimizer.__init__").wrap(self._new_optimizer)
        patches.Patch("threading", "Thread.start").wrap(self._start_thread)
        register_optimizer_step_post_hook(self._after_optimizer)
        self._show_error, sys.excepthook = sys.excepthook, self._failed
        self.__enter__()
        Devices().__enter__()

    def summary(self) -> Report:
        return replace(
            self.report(),
            steps=self._steps.taken,
            repeated=self._repeated,
            problem=self._problem,
            stopped=self._stopped,
            guesses=tuple(stops.guesses),
            unwritten=tuple(self._files.changed),
        )

    def forked(self) -> None:
        """Such as a data loader's worker. What it has inherited is in its parent's report."""
        self.calls = 0
        self._counts.clear()

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return kernels.run(func, args, kwargs)

    def _is_on_gpu(self, x: torch.Tensor) -> bool:
        return place_of(x) is Place.GPU

    def _see(self, overload: str, args: Args, result: Any) -> None:
        given = signature.tensors_of([*args.values(), result])
        if not any(map(self._is_on_gpu, given)):
            return
        findings = len(self._counts)
        super()._see(overload, args, result)
        self._steps.see(overload, tuple((x.shape, x.dtype) for x in given))
        if len(self._counts) > findings or time.monotonic() > self._reported + REPORT_SECONDS:
            self._reported = time.monotonic()
            announce()
        if not self._depths.get(threading.get_ident()) and autograd.current_node() is None:
            self._stop_if(self._steps.after_loose_call())

    def _call_module(self, original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        thread, calls = threading.get_ident(), self.calls
        depth = self._depths.get(thread, 0)
        self._depths[thread] = depth + 1
        try:
            result = original(module, *args, **kwargs)
        finally:
            self._depths[thread] = depth
        if not depth and self.calls > calls and autograd.current_node() is None:
            self._stop_if(self._steps.after_model(id(module)))
        return result

    def _new_optimizer(
        self, original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._steps.expect(id(optimizer))
        original(optimizer, *args, **kwargs)

    def _after_optimizer(self, optimizer: Any, *_: Any) -> None:
        if self.calls:
            self._stop_if(self._steps.after_optimizer(id(optimizer)))
        else:
            self._stop_if(self._steps.after_step_on_host())

    def _start_thread(self, original: Callable[..., Any], thread: Any) -> None:
        work = thread.run

        def run() -> None:
            with self._watching_thread(), Devices():
                work()

        thread.run = run
        original(thread)

    def _failed(self, kind: type[BaseException], error: BaseException, trace: Any) -> None:
        line = stops.where(reversed(list(traceback.walk_tb(trace))))
        self._problem = f"it raised {kind.__name__}: {str(error).strip()[:600]}\n    at {line}"
        self._show_error(kind, error, trace)

    def _stop_if(self, repeated: str | None) -> None:
        if repeated:
            self._repeated = f"{repeated}\n    at {stops.where()}"
            self._stop()

    def _give_up(self, problem: str) -> NoReturn:
        self._problem = problem
        self._stop()

    def _stop(self) -> NoReturn:
        """Neither the script's ``finally`` blocks nor a shell script's next command may run."""
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            stream.flush()
        self._stopped = True
        announce()
        time.sleep(_WAIT_SECONDS)
        os._exit(1)
