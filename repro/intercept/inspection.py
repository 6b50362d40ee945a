"""Checking one intercepted call, for audits and for guards that verify."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from repro.intercept import layers
from repro.intercept.ledger import Ledger, is_blank, is_capturing
from repro.intercept.state import Guard, WrongResultWarning, announce, cannot_cover, state
from repro.oracle import CannotCheck, Check, checking, effects
from repro.records import Call, TensorSpec
from repro.records.summary import Unchecked
from repro.runtime.plan import Plan
from repro.runtime.planner import alternatives, execute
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
        blank = {name for name, x in before.args.items() if name not in effects.outs(before) and is_blank(x)}
        if check.ok and blank and checking.proves_nothing(before, blank, is_blank(outputs[0])):
            for ledger in self._ledgers:
                ledger.blank[plan.kind] = blank
            self._not_checked("its inputs were all zero or NaN", outputs, final=False)
            return plan
        # torch's kernel may call another operator, whose fault has then been reported already.
        news = not check.ok and sum(ledger.wrong for ledger in self._ledgers) == self._wrong_before
        for ledger in self._ledgers:
            ledger.done.add((plan.kind, plan.backend))
            ledger.checked.add(plan.kind)
            ledger.unchecked.pop(plan.kind, None)
            ledger.wrong += not check.ok
        for audit in state.audits if news else ():
            if audit.ledger in self._ledgers:
                audit.report(plan, check)
        announce()
        return self._mend(before, check, result) if self._guards and not check.ok else plan

    def _not_checked(self, reason: str, outputs: Sequence[Any], final: bool) -> None:
        plan = self._plan
        sizes = (
            max(x.numel(), TensorSpec.of(x).span)
            for x in outputs
            if isinstance(x, Tensor) and x.layout == torch.strided
        )
        large = max(plan.call.extent, *sizes, 0) >= overrides().limit
        entry = Unchecked(layers.current(), str(plan.call), reason, large)
        for ledger in self._ledgers:
            if plan.kind not in ledger.checked:
                ledger.unchecked[plan.kind] = entry
            if final:
                ledger.done.add((plan.kind, plan.backend))
        if self._guards and large and final:
            cannot_cover(f"{plan.call} is large, and is not checked: {reason}")
        announce()

    def _mend(self, before: Call, check: Check, result: Any) -> Plan:
        """Try the other backends, from the fastest, until one is right."""
        plan = self._plan
        reason = f"the result of {plan.backend} was wrong: {check.summary()}"
        for backend in [each for each in alternatives(plan) if each != plan.backend]:
            with contextlib.suppress(RuntimeError, CannotCheck):
                call = effects.snapshot(before)
                other = execute(call, backend, plan)
                if checking.check(before, outputs := effects.outputs(call, other)).ok:
                    for mine, theirs in zip(effects.outputs(self._call, result), outputs, strict=True):
                        if isinstance(mine, Tensor) and mine is not theirs:
                            mine.copy_(theirs)
                    plan = replace(plan, backend=backend, rule="verify", reason=reason, launch_cache={})
                    break
        for guard in self._guards if plan.rule == "verify" else ():
            guard.verdicts[plan.kind] = plan
        outcome = (
            f"{plan.backend} takes it from now on" if plan is not self._plan else "no backend did better"
        )
        warnings.warn(
            f"repro: in {layers.current()}, {plan.call}: {reason}; {outcome}",
            WrongResultWarning,
            stacklevel=2,
        )
        return plan
