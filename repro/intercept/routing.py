"""What happens to one intercepted call: who computes it, and whether it is checked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repro.intercept import backward, failures, shortcuts
from repro.intercept.inspection import Inspection
from repro.intercept.leftovers import Leftover, leftover
from repro.intercept.state import Guard, cannot_cover, state
from repro.internals.dispatcher import tree_leaves
from repro.internals.threads import bypass, no_torch_function
from repro.records import Args, Call, TensorSpec, signature
from repro.runtime.native import Declined, Shortcut
from repro.runtime.operation import by_name, hooked_by, operation_for, vouches_for
from repro.runtime.plan import Plan, all_to_torch
from repro.runtime.planner import execute, gradients_at_risk, plan_for, stack_of
from repro.runtime.settings import overrides


class Settled(NamedTuple):
    """What the C++ hook does with the later calls of one kind, which need not come here again."""

    shortcut: Shortcut | None = None  # None sends them straight to torch
    covers_backward: bool = False  # their backward passes stay guarded after remove()
    left: Sequence[Leftover] = ()  # for the summary of each fast guard that meets such a call
    taken: Sequence[
        Plan
    ] = ()  # with these the hook may replay the shortcut in C++, and counts the calls itself


def on_large(overload: str, on_gpu: bool) -> None:
    """An operator that is not in the table has met or made a large tensor."""
    vouched = vouches_for(overload)
    if not vouched and backward.guards_here() and stack_of(torch.device("cuda" if on_gpu else "cpu")).has_gpu:
        _left_to_torch(signature.name_of(overload), "the guard can neither split it nor vouch for its kernel")


def _left_to_torch(call: object, reason: str) -> None:
    cannot_cover(f"{call} goes to torch with a tensor of 2^31 elements or more: {reason}")


def _report_large(overload: str, values: Any) -> None:
    for x in tree_leaves(values):
        dense = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested
        if dense and max(x.numel(), TensorSpec.of(x).span) >= overrides().limit - 1:
            return on_large(overload, x.is_cuda)
    return None


def on_call(overload: str, values: Sequence[Any], original: Callable[[], Any]) -> tuple[Any, Settled | None]:
    """The call's result, and what to do with later calls of its kind if that is settled."""
    own, operation, guards = signature.of(overload), hooked_by(overload), backward.guards_here()
    whole = Call(own.op, Args(zip(own.names, values, strict=True)))
    with no_torch_function():
        if not operation.rules:
            _report_large(overload, values)
        failure = None
        try:
            with bypass():
                parts = operation.parts(whole)
                steps = [_Step(call, guards) if call else None for call in parts.calls] if parts else []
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
        if not operation.rules:
            _report_large(overload, result)
        if not all(step.settled for step in steps if step):
            return result, None
        plans = [step.plan if step else None for step in steps]
        left = [each for step in steps if step for each in step.left]
        if all_to_torch(plans):
            return result, Settled(None, covers_backward, left)
        shortcut = None if parts.finish else shortcuts.for_later_calls(operation, parts.calls, plans)
        taken = [plan for plan in plans if plan and plan.backend == "native"]
        if any(
            plan.rule for plan in taken
        ):  # a removed guard may have to count them, which only Python knows
            taken = []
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
    if all(step.plan.backend == "torch" for step in given) and not (finish and given[0].inspection):
        result = original()
        results = list(result) if len(steps) > 1 else [result]
        for step, part in zip(steps, results, strict=True):
            if step:
                step.conclude(part)
        return result
    try:
        results = [step and step.conclude(execute(step.call, "auto", step.plan)) for step in steps]
    except Declined as declined:
        given[0].open = True
        if str(declined):
            _left_to_torch(given[0].plan.call, str(declined))
        result = original()
        _left_to_torch(given[0].plan.call, str(declined) or "its meta kernel refuses it")
        return result
    if finish is None:
        return tuple(results) if len(steps) > 1 else results[0]
    if given[0].plan.backend == "torch":  # that run was only for the check
        return original()
    with bypass():
        return finish(results[0])


class _Step:
    """One part of an intercepted call."""

    def __init__(self, call: Call, guards: tuple[Guard, ...]) -> None:
        self.call, self.guards = call, guards
        fast = state.fast  # a removed guard keeps its backward pass right, but not fast
        plan = plan_for(call, fast, tune=fast)
        verdict = next(filter(None, (guard.verdicts.get(plan.kind) for guard in guards)), None)
        self.plan = verdict or (plan if guards else _unguarded(plan))
        # Under a removed guard this is a backward pass, and a double backward may follow it.
        covers_all = guards != state.guards or any(guard.ledger for guard in guards)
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
        due = [ledger for ledger in ledgers if ledger.is_due(call, self.plan)]
        self.inspection = Inspection(call, self.plan, due, guards) if due else None

    def conclude(self, result: Any) -> Any:
        """Check the result if that is due, which may mend it in place, and count a reroute."""
        if self.inspection:
            with bypass(), torch.no_grad():
                self.plan = self.inspection.finish(result)
        for guard in self.guards if self.plan.backend != "torch" else ():
            guard.count(self.plan)
        return result

    @property
    def settled(self) -> bool:
        """Whether its plan is final, and no watcher needs to see later calls of its kind."""
        done = all((self.plan.kind, "torch") in ledger.done for ledger in self._ledgers)
        return done and not self.open and not self.plan.provisional


def _unguarded(plan: Plan) -> Plan:
    return (
        plan
        if plan.backend == "torch"
        else replace(plan, backend="torch", rule=None, reason="no guard is on")
    )
