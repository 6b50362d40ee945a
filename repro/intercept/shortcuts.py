"""Keeps the host's time for ``fast=True`` short, since it takes calls that the GPU ends in microseconds.

A call that a native kernel takes is planned once. The C++ hook keeps a shortcut for later calls of its kind.
It records which operators the shortcut calls, and from then on repeats those itself (binding/replay.h).
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from repro.intercept.backward import guards_here
from repro.intercept.state import state
from repro.records import Call
from repro.runtime.native import Shortcut
from repro.runtime.operation import Operation, operation_for
from repro.runtime.plan import Plan


def for_later_calls(
    operation: Operation, calls: Sequence[Call | None], plans: Sequence[Plan | None]
) -> Shortcut | None:
    """For a call that has just run by these settled plans."""
    given = [plan for plan in plans if plan]
    # A shortcut leaves the calls of other operations to torch, such as the sum for a bias's gradient.
    ruled = [plan for plan in given if plan.rule]
    if state.audits or any(guard.ledger for guard in guards_here()):
        return None
    if any(plan.backend != "native" or operation_for(plan.call.op) is not operation for plan in ruled):
        return None
    taken = [plan for plan in given if plan.backend == "native"]
    make = operation.native and operation.native.shortcut
    compute = make(calls, plans) if make and taken else None
    return functools.partial(run, compute, taken) if compute else None


def run(compute: Shortcut, taken: Sequence[Plan], values: Sequence[Any]) -> Any:
    """The C++ hook has turned off the hooks, autocast and ``__torch_function__`` for it."""
    result = compute(values)
    for guard in guards_here():
        for plan in taken:
            guard.count(plan)
    return result
