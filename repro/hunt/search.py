"""The hunt itself: try calls, confirm each new kind of failure at once, and shrink at the end."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from repro.cases.runner import TIMEOUT, is_refusal, run_trial, stack_of, torch_child
from repro.cases.target import Target
from repro.hunt import jobs, reports
from repro.hunt.grouping import group_of, includes
from repro.hunt.guide import Guide
from repro.hunt.journal import Attempt, Finding, Journal, Plan
from repro.hunt.shrinking import Outcome, Shrinker
from repro.hunt.sizing import Scope, aim, largest_bytes
from repro.hunt.sketches import call_of, miniature, parameters, setup_of
from repro.process.child import Child, Environment
from repro.records import Sketch, Status, Trial
from repro.system.loaded import Stack

_SHRINK_SECONDS = 12  # reserved for shrinking each finding
_FINDINGS_SHARE = 0.4  # of the time: no more is reserved for confirming and shrinking together
_CONFIRMATIONS = 3  # calls of one group to try before it is left unconfirmed
_PATIENCE = 3  # a script waits so many times longer, to tell a hang from a slow call
_CPU_BYTES_PER_SECOND = 5e7  # of a large call with its check, on a slow machine
_LARGE_CPU_SECONDS = 45
_SMALL_BYTES = 2**24
_ALONE_BYTES = 2**29  # a call with a larger tensor may need all the memory, so two of them never run at once
_COMPILE_SECONDS = 30  # that a program gets beyond a call's time limit
_SHRINK_PROGRAM_SECONDS = 120
# Each worker has one core. Inductor would else start a pool of processes in each.
_COMPILING = Environment(variables={"TORCHINDUCTOR_COMPILE_THREADS": "1"})


class CannotHunt(RuntimeError):
    """The machine lacks what this hunt needs."""


@dataclass(frozen=True)
class Limits:
    seconds: float
    calls: int | None = None
    timeout: float = 15.0  # after which a call counts as hung
    workers: int = 1


def hunt(plan: Plan, limits: Limits, folder: Path, show: Callable[[Journal, float], None]) -> Journal:
    """``show`` gets the journal and the seconds used after each step. Ctrl-C ends the hunt in order."""
    start = time.monotonic()
    with contextlib.ExitStack() as open_children:
        environment = _COMPILING if plan.compiled else None
        children = [open_children.enter_context(torch_child(environment)) for _ in range(limits.workers)]
        stack, scope = require_device(children[0], plan.device), _prepare(children[0], plan)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(folder / ".lock", timeout=0):
                return _Search(Journal(folder, plan, stack), scope, limits, start).run(children, show)
        except Timeout:
            raise ValueError(f"another hunt is running in {folder}; expected another --out") from None


def require_device(child: Child, device: str) -> Stack:
    stack = stack_of(child, device)
    if stack.torch_error or (device != "cpu" and not stack.has_gpu):
        raise CannotHunt(stack.torch_error or f"{device} is not there: {stack.gpu_error}")
    return stack


def free_bytes(child: Child, device: str) -> int:
    if not (reply := child.call("repro.cases.instruments:free_bytes", device, timeout=TIMEOUT)).ok:
        raise CannotHunt(reply.detail)
    return int(reply.value)


def _prepare(child: Child, plan: Plan) -> Scope:
    """Refuse a target that cannot load, and say what may be drawn."""
    target, tensors = plan.target, 0
    for name in filter(None, (target.function, target.reference)):
        if not (reply := child.call(jobs.load_function, name, timeout=5 * TIMEOUT)).ok:
            raise ValueError(f"cannot import {name}: {reply.detail}")
        least, most = reply.value
        if not target.like:
            tensors = max(tensors, least, 1)
        elif not least <= len(positional := parameters(target.like)[0]) <= most:
            expected = ", ".join(positional)
            raise ValueError(f"{name} cannot be called like {target.like}; expected f({expected})")
    if target.backend == "native":  # noqa: SIM102
        if not (reply := child.call(jobs.require_native, plan.device, timeout=5 * TIMEOUT)).ok:
            raise CannotHunt(reply.detail)
    free = free_bytes(child, plan.device)
    # Whole gibibytes, so that a little more or less free memory draws the same calls.
    memory = min(free >> 30 << 30 or free, plan.memory or free)
    return Scope(target.like, plan.device != "cpu", memory, plan.dtypes, tensors, plan.compiled)


class _Search:
    """Each worker is a thread with a child of its own. It holds the lock, but while it waits for that."""

    def __init__(self, journal: Journal, scope: Scope, limits: Limits, start: float) -> None:
        self._journal, self._limits = journal, limits
        self._own, self._lock, self._alone = threading.local(), threading.Lock(), threading.Lock()
        self._drawn, self._stopped = len(journal.attempts), False
        self._plan, self._scope, self._start = journal.hunt.plan, scope, start
        self._guide = Guide()
        for attempt in journal.attempts:
            self._guide.learn(attempt.traits, attempt.trial)
        self._last_call = limits.calls and len(journal.attempts) + limits.calls
        self._suspects = [line for line, attempt in enumerate(journal.attempts) if attempt.group]
        self._shrunk_now: set[str] = set()
        self._being_confirmed: set[str] = set()  # groups
        self._recipes: dict[Sketch, jobs.Recipe | None] = {}
        self._confirming = 0.0  # seconds so far; a hang takes most of a minute

    def _left(self) -> float:
        return self._start + self._limits.seconds - time.monotonic()

    def run(self, children: list[Child], show: Callable[[Journal, float], None]) -> Journal:
        def work(child: Child) -> None:
            self._own.child = child
            with self._lock:
                while self._step():
                    show(self._journal, time.monotonic() - self._start)

        try:
            with contextlib.suppress(KeyboardInterrupt), ThreadPoolExecutor(len(children)) as pool:
                try:
                    if len(children) == 1:  # in this thread, Ctrl-C interrupts the call too
                        work(children.pop())
                    for worker in as_completed([pool.submit(work, child) for child in children]):
                        worker.result()
                finally:
                    self._stopped = True
        finally:
            for finding in self._journal.hunt.findings:
                self._write(finding)  # with the members that came later
            self._journal.save()
        return self._journal

    @contextlib.contextmanager
    def _child_for(self, sketch: Sketch) -> Iterator[Child]:
        """This worker's child. Within the block the other workers go on."""
        is_large = largest_bytes(call_of(sketch)) > _ALONE_BYTES
        self._lock.release()
        try:
            with self._alone if is_large else contextlib.nullcontext():
                yield self._own.child
        finally:
            self._lock.acquire()
        if self._stopped:
            raise KeyboardInterrupt

    def _step(self) -> bool:
        """Do the most urgent thing; False when time or work has run out."""
        attempts = self._journal.attempts
        # Also past the deadline, since a suspect alone says nothing.
        for line in (line for line in self._suspects if attempts[line].group not in self._being_confirmed):
            began = time.monotonic()
            self._suspects.remove(line)
            self._being_confirmed.add(attempts[line].group)
            self._confirm(line)
            self._being_confirmed.remove(attempts[line].group)
            self._confirming += time.monotonic() - began
            return True
        findings = self._journal.hunt.findings
        waiting = [f for f in findings if f.confirmed and not f.shrunk and f.name not in self._shrunk_now]
        waiting.sort(key=lambda finding: finding.trial.status is Status.TIMED_OUT)  # the slowest to shrink
        share = max(_FINDINGS_SHARE * self._limits.seconds - self._confirming, 0)
        reserve = min(_SHRINK_SECONDS * len(waiting), share)
        if waiting and self._plan.compiled and self._left() > 0:  # only a shrunk program shows its group
            self._shrink(waiting[0], min(self._left(), _SHRINK_PROGRAM_SECONDS))
        elif self._drawn != self._last_call and self._left() > reserve:
            self._search()
        elif waiting and self._left() > 0:
            self._shrink(waiting[0], self._left() / len(waiting))
        else:
            return False
        return True

    def _timeout(self, sketch: Sketch) -> float:
        extra = 0 if self._scope.gpu else call_of(sketch).stored.bytes / _CPU_BYTES_PER_SECOND
        return self._limits.timeout + extra + _COMPILE_SECONDS * self._plan.compiled

    def _try(self, sketch: Sketch, seconds: float) -> tuple[Trial, str]:
        """The trial, and its group if it shows a fault. A call that the clock cuts off shows none."""
        plan, timeout = self._plan, self._timeout(sketch)
        allowed = min(timeout, max(seconds, 0) + 1)
        setup = setup_of(sketch, plan.memory)
        with self._child_for(sketch) as child:
            trial = run_trial(child, setup, plan.device, plan.target, allowed, kernels=True, quick=True)
        if trial.status is Status.TIMED_OUT and (allowed < timeout or trial.stage != "call"):
            return replace(trial, status=Status.NOT_RUN), ""
        failed = trial.status in (Status.WRONG, Status.CRASHED, Status.TIMED_OUT) and trial.stage != "inputs"
        if not failed and not (trial.status is Status.REFUSED and self._must_accept(sketch, trial)):
            return trial, ""
        rounded = setup.real and trial.status is Status.WRONG
        return trial, group_of(sketch, trial, self._scope.gpu) + " on real values" * rounded

    def _must_accept(self, sketch: Sketch, trial: Trial) -> bool:
        """An error is no fault if torch, or the user's reference, lacks that kind of call too."""
        plan, target = self._plan, self._plan.target
        if is_refusal(trial) if target.function else target.backend in ("torch", "native"):
            return False
        small = sketch if call_of(sketch).stored.bytes < _SMALL_BYTES else miniature(sketch, (4, 8, 16, 32))
        other = Target(function=target.reference, like=target.like)
        setup, timeout = setup_of(small), self._timeout(small)
        with self._child_for(small) as child:
            tried = run_trial(child, setup, plan.device, other, timeout, quick=True)
        return tried.status is not Status.REFUSED

    def _search(self) -> None:
        self._drawn, began = self._drawn + 1, time.monotonic()
        allow_large = (self._scope.gpu or self._left() > _LARGE_CPU_SECONDS) and not self._alone.locked()
        sketch, traits = aim(self._plan.seed, self._drawn - 1, self._guide, self._scope, allow_large)
        trial, group = self._try(sketch, self._left())
        if group and "real" in sketch.options:  # a fault that exact values show too is clearer on those
            exact = sketch.without("real")
            again, its_group = self._try(exact, self._left())
            if its_group:
                sketch, trial, group = exact, again, its_group
        if trial.status is Status.NOT_RUN and self._left() <= 0:
            return  # it gets its turn when the hunt is resumed
        self._journal.add(Attempt(sketch, traits, trial, round(time.monotonic() - began, 3), group))
        self._guide.learn(traits, trial)
        if group:
            self._suspects.append(len(self._journal.attempts) - 1)

    def _recipe(self, sketch: Sketch, trial: Trial) -> jobs.Recipe | None:
        plan, setup = self._plan, setup_of(sketch, self._plan.memory)
        if sketch not in self._recipes and not reports.checks_by_itself(setup, plan.target):
            with self._child_for(sketch) as child:
                arguments = setup, plan.device, plan.target, trial.status is Status.WRONG
                reply = child.call(jobs.recipe_for, *arguments, timeout=TIMEOUT + self._timeout(sketch))
                if not reply.ok:
                    reply = child.call(jobs.recipe_for, *arguments[:3], False, timeout=TIMEOUT)
            self._recipes[sketch] = reply.value
        return self._recipes.get(sketch)

    def _script(self, sketch: Sketch, trial: Trial) -> str:
        timeout = _PATIENCE * self._timeout(sketch)
        return reports.script(sketch, trial, self._plan, timeout, self._recipe(sketch, trial))

    def _second_opinion(self, sketch: Sketch, trial: Trial) -> tuple[bool, str]:
        source, timeout = self._script(sketch, trial), TIMEOUT + 6 * self._timeout(sketch)
        plan, setup = self._plan, setup_of(sketch, self._plan.memory)
        with self._child_for(sketch) as child:
            child.renew()
            reply = child.call(jobs.run_script, source, timeout=timeout)
            opinion = reply.output.strip().rpartition("\n")[2] or reply.detail
            if reply.value == 1 or reports.checks_by_itself(setup, plan.target):
                return reply.value == 1, opinion
            if recipe := self._recipes.get(sketch):  # so its script must never say that the call is right
                self._recipes[sketch] = recipe._replace(sign=None, is_blind=True)
            again = run_trial(child, replace(setup, seed=setup.seed + 1), plan.device, plan.target, timeout)
        return (
            again.status is trial.status,
            f"the script cannot tell, but on other inputs the call is {again}",
        )

    def _confirm(self, line: int) -> None:
        attempt, findings = self._journal.attempts[line], self._journal.hunt.findings
        group, sketch, trial = attempt.group, attempt.sketch, attempt.trial
        alike = (x for x in findings if x.group == group or (x.confirmed and includes(x.group, group)))
        known = next(alike, None)
        earlier = sum(each.group == group for each in self._journal.attempts[:line])
        if known and (known.confirmed or line <= known.first_seen or earlier >= _CONFIRMATIONS):
            return
        confirmed, opinion = self._second_opinion(sketch, trial)
        taken = {finding.name for finding in self._journal.hunt.findings} | self._shrunk_now
        name = (
            known.name if known else next(x for n in itertools.count(1) if (x := f"finding-{n}") not in taken)
        )
        self._write(Finding(name, group, sketch, trial, confirmed, opinion, first_seen=line))

    def _shrink(self, finding: Finding, seconds: float) -> None:
        self._shrunk_now.add(finding.name)
        end = time.monotonic() + 0.8 * seconds  # the rest is for confirming the result
        trials, groups = {finding.sketch: finding.trial}, {finding.sketch: finding.group}

        def probe(sketch: Sketch) -> Outcome:
            if (left := end - time.monotonic()) <= 0:
                raise TimeoutError
            trials[sketch], groups[sketch] = self._try(sketch, left)
            status = trials[sketch].status
            if status is Status.NOT_RUN and time.monotonic() >= end:
                raise TimeoutError
            fails = includes(groups[sketch], finding.group)
            return "fails" if fails else "right" if status is Status.RIGHT else "other"

        shrinker = Shrinker(finding.sketch, probe)
        with contextlib.suppress(TimeoutError):
            shrinker.run()
            finding = replace(finding, shrunk=True)
        best, (difference, neighbour) = shrinker.best, shrinker.neighbour()
        if best != finding.sketch:
            confirmed, opinion = self._second_opinion(best, trials[best])
            if not confirmed:
                return
            finding = replace(finding, second_opinion=opinion, neighbour=None, difference="")
        if neighbour:
            finding = replace(finding, neighbour=neighbour, difference=difference)
        if any(
            x.group == groups[best] and x.name != finding.name and x.confirmed
            for x in self._journal.hunt.findings
        ):
            self._journal.remove(finding.name)
        else:
            self._write(replace(finding, group=groups[best], sketch=best, trial=trials[best]))

    def _write(self, finding: Finding) -> None:
        reports.write(self._journal, finding, self._script(finding.sketch, finding.trial))
