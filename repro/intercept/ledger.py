"""Which kinds of call an audit or a verifying guard has checked, and which are due."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from repro.internals.dispatcher import tree_leaves
from repro.oracle import boxes
from repro.records import Call
from repro.records.summary import Unchecked
from repro.runtime.plan import Plan

_FIRST_LOOK = 4096  # elements, which nearly always show that a tensor is not blank


class Ledger:
    """The kinds of call that one audit or guard has checked, or could not."""

    def __init__(self, every: int | None = None) -> None:
        self.every = every
        self.done: set[tuple[Hashable, str]] = set()  # with the backend, since a guard may come or go
        self.checked: set[Hashable] = set()
        self.unchecked: dict[Hashable, Unchecked] = {}
        self.blank: dict[Hashable, set[str]] = {}  # the arguments that were all zero or NaN at the last try
        self.wrong = 0
        self._since: Counter[Hashable] = Counter()

    def is_due(self, call: Call, plan: Plan) -> bool:
        if (plan.kind, plan.backend) not in self.done and plan.kind in self.blank and not is_capturing(plan):
            return not all(is_blank(call.args[name]) for name in self.blank[plan.kind])
        return self.is_new_or_due(plan.kind, plan.backend)

    def is_new_or_due(self, kind: Hashable, backend: str = "torch") -> bool:
        if (kind, backend) not in self.done:
            return True
        self._since[kind] += 1
        return bool(self.every and self._since[kind] % self.every == 0)


def is_capturing(plan: Plan) -> bool:
    return plan.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_blank(value: Any) -> bool:
    """Whether it holds floating-point tensors, and they hold only zeros and NaN."""
    tensors = [x for x in tree_leaves(value) if isinstance(x, Tensor) and x.numel()]
    if not tensors or not all(x.is_floating_point() and x.itemsize > 1 for x in tensors):
        return False
    for x in tensors:
        if (x[next(boxes.runs(x.shape, _FIRST_LOOK))].abs() > 0).any():
            return False
        if any((x[box].abs() > 0).any() for box in boxes.runs(x.shape, boxes.budget(x.device))):
            return False
    return True
