"""What happens to one intercepted call: who computes it, and whether it is checked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repro.intercept import backward, failures, shortcuts
from repro.intercept.inspection import Inspection
from repro.intercept.large import LargeCall, is_large
from repro.intercept.leftovers import Leftover, leftover
from repro.intercept.retests import OperatorRetest
from repro.intercept.state import Guard, state
from repro.internals.threads import bypass, no_torch_function
from repro.oracle import live
from repro.records import Args, Call, signature
from repro.records.summary import Unchecked
from repro.runtime import derived
from repro.runtime.native import Declined
from repro.runtime.operation import by_name, hooked_by, operation_for
from repro.runtime.plan import Plan, all_to_torch
from repro.runtime.planner import execute, gradients_at_risk, plan_for, stack_of
from repro.runtime.prediction import holds_large


class Settled(NamedTuple):
    """What the C++ hook does with the later calls of one kind, which need not come here again."""

    shortcut: shortcuts.Shortcut | None = None  # None sends them straight to torch
    covers_backward: bool = False  # their backward passes stay guarded after remove()
    left: Sequence[Leftover] = ()  # for the summary of each fast guard that meets such a call
    taken: Sequence[Plan] = ()  # with these the hook may replay the shortcut in C++, and counts the calls
    unchecked: Unchecked | None = None  # for the list of each guard that meets such a call


def on_large(overload: str, values: Sequence[Any], result: Any) -> Settled | None:
    """torch has made a large result of small tensors. It is checked, and mended in place."""
    return on_call(overload, values, lambda: result, has_run=True)[1]


def on_call(
    overload: str, values: Sequence[Any], original: Callable[[], Any], has_run: bool = False
) -> tuple[Any, Settled | None]:
    """The call's result, and what to do with later calls of its kind if that is settled."""
    own, operation, guards = signature.of(overload), hooked_by(overload), backward.guards_here()
    whole = Call(own.op, Args(zip(own.names, values, strict=True)))
    with no_torch_function():
        failure = None
        try:
            with bypass():
                parts = operation.parts(whole)
                steps = (
                    [_Step(call, guards, has_run) if call else None for call in parts.calls] if parts else []
                )
        except Warning:  # the user's filter has made an error of it
            raise
        except Exception as error:
            failure = error
        if failure is not None:
            try:
                backward.cover(overload, values)
                return failures.run_unplanned(overload, whole, original, failure), None
            finally:
                del failure  # its traceback holds this frame, and so the call's tensors
        if parts is None:
            return original(), None
        if covers_backward := any(step.covers_backward for step in steps if step):
            backward.cover(overload, values)
        result = _run(steps, parts.finish, original)
        if not covers_backward and (covers_backward := any(step.large for step in steps if step)):
            backward.cover(overload, values)  # only its result has shown that it is large
        if not all(step.settled for step in steps if step):
            return result, None
        plans = [step.plan if step else None for step in steps]
        left = [each for step in steps if step for each in step.left]
        if all_to_torch(plans):
            unchecked = (step.large.unchecked for step in steps if step and step.large)
            return result, Settled(None, covers_backward, left, (), next(filter(None, unchecked), None))
        shortcut = (
            None if parts.finish or has_run else shortcuts.for_later_calls(operation, whole, parts, plans)
        )
        # The C++ hook counts replays only for the guards that are on.
        taken = [plan for plan in plans if plan and plan.backend == "native" and guards == state.guards]
        return result, Settled(shortcut, covers_backward, left, taken) if shortcut else None


def run_by_rules(call: Call) -> Any:
    """As under the plain guard, but no watcher sees it. The caller has turned the hooks off."""
    operation, own = operation_for(call.op), signature.of(call.op)
    parts = operation.parts(call) if operation.rules else None
    plans = [plan_for(part, fast=False) if part else None for part in parts.calls] if parts else []
    if not parts or all_to_torch(plans):
        return own(call.args)
    results: Any = [
        part and execute(part, "auto", plan) for part, plan in zip(parts.calls, plans, strict=True)
    ]
    return parts.finish(results[0]) if parts.finish else tuple(results) if len(results) > 1 else results[0]


def _run(
    steps: list[_Step | None], finish: Callable[[Tensor], Tensor] | None, original: Callable[[], Any]
) -> Any:
    given = [step for step in steps if step]
    if all(step.plan.backend == "torch" for step in given) and not (finish and given[0].is_checked):
        result = original()
        results = list(result) if len(steps) > 1 else [result]
        for step, part in zip(steps, results, strict=True):
            if step:
                step.conclude(part, is_whole=finish is None)
        return result
    try:
        results = [step and step.conclude(execute(step.call, "auto", step.plan)) for step in steps]
    except Declined as declined:
        for step in given:
            step.fall_back(declined)
        return _run(steps, finish, original)
    if finish is None:
        return tuple(results) if len(steps) > 1 else results[0]
    if given[0].plan.backend == "torch":  # that run was only for the check
        return original()
    with bypass():
        return finish(results[0])


class _Step:
    """One part of an intercepted call."""

    def __init__(self, call: Call, guards: tuple[Guard, ...], has_run: bool) -> None:
        self.call, self.guards = call, guards
        fast = state.fast and not has_run  # a removed guard keeps its backward pass right, but not fast
        plan = plan_for(call, fast, tune=fast)
        verdict = next(filter(None, (guard.verdicts.get(plan.kind) for guard in guards)), None)
        self.plan = verdict or (plan if guards else _unguarded(plan))
        self.large: LargeCall | None = None
        if has_run:
            self.plan = _unguarded(self.plan)
        elif guards and self.plan.backend == "torch" and is_large(call, self.plan):
            self.large = LargeCall(call, self.plan, guards)
            self.plan = self.large.begin()
        # Under a removed guard this is a backward pass, and a double backward may follow it.
        covers_all = guards != state.guards or bool(self.large) or any(guard.ledger for guard in guards)
        self.covers_backward = covers_all or bool(guards and (self.plan.rule or gradients_at_risk(self.plan)))
        self.left = [leftover(plan)] if fast and plan.backend == "torch" and call.op in by_name else []
        for guard in state.guards:
            guard.leave(self.left)
        recording = [audit.notice(call, plan) for audit in state.audits]
        watchers: list[Any] = [*guards, *state.audits]
        ledgers = [each.ledger for each in watchers if each.ledger]
        # Whether later calls of its kind must come here too.
        self.open = any(recording) or any(ledger.every for ledger in ledgers)
        self._ledgers = ledgers
        self.inspection: Inspection | None = None
        self._inspect()

    @property
    def is_checked(self) -> bool:
        return bool(self.inspection or (self.large and not self.large.settled))

    def fall_back(self, declined: Declined) -> None:
        """A backend cannot run the call after all, so it goes to torch, and is checked."""
        if self.plan.backend != "torch":
            self.open |= str(declined) != derived.NO_CUT  # else the next call of its kind may fare better
            self.plan, self.inspection = _unguarded(self.plan), None
            self.large = self.large or LargeCall(self.call, self.plan, self.guards)
            with bypass():
                self.large.begin(declined)
            self._inspect()

    def _inspect(self) -> None:
        due = [ledger for ledger in self._ledgers if ledger.is_due(self.call, self.plan)]
        self.retest = None
        if (audited := [x.ledger for x in state.audits if x.ledger in due]) and live.is_opaque(self.call):
            self.retest = OperatorRetest(self.call, self.plan, audited)
            due = [ledger for ledger in due if ledger not in audited]
        self.inspection = Inspection(self.call, self.plan, due, self.guards) if due else None

    def conclude(self, result: Any, is_whole: bool = True) -> Any:
        """Check the result if that is due, which may mend it in place, and count a reroute."""
        with bypass(), torch.no_grad():
            unseen = self.guards and is_whole and not self.large and self.plan.backend == "torch"
            if unseen and stack_of(self.plan.device).has_gpu and holds_large(result):
                self.large = LargeCall(self.call, self.plan, self.guards)
                self.large.begin(has_run=True)
            if self.large and self.plan.backend == "torch":
                self.plan = self.large.finish(result)
            if self.inspection and (verdict := self.inspection.finish(result)).rule == "verify":
                self.plan = verdict
        if self.retest:
            self.retest.finish(result)
        for guard in self.guards if self.plan.backend != "torch" else ():
            guard.count(self.plan)
        return result

    @property
    def settled(self) -> bool:
        """Whether its plan is final, and no watcher needs to see later calls of its kind."""
        done = all((self.plan.kind, "torch") in ledger.done for ledger in self._ledgers)
        return done and not self.open and not self.plan.provisional and (not self.large or self.large.settled)


def _unguarded(plan: Plan) -> Plan:
    return (
        plan
        if plan.backend == "torch"
        else replace(plan, backend="torch", rule=None, reason="no guard is on")
    )
