"""Keeps the host's time for ``fast=True`` short, since it takes calls that the GPU ends in microseconds.

Where nothing is checked, a call that is taken for speed runs from a table, and a small one is not planned.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor
from torch._C import DisableTorchFunction

from repro.intercept.state import state
from repro.ops.bandwidth import MemoryBound
from repro.records import Args
from repro.runtime import signature
from repro.runtime.bypass import bypass
from repro.runtime.operation import Task, by_overload
from repro.runtime.plan import MAX_PLANS, Plan, plan_for

only_for_speed: dict[str, MemoryBound] = {}  # by overload: those that the plain guard does not hook
_memory_bound: dict[str, MemoryBound] = {}  # empty unless a guard is fast and nothing checks
_plans: dict[Hashable, Plan | None] = {}  # None sends a kind of call the long way


def reset() -> None:
    """After any change of the guards, the overrides or the table of operations."""
    global _memory_bound, only_for_speed
    found = {name: each for name, each in by_overload.items() if isinstance(each, MemoryBound)}
    only_for_speed = {name: each for name, each in found.items() if each.vouches_for(name)}
    _memory_bound = found if any(guard.fast for guard in state.guards) and not state.checking else {}
    _plans.clear()


def _kind_of(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return tuple(map(_kind_of, value)) if type(value) is list else value


def _is_small(values: Sequence[Any], least_bytes: int) -> bool:
    return all(
        x.nbytes < least_bytes if isinstance(x, Tensor) else type(x) is not list or _is_small(x, least_bytes)
        for x in values
    )


def on_call(overload: str, values: Sequence[Any], original: Callable[[], Any]) -> tuple[Any, bool] | None:
    """As ``routing.on_call``, or None to leave the call to that."""
    if (operation := _memory_bound.get(overload)) is None:
        return None
    with DisableTorchFunction():
        key = overload, *map(_kind_of, values)
        args = Args(zip(signature.of(overload).names, values, strict=True))
        if key not in _plans:
            if overload in only_for_speed and _is_small(values, operation.least_bytes):
                return original(), True
            if len(_plans) >= MAX_PLANS:
                _plans.clear()
            _plans[key] = _plan(operation, overload, args)
        if (plan := _plans.get(key)) is None:
            return None
        with bypass():
            result = operation.launch(Task(plan.call.op, args), plan)
    for guard in state.guards:
        guard.count(plan)
    return result, False


def _plan(operation: MemoryBound, overload: str, args: Args) -> Plan | None:
    try:
        with bypass():
            description = operation.describe(overload, args)
            plan = plan_for(task) if description and (task := description.tasks[0]) else None
    except (TypeError, ValueError, IndexError, RuntimeError):  # torch can refuse it in its own words
        return None
    return plan if plan and plan.backend == "native" and not (plan.rule or plan.gradients_at_risk) else None
