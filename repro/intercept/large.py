"""A large call that no rule keeps from torch is split or checked, and never just trusted.

If its kernel is not known to be safe, it is split, since a crash cannot be checked afterwards. Else the first
result of its kind is checked, and mended if it is wrong. Where only one of the two can be done, that is done.
"""

from __future__ import annotations

import time
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from repro.intercept import inspection, layers
from repro.intercept.ledger import is_blank, is_capturing
from repro.intercept.state import Guard, announce, cannot_cover
from repro.oracle import CannotCheck, Check, checking, effects, live
from repro.records import Call
from repro.records.summary import Unchecked
from repro.runtime import derived, prediction, settings
from repro.runtime.native import Declined
from repro.runtime.operation import by_operator, operation_for, vouches_for
from repro.runtime.plan import Plan
from repro.runtime.planner import execute, stack_of
from repro.runtime.settings import overrides

# So many kinds of each operator are checked whatever that costs. A model of fixed shapes rarely has more.
FREE_KINDS = 16
_MOST_SECONDS = 3.0  # of further checks in one stretch
_SHARE = 0.04  # of the time that passes is added to that allowance
_MOST_KINDS = 2**15
_UNSAFE = "a tensor of this call spans 2^31 elements or more, where its kernel is not known to be safe"
_NO_TIME = "its shapes keep changing, and checks have had their share of the time"
_NO_MEMORY = "there is no memory for its check"


@dataclass
class Memory:
    """What the process knows of large calls, by their kind. It outlives the guards."""

    right: set[Hashable] = field(default_factory=set)
    mended: dict[Hashable, Plan] = field(default_factory=dict)
    uncheckable: dict[Hashable, str] = field(default_factory=dict)  # and why
    blank: dict[Hashable, set[str]] = field(default_factory=dict)  # arguments that were zero in its check
    uncut: set[Hashable] = field(default_factory=set)
    suspects: frozenset[str] = frozenset()  # operators that have made a wrong large result of small tensors
    checks: Counter[str] = field(default_factory=Counter)  # of each operator
    due: float = 0.0  # the clock's reading from which the allowance is full again

    def has_time(self, op: str) -> bool:
        return self.checks[op] < FREE_KINDS or (self.due - time.monotonic()) * _SHARE < _MOST_SECONDS

    def spend(self, op: str, began: float) -> None:
        if self.checks[op] >= FREE_KINDS:
            self.due = max(self.due, began) + (time.monotonic() - began) / _SHARE
        self.checks[op] += 1
        for known in (self.right, self.uncheckable, self.blank, self.uncut):
            if len(known) >= _MOST_KINDS:
                known.clear()


_memories: weakref.WeakKeyDictionary[settings.Overrides, Memory] = weakref.WeakKeyDictionary()


def memory() -> Memory:
    return _memories.get(overrides()) or _memories.setdefault(overrides(), Memory())


def must_split(op: str) -> bool:
    """Whether it is an operator of torch or torchvision that has no rules, and is not known to be safe."""
    return derived.may_try(op) and not operation_for(op).rules and not vouches_for(op.replace(".", "::", 1))


def is_large(call: Call, plan: Plan) -> bool:
    """On a GPU, as far as that is known before the call has run."""
    if "large" not in plan.launch_cache:
        plan.launch_cache["large"] = stack_of(plan.device).has_gpu and (
            plan.call.extent >= overrides().limit - 1
            or (must_split(call.op) and prediction.makes_large(call))
        )
    return plan.launch_cache["large"] or plan.kind in memory().mended


def leave(entry: Unchecked, guards: Sequence[Guard]) -> None:
    """A guard lists the first call for each operator and reason, so that its list stays short."""
    key = entry.call.partition(" ")[0], entry.reason
    for guard in guards:
        if key not in guard.gaps:
            guard.gaps[key] = entry
            announce()


class LargeCall:
    """``begin`` comes before the call runs, and ``finish`` gets the result if torch has computed it."""

    def __init__(self, call: Call, plan: Plan, guards: Sequence[Guard]) -> None:
        self._call, self._plan, self._guards, self._memory = call, plan, guards, memory()
        self._strict = any(guard.strict for guard in guards)
        self._judge: live.Judge | None = None
        self._may_split = (
            operation_for(call.op).split not in (None, by_operator)
            and (derived.may_try(call.op) or bool(operation_for(call.op).rules))
            and plan.kind not in self._memory.uncut
        )
        self.settled = False  # later calls of its kind may go straight to torch
        self.unchecked: Unchecked | None = None

    def begin(self, declined: Declined | None = None, has_run: bool = False) -> Plan:
        """How it is to run. If the split that this asks for is ``declined``, it must begin again."""
        known, plan = self._memory, self._plan
        if declined is not None:
            self._may_split = False
            if str(declined) == derived.NO_CUT:
                known.uncut.add(plan.kind)
        elif plan.kind in known.mended and not has_run:
            return known.mended[plan.kind]
        splits = self._may_split and not has_run
        if splits and must_split(self._call.op):
            return self._split(_UNSAFE)
        if plan.kind in known.right or not overrides().checks:
            self.settled = True
            return plan
        if must_split(self._call.op) and live.is_opaque(self._call):  # trials have said all that can be said
            return self._leave(str(declined or derived.NO_CUT), plan.kind in known.uncut)
        if lasting := known.uncheckable.get(plan.kind) or live.refusal(self._call):
            return (
                self._split(f"it is large, and cannot be checked: {lasting}")
                if splits
                else self._leave(lasting, True)
            )
        if has_run and (live.is_opaque(self._call) or effects.updated(self._call)):
            return self._leave("only its result showed that it is large, which is too late to check it", True)
        blank = () if is_capturing(plan) else known.blank.get(plan.kind, ())
        if blank and all(is_blank(self._call.args[name]) for name in blank):
            return plan
        if passing := self._prepare():
            # A split may change the last bits and the random numbers, which must not depend on the clock.
            repeats = plan.flags.deterministic or checking.is_random(self._call)
            return (
                self._split(f"it is large, and {passing}")
                if splits and not repeats
                else self._leave(passing, False)
            )
        return plan

    def _prepare(self) -> str | None:
        """Returns why it cannot be checked this time."""
        if is_capturing(self._plan):
            return "it first ran while a CUDA graph was captured"
        if not self._strict and not self._memory.has_time(self._call.op):
            return _NO_TIME
        try:
            self._judge = live.Judge(self._call)
        except torch.OutOfMemoryError:
            return _NO_MEMORY
        return None

    def _split(self, reason: str) -> Plan:
        return replace(self._plan, backend="split", rule="any-size", reason=reason)

    def _leave(self, reason: str, lasting: bool) -> Plan:
        if lasting:
            self._memory.uncheckable[self._plan.kind] = reason
        self.settled, self.unchecked = (
            lasting,
            Unchecked(layers.current(), str(self._plan.call), reason, True),
        )
        leave(self.unchecked, self._guards)
        if reason != _NO_TIME:
            name = self._call.op
            cannot_cover(
                f"a large call of {name} goes to torch, neither split nor checked: {reason}", self._guards
            )
        return self._plan

    def finish(self, result: Any) -> Plan:
        """The plan from now on. A wrong result is overwritten with a right one."""
        judge, plan, self._judge = self._judge, self._plan, None
        if judge is None:
            return plan
        if plan.device.type == "cuda":
            torch.cuda.synchronize(plan.device)  # the kernel's own time is not the check's
        began, outputs = time.monotonic(), effects.outputs(self._call, result)
        try:
            if not (check := judge(outputs)):
                return self._mend(judge, check, outputs)
            if blank := inspection.blank_inputs(judge.before, outputs):
                self._memory.blank[plan.kind] = blank  # the first call with other values is checked too
            else:
                self._memory.right.add(plan.kind)
                self.settled = True
            return plan
        except CannotCheck as error:
            return self._without_check(str(error).splitlines()[0], judge, outputs)
        except torch.OutOfMemoryError:
            return self._leave(_NO_MEMORY, False)
        finally:
            self._memory.spend(self._call.op, began)

    def _mend(self, judge: live.Judge, check: Check, outputs: Sequence[Any]) -> Plan:
        plan, opaque = self._plan, live.is_opaque(self._call)
        mended = None if opaque else inspection.mend(judge.before, plan, check, outputs, judge)
        if mended:
            self._remember(mended)
        else:
            self._memory.uncheckable[plan.kind] = "its first result was wrong, and could not be mended"
        inspection.report(plan, mended, check, self._guards)
        if not mended and self._strict:
            self._leave(self._memory.uncheckable[plan.kind], True)
        return mended or plan

    def _without_check(self, reason: str, judge: live.Judge, outputs: Sequence[Any]) -> Plan:
        """The oracle has given up, so a split's results take the place of torch's."""
        if self._may_split:
            try:
                plan, call = (
                    self._split(f"it is large, and cannot be checked: {reason}"),
                    effects.snapshot(judge.before),
                )
                inspection.overwrite(outputs, effects.outputs(call, execute(call, plan=plan)))
                return self._remember(plan)
            except (Declined, torch.OutOfMemoryError):
                self._memory.uncut.add(self._plan.kind)
        return self._leave(reason, True)

    def _remember(self, plan: Plan) -> Plan:
        if not is_large(self._call, self._plan):  # the hook must see its later calls before they run
            self._memory.suspects |= {self._call.op}
            settings.announce_change()
        self._memory.mended[plan.kind] = plan
        return plan
