"""``repro.guard``."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from repro.intercept import layers
from repro.intercept.inspection import Ledger
from repro.intercept.state import MAX_BACKWARD_RANGES, GuardedNodes, announce, cannot_cover, state
from repro.intercept.watcher import Watcher, apply_state
from repro.records.calls import ITEMSIZE
from repro.records.summary import LeftToTorch, Reroute, Summary
from repro.runtime.native import SMALL_BYTES
from repro.runtime.operation import Task, by_name
from repro.runtime.plan import Plan, stack_of
from repro.system import native

_NEAR = 64  # autograd nodes; closer ranges are joined


@dataclass
class Taken:
    """A kind of call that did not go to torch."""

    plan: Plan
    times: int = 0


class Guard(Watcher):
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
        self._backward_at_risk = verify
        if fast and torch.cuda.is_available() and (advice := native.gpu_advice()):
            cannot_cover(advice)
        super().__init__("guards")

    def _switching(self, on: bool) -> None:
        """The nodes that this thread has made in between keep the guard for their backward pass."""
        now = torch.autograd._get_sequence_nr()
        if on:
            self._thread, self._first_node = threading.get_ident(), now
        elif self._backward_at_risk and self._thread == threading.get_ident() and now > self._first_node:
            self._cover(self._first_node, now)

    def _cover(self, start: int, stop: int) -> None:
        ranges = state.guarded_backward
        if ranges and ranges[-1].guard is self and 0 <= start - ranges[-1].stop < _NEAR:
            start, ranges = ranges[-1].start, ranges[:-1]
        state.guarded_backward = (*ranges, GuardedNodes(start, stop, self))[-MAX_BACKWARD_RANGES:]

    def notice(self, task: Task, plan: Plan) -> bool:
        """See to it that a call's backward pass is guarded too. True if its later calls must be seen."""
        if self.fast and self.active and plan.backend == "torch" and task.name in by_name:
            self._leave(plan)
        at_risk = bool(plan.rule) or plan.gradients_at_risk
        self._backward_at_risk |= at_risk
        in_my_range = self.active and self._thread == threading.get_ident()
        uncovered = (at_risk or self.verify or not self.active) and not in_my_range
        if uncovered and (node := layers.newest_node(task)) is not None:
            with state.lock:
                self._cover(node, node + 1)
                apply_state()
            return True
        return plan.gradients_at_risk and torch.is_grad_enabled()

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
