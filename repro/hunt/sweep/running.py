"""Running all probes, side by side as far as the GPU's memory allows, and the record of that."""

from __future__ import annotations

import contextlib
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from repro.cases.runner import TIMEOUT, failure, torch_child
from repro.hunt.journal import Plan
from repro.hunt.search import Limits, free_bytes, require_device
from repro.hunt.sweep import screening
from repro.hunt.sweep.probes import Probe, operators, probes
from repro.process.child import Child
from repro.records import Case, Setup, Status, Trial, save
from repro.records.codec import suggestion
from repro.runtime.planner import forbidding
from repro.runtime.settings import overrides
from repro.system.loaded import Stack

_WORKERS = 4  # while one waits for the host, as when torch compiles a kernel, the others use the GPU
_WORKSPACE = 2**31  # bytes, for a CUDA context and a check
_FAULTS = (Status.WRONG, Status.CRASHED, Status.TIMED_OUT, Status.REFUSED)


@dataclass(frozen=True)
class Row:
    """One probe. ``trial`` is that of its first call that was not right, if there is one."""

    probe: str
    trial: Trial
    right: int = 0  # large calls
    too_large: int = 0  # calls that did not fit the memory
    seconds: float = 0.0
    case: str = ""  # the file, for a fault
    rule: str = ""  # that keeps the faulty call from torch under the guard

    @property
    def is_fault(self) -> bool:
        return self.trial.status in _FAULTS and self.trial.stage != "inputs"

    @property
    def is_gap(self) -> bool:
        """Whether something stays unknown. A layout that torch refuses is no gap: it has no such kernel."""
        unfinished = self.trial.status is not Status.RIGHT or self.too_large > 0
        return unfinished and not self.is_fault and self.trial.status is not Status.REFUSED


@dataclass(frozen=True)
class Sweep:
    FORMAT = "repro.sweep"

    plan: Plan
    stack: Stack
    seconds: float
    rows: tuple[Row, ...]


class _Memory:
    """Lets probes run together while their tensors fit."""

    def __init__(self, total: int) -> None:
        self.total = self._free = total
        self._changed, self._turn = threading.Condition(), threading.Lock()

    @contextlib.contextmanager
    def taken(self, size: int) -> Iterator[None]:
        size = min(size, self.total)
        with self._turn, self._changed:  # in turn, so that small probes do not starve a large one
            self._changed.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._changed:
                self._free += size
                self._changed.notify_all()


def _needed(setup: Setup) -> int:
    """The operands, and a guess at the results."""
    largest = max((spec.numel * spec.itemsize for _, spec in setup.call.tensors()), default=0)
    return setup.call.stored.bytes + largest + _WORKSPACE


def sweep(
    plan: Plan, names: Sequence[str], limits: Limits, folder: Path, show: Callable[[Row, float], None]
) -> Sweep:
    """Of the named operators, or of all. ``show`` gets each row and the share that is done."""
    start, gpu = time.monotonic(), plan.device != "cpu"
    with contextlib.ExitStack() as exits:
        children = [exits.enter_context(torch_child()) for _ in range(_WORKERS if gpu else 1)]
        chosen = _chosen(gpu, plan.dtypes, names)
        stack, free = require_device(children[0], plan.device), free_bytes(children[0], plan.device)
        folder.mkdir(parents=True, exist_ok=True)
        runner = _Runner(plan, stack, limits, folder, children, min(free, plan.memory or free))
        rows: list[Row] = []
        with ThreadPoolExecutor(len(children)) as pool:
            futures = [pool.submit(runner.run, probe) for probe in chosen]
            for future in futures:
                try:
                    rows.append(future.result())
                except KeyboardInterrupt:  # the rest is then recorded as not run
                    runner.deadline = 0
                    rows.append(future.result())
                show(rows[-1], len(rows) / len(chosen))
    found = Sweep(plan, stack, round(time.monotonic() - start, 1), tuple(rows))
    save(found, folder / "sweep.json")
    return found


def _chosen(gpu: bool, dtypes: tuple[str, ...], names: Sequence[str]) -> list[Probe]:
    chosen = probes(gpu, overrides().limit, dtypes, names)
    found = {probe.operator for probe in chosen}
    if unknown := [name for name in names if name not in found]:
        known = sorted(operators(gpu) - set(unknown))
        raise ValueError(f"the sweep has no operator {unknown[0]!r}; {suggestion(unknown[0], known)}")
    return chosen


class _Runner:
    def __init__(
        self, plan: Plan, stack: Stack, limits: Limits, folder: Path, children: Sequence[Child], memory: int
    ) -> None:
        self._plan, self._stack, self._timeout, self._folder = plan, stack, limits.timeout, folder
        self.deadline, self._memory = time.monotonic() + limits.seconds, _Memory(memory)
        self._imposed = overrides()  # read here, since the pool's threads do not inherit them
        self._idle: queue.SimpleQueue[Child] = queue.SimpleQueue()
        for child in children:
            child.share("torch._dynamo")  # a check imports it, which takes seconds
            self._idle.put(child)

    def run(self, probe: Probe) -> Row:
        if time.monotonic() > self.deadline:
            return Row(probe.name, Trial(Status.NOT_RUN, "the sweep was ended before its turn"))
        child = self._idle.get()
        try:
            return self._run(child, probe)
        finally:
            self._idle.put(child)

    def _run(self, child: Child, probe: Probe) -> Row:
        reply = child.call(screening.choose, probe, self._plan.device, timeout=TIMEOUT)
        if not reply.ok:
            return Row(probe.name, replace(failure(reply), status=Status.NOT_RUN))
        if isinstance(reply.value, str):
            status = Status.NOT_RUN if probe.required else Status.REFUSED
            detail = f"torch refuses the small call: {reply.value}"
            return Row(probe.name, Trial(status, detail, stage="inputs"))
        small, waiting = probe.choices[reply.value]
        row, alone = Row(probe.name, Trial(Status.OUT_OF_MEMORY, "no size fits the memory")), False
        while waiting:
            if waiting[0].call.stored.bytes > self._memory.total:
                row, waiting = replace(row, too_large=row.too_large + 1), waiting[1:]
                continue
            with self._memory.taken(self._memory.total if alone else _needed(waiting[0])):
                began = time.monotonic()
                right, trial = self._call(child, small, waiting, probe.periodic)
            seconds = round(row.seconds + time.monotonic() - began, 2)
            row, waiting = replace(row, right=row.right + right, seconds=seconds), waiting[right:]
            if trial.status is not Status.OUT_OF_MEMORY:
                row = replace(row, trial=trial)
                return self._with_case(row, small, waiting[0]) if row.is_fault else row
            if alone:
                row, waiting = replace(row, too_large=row.too_large + 1), waiting[1:]
            alone = True
        return row

    def _call(self, child: Child, small: Setup, large: Sequence[Setup], periodic: bool) -> tuple[int, Trial]:
        about = periodic, self._plan, {"limit": self._imposed.limit, "stack": self._imposed.stack}
        reply = child.call(screening.run, small, large, *about, timeout=self._timeout * len(large))
        right, trial = reply.value if reply.ok else (reply.progress, failure(reply))
        if trial.status is Status.TIMED_OUT and trial.stage != "call":
            trial = replace(trial, status=Status.NOT_RUN)
        if trial.status is Status.WRONG:  # the kernel may have written outside its result
            child.renew()
        return right, trial

    def _with_case(self, row: Row, small: Setup, large: Setup) -> Row:
        target = self._plan.target
        name = "sweep-" + re.sub(r"[^\w.]+", "-", row.probe)[:90]
        title = f"{row.probe}, by {target}: {row.trial.status.value}"
        device = "cpu" if self._plan.device == "cpu" else "cuda"
        case = Case(name, title, large, small, "a small size", device=device, backend=target.backend)  # type: ignore[arg-type]
        rule = forbidding(large.call, self._imposed.stack or self._stack, large.flags, self._imposed.limit)
        file = save(case, self._folder / f"{name}.json")
        return replace(row, case=str(file), rule=rule.name if rule else "")
