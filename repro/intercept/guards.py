"""``repro.guard``."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Hashable

import torch

from repro.intercept import layers
from repro.intercept.inspection import Ledger
from repro.intercept.state import MAX_BACKWARD_RANGES, GuardedNodes, announce, cannot_cover, state
from repro.intercept.watcher import Watcher, apply_state
from repro.records import Call
from repro.records.summary import Reroute, Summary
from repro.runtime.operation import Task
from repro.runtime.plan import Plan
from repro.system import native

_NEAR = 64  # autograd nodes; closer ranges are joined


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
        self._counts: Counter[tuple[Call, Plan]] = Counter()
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
        at_risk = bool(plan.rule) or plan.gradients_at_risk
        self._backward_at_risk |= at_risk
        in_my_range = self.active and self._thread == threading.get_ident()
        if (at_risk or self.verify or not self.active) and not in_my_range:
            if (node := layers.newest_node(task)) is not None:
                with state.lock:
                    self._cover(node, node + 1)
                    apply_state()
                return True
        return plan.gradients_at_risk

    def count(self, plan: Plan) -> None:
        self._counts[plan.call, plan] += 1
        if self._counts[plan.call, plan] == 1:
            announce()

    @property
    def reroutes(self) -> tuple[Reroute, ...]:
        """Each kind of call that did not go to torch."""
        merged: Counter[tuple[str, Plan]] = Counter()
        for (call, plan), times in list(self._counts.items()):
            merged[str(call), plan] += times
        return tuple(Reroute(call, p.backend, p.rule, p.reason, times) for (call, p), times in merged.items())

    def summary(self) -> Summary:
        return Summary(
            reroutes=self.reroutes, unchecked=tuple(self.ledger.unchecked.values()) if self.ledger else ()
        )


def guard(fast: bool = False, verify: bool = False) -> Guard:
    """Send the calls that a rule forbids to kernels that are right at any size.

    All other results stay torch's, bit for bit. ``fast`` also takes the calls where ours are faster.
    ``verify`` checks the first result of each new kind of call, and reroutes a wrong one.
    """
    return Guard(fast, verify)
