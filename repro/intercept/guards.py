"""``repro.guard``."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from weakref import WeakValueDictionary

import torch

from repro.intercept import backward, inductor
from repro.intercept.inspection import Ledger
from repro.intercept.state import Span, announce, cannot_cover
from repro.intercept.watcher import Watcher
from repro.records.calls import ITEMSIZE
from repro.records.summary import LeftToTorch, Reroute, Summary
from repro.runtime.native import SMALL_BYTES
from repro.runtime.operation import Task, by_name
from repro.runtime.plan import Plan, stack_of
from repro.system import native


@dataclass
class Taken:
    """A kind of call that did not go to torch."""

    plan: Plan
    times: int = 0


class Guard(Watcher):
    _group = "guards"

    def __init__(self, fast: bool = False, verify: bool = False) -> None:
        for name, value in (("fast", fast), ("verify", verify)):
            if not isinstance(value, bool):
                raise TypeError(
                    f"{name} is {type(value).__name__}; expected True or False. The guard takes no model"
                )
        self.fast, self.verify = fast, verify
        self.ledger = Ledger() if verify else None
        self.verdicts: dict[Hashable, Plan] = {}  # for the kinds of call that verify=True found wrong
        self._taken: dict[Hashable, Taken] = {}
        self._left: dict[tuple[str, str], Plan] = {}  # the largest call, by function and reason
        self.spans: WeakValueDictionary[tuple[int, int], Span] = WeakValueDictionary()  # see backward.py
        if fast and torch.cuda.is_available() and (advice := native.gpu_advice()):
            cannot_cover(advice)
        super().__init__()

    def _before_switch(self, on: bool) -> None:
        inductor.count_graphs()
        backward.collect()
        if on:
            self._began = backward.position()
        else:
            backward.outlast(self, self._began)

    def notice(self, task: Task, plan: Plan) -> None:
        """Note for the summary why a call was left to torch."""
        if self.fast and self.active and plan.backend == "torch" and task.name in by_name:
            self._leave(plan)

    def covers_backward(self, plan: Plan) -> bool:
        """Whether the backward pass of such a call must stay guarded after ``remove()``."""
        return self.verify or not self.active or bool(plan.rule) or plan.gradients_at_risk

    def taken(self, plan: Plan) -> Taken:
        return self._taken.setdefault((plan.kind, plan.backend, plan.reason), Taken(plan))

    def count(self, plan: Plan) -> None:
        taken = self.taken(plan)
        taken.times += 1
        if taken.times == 1:
            announce()

    def _leave(self, plan: Plan) -> None:
        key = plan.call.function, _why_left(plan)
        if key not in self._left or _largest_bytes(plan) > _largest_bytes(self._left[key]):
            self._left[key] = plan

    @property
    def reroutes(self) -> tuple[Reroute, ...]:
        """Each kind of call that did not go to torch."""
        merged: Counter[tuple[str, Plan]] = Counter()
        for each in list(self._taken.values()):
            merged[str(each.plan.call), each.plan] += each.times
        return tuple(Reroute(call, p.backend, p.rule, p.reason, times) for (call, p), times in merged.items())

    def summary(self) -> Summary:
        left = sorted(self._left.copy().items(), key=lambda item: -_largest_bytes(item[1]))
        return Summary(
            reroutes=self.reroutes,
            unchecked=tuple(self.ledger.unchecked.values()) if self.ledger else (),
            left=tuple(LeftToTorch(*key, str(plan.call)) for key, plan in left),
        )


def _largest_bytes(plan: Plan) -> int:
    return max((spec.numel * ITEMSIZE.get(spec.dtype, 1) for _, spec in plan.call.tensors()), default=0)


def _why_left(plan: Plan) -> str:
    if plan.refusal:
        return plan.refusal
    if plan.measured:
        return "it was timed, and no native kernel is clearly faster"
    if not stack_of(plan.device).has_gpu:
        return "it runs on a CPU"
    if _largest_bytes(plan) < getattr(plan.operation, "least_bytes", SMALL_BYTES):
        return "it is too small to gain"
    return "no native kernel is known to be faster on this kind of call"


def guard(fast: bool = False, verify: bool = False) -> Guard:
    """Send the calls that a rule forbids to kernels that are right at any size.

    All other results stay torch's, bit for bit. ``fast`` also takes the calls where ours are faster.
    ``verify`` checks the first result of each new kind of call, and reroutes a wrong one.
    """
    return Guard(fast, verify)
