"""Keeps the host's time for ``fast=True`` short, since it takes calls that the GPU ends in microseconds.

Where nothing is checked, a small call is not planned. One that a native kernel takes is planned once, and the
C++ hook keeps a shortcut for the later calls of its kind.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch._C import DisableTorchFunction

from repro.intercept.state import state
from repro.ops.bandwidth import MemoryBound
from repro.runtime.operation import Operation, Shortcut, Task, by_overload
from repro.runtime.plan import Plan

if TYPE_CHECKING:
    from repro.intercept.guards import Taken

only_for_speed: dict[str, MemoryBound] = {}  # by overload: those that the plain guard does not hook
_wanted = False  # a guard is fast, and nothing checks


def reset() -> None:
    """After any change of the guards, the overrides or the table of operations."""
    global only_for_speed, _wanted
    only_for_speed = {
        name: each
        for name, each in by_overload.items()
        if isinstance(each, MemoryBound) and each.vouches_for(name)
    }
    _wanted = any(guard.fast for guard in state.guards) and not state.checking


def is_too_small(overload: str, values: Sequence[Any]) -> bool:
    """Whether the call can go to torch with no plan."""
    if not _wanted or (operation := only_for_speed.get(overload)) is None or _under_a_removed_guard():
        return False
    with DisableTorchFunction():
        return _is_small(values, operation.least_bytes)


def _under_a_removed_guard() -> bool:
    return state.guards_here() != state.guards


def _is_small(values: Sequence[Any], least_bytes: int) -> bool:
    return all(
        x.nbytes < least_bytes if isinstance(x, Tensor) else type(x) is not list or _is_small(x, least_bytes)
        for x in values
    )


def for_later_calls(
    operation: Operation, overload: str, tasks: Sequence[Task | None], plans: Sequence[Plan | None]
) -> Shortcut | None:
    """For a call that has just run by these settled plans."""
    given = [plan for plan in plans if plan]
    guards = state.guards_here()
    # A shortcut leaves the tasks of other operations to torch, such as the sum for a bias's gradient.
    ruled = [plan for plan in given if plan.rule]
    if state.audits or any(guard.verify for guard in guards):
        return None
    if any(plan.backend != "native" or plan.operation is not operation for plan in ruled):
        return None
    taken = [guard.taken(plan) for plan in given if plan.backend == "native" for guard in guards]
    compute = operation.shortcut(overload, tasks, plans) if taken else None
    return functools.partial(run, compute, taken) if compute else None


def run(compute: Shortcut, taken: Sequence[Taken], values: Sequence[Any]) -> Any:
    """The C++ hook has turned off the hooks, autocast and ``__torch_function__`` for it."""
    result = compute(values)
    for each in taken:
        each.times += 1
    return result
