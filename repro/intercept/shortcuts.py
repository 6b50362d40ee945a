"""Keeps the host's time for ``fast=True`` short, since it takes calls that the GPU ends in microseconds.

A call that a native kernel takes is planned once. The C++ hook keeps a shortcut for later calls of its kind.
It records which operators the shortcut calls, and from then on repeats those itself (binding/replay.h).
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from repro.intercept.backward import guards_here
from repro.intercept.state import state
from repro.records import Args, Call, signature
from repro.runtime.operation import Operation, Parts, operation_for
from repro.runtime.plan import Plan
from repro.runtime.planner import execute

Shortcut = Callable[[Sequence[Any]], Any]  # runs one kind of call, given the operator's arguments in order


def for_later_calls(
    operation: Operation, whole: Call, parts: Parts, plans: Sequence[Plan | None]
) -> Shortcut | None:
    """For a call that has just run by these settled plans."""
    kernel, op, names = operation.native, whole.op, signature.of(whole.op).names
    if state.audits or any(guard.ledger for guard in guards_here()) or not (kernel and kernel.replays):
        return None
    taken = [plan for plan in plans if plan and plan.backend != "torch"]
    if not taken or any(x.backend != "native" or operation_for(x.call.op) is not operation for x in taken):
        return None
    is_whole = len(plans) == 1 and parts.calls[0] is whole

    def compute(values: Sequence[Any]) -> Any:
        call = Call(op, Args(zip(names, values, strict=True)))
        if is_whole:
            return kernel.run(call, taken[0])
        pairs = zip(operation.parts(call).calls, plans, strict=True)  # type: ignore[union-attr]
        results = tuple([part and execute(part, "auto", plan) for part, plan in pairs])
        return results if len(results) > 1 else results[0]

    return functools.partial(run, compute, taken)


def run(compute: Shortcut, taken: Sequence[Plan], values: Sequence[Any]) -> Any:
    """The C++ hook has turned off the hooks, autocast and ``__torch_function__`` for it."""
    result = compute(values)
    for guard in guards_here():
        for plan in taken:
            guard.count(plan)
    return result
