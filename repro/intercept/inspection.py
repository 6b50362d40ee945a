"""Checking one intercepted call, for audits and for guards that verify."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from repro.intercept import layers
from repro.intercept.ledger import Ledger, is_blank, is_capturing
from repro.intercept.state import Guard, WrongResultWarning, announce, cannot_cover, state
from repro.oracle import CannotCheck, Check, checking, effects
from repro.records import Call
from repro.records.summary import Finding, Unchecked
from repro.runtime.plan import Plan
from repro.runtime.planner import alternatives, execute
from repro.runtime.prediction import holds_large
from repro.runtime.settings import overrides


class Inspection:
    """Made before the call runs, and finished with its result."""

    def __init__(self, call: Call, plan: Plan, ledgers: Sequence[Ledger], guards: Sequence[Guard]) -> None:
        self._call, self._plan, self._ledgers = call, plan, ledgers
        self._guards = [guard for guard in guards if guard.ledger in ledgers]
        self._wrong_before = sum(ledger.wrong for ledger in ledgers)
        self._before: Call | str
        if is_capturing(plan):
            self._before = "it first ran while a CUDA graph was captured"
            cannot_cover("a call that first runs while a CUDA graph is captured cannot be checked")
            return
        try:
            self._before = effects.snapshot(call)
        except torch.OutOfMemoryError:
            self._before = "there was no memory for a copy of the tensor that it changes"

    def finish(self, result: Any) -> Plan:
        """The plan from now on. A guard overwrites a wrong result with a right one."""
        plan, before = self._plan, self._before
        outputs = effects.outputs(self._call, result)
        if isinstance(before, str):
            self._not_checked(before, outputs, final=False)
            return plan
        if plan.device.type == "cuda":
            torch.cuda.synchronize(plan.device)  # a copy to the host may still be under way
        try:
            check = checking.check(before, outputs)
        except (CannotCheck, torch.OutOfMemoryError) as error:
            self._not_checked(str(error).splitlines()[0], outputs, final=True)
            return plan
        if check.ok and (blank := blank_inputs(before, outputs)):
            for ledger in self._ledgers:
                ledger.blank[plan.kind] = blank
            self._not_checked("its inputs were all zero or NaN", outputs, final=False)
            return plan
        if check.ok and effects.is_skipped_step(before.args):
            self._not_checked("a gradient scaler made it skip its step", outputs, final=False)
            return plan
        # torch's kernel may call another operator, whose fault has then been reported already.
        news = not check.ok and sum(ledger.wrong for ledger in self._ledgers) == self._wrong_before
        for ledger in self._ledgers:
            if not (check.ok and effects.is_first_step(before.args)):
                ledger.done.add((plan.kind, plan.backend))
            ledger.checked.add(plan.kind)
            ledger.unchecked.pop(plan.kind, None)
            ledger.wrong += not check.ok
        audits = state.audits if news else ()
        for audit in audits:
            if audit.ledger in self._ledgers:
                outs = {name: self._call.args[name] for name in effects.outs(self._call)}
                audit.report(plan, check, before.but(**outs), outputs)
        announce()
        return self._mend(before, check, outputs) if self._guards and not check.ok else plan

    def _not_checked(self, reason: str, outputs: Sequence[Any], final: bool) -> None:
        plan = self._plan
        large = plan.call.extent >= overrides().limit or holds_large(outputs)
        entry = Unchecked(layers.current(), str(plan.call), reason, large)
        for ledger in self._ledgers:
            if plan.kind not in ledger.checked:
                ledger.unchecked[plan.kind] = entry
            if final:
                ledger.done.add((plan.kind, plan.backend))
        if self._guards and large and final:
            cannot_cover(f"{plan.call} is large, and is not checked: {reason}")
        announce()

    def _mend(self, before: Call, check: Check, outputs: Sequence[Any]) -> Plan:
        mended = mend(before, self._plan, check, outputs, functools.partial(checking.check, before))
        for guard in self._guards:
            guard.verdicts |= {mended.kind: mended} if mended else {}
        report(self._plan, mended, check, self._guards)
        return mended or self._plan


def blank_inputs(call: Call, outputs: Sequence[Any]) -> set[str]:
    """The arguments that are all zero or NaN, if a right result proves nothing because of them."""
    blank = {name for name, x in call.args.items() if name not in effects.outs(call) and is_blank(x)}
    return blank if blank and checking.proves_nothing(call, blank, is_blank(outputs[0])) else set()


def overwrite(outputs: Sequence[Any], better: Sequence[Any]) -> None:
    for mine, theirs in zip(outputs, better, strict=True):
        if isinstance(mine, Tensor) and mine is not theirs:
            mine.copy_(theirs)


def mend(
    before: Call, plan: Plan, check: Check, outputs: Sequence[Any], judge: Callable[[Sequence[Any]], Check]
) -> Plan | None:
    """Try the other backends, from the fastest. The first that is right overwrites the outputs."""
    reason = f"the result of {plan.backend} was wrong: {check.summary()}"
    for backend in [each for each in alternatives(plan) if each != plan.backend]:
        with contextlib.suppress(RuntimeError, CannotCheck):
            call = effects.snapshot(before)
            if judge(better := effects.outputs(call, execute(call, backend, plan))):
                overwrite(outputs, better)
                return replace(plan, backend=backend, rule="verify", reason=reason, launch_cache={})
    return None


def report(plan: Plan, mended: Plan | None, check: Check, guards: Sequence[Guard]) -> None:
    outcome = (
        f"it is mended, and {mended.backend} takes it from now on" if mended else "it could not be mended"
    )
    finding = Finding(layers.current(), str(plan.call), f"{check.summary()}; {outcome}", None)
    for guard in guards:
        guard.findings.append(finding)
    announce()
    warnings.warn(f"repro: {finding}", WrongResultWarning, stacklevel=2)
