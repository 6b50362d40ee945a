"""``repro.explain``: the choice for a call, without making it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from repro.internals.dispatcher import tree_leaves
from repro.ops.tracing import own_task, traced
from repro.records import Flags
from repro.runtime.operation import by_name
from repro.runtime.plan import Plan, decide, fit_of, plan_for, stack_of
from repro.runtime.settings import check_backend
from repro.system import machines
from repro.system.loaded import Stack


def explain(
    op: Callable[..., Any], /, *args: Any, stack: Stack | None = None, fast: bool = True, **kwargs: Any
) -> Plan:
    """Which backend ``op(*args, **kwargs)`` takes, and why.

    With ``fast=False`` it is the plain guard's choice.
    Meta tensors stand for tensors on the GPU. ``stack`` describes another machine than this one.
    Where there is neither, a GPU is assumed, and the reason says which.
    """
    if stack is not None and not isinstance(stack, Stack):
        raise TypeError(f"stack must be a Stack, such as repro.stack() gives, got {type(stack).__name__}")
    backend = kwargs.pop("backend", "auto")
    check_backend(backend)
    tasks = [task] if (task := own_task(op, args, kwargs)) else traced(op, args, kwargs)[0]
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    device = tensors[0].device if tensors and stack is None else torch.device("meta")
    here = stack or stack_of(device)
    assumed = stack is None and device.type == "meta" and not here.has_gpu
    here = machines.describe(here) if assumed else here
    plans = [decide(plan_for(task).call, device, fast, stack=here) for task in tasks if task.name in by_name]
    if not plans:
        raise ValueError(f"cannot explain {getattr(op, '__name__', op)}: it calls no operation of the table")
    plan = max(plans, key=lambda each: (each.rule is not None, each.backend != "torch"))
    plan = replace(plan, refusal=fit_of(plan.call, device, here, Flags.current()).refusal)
    if assumed:
        plan = replace(plan, reason=f"{plan.reason}, assuming an {machines.in_words(here)}")
    if backend == "auto":
        return plan
    return replace(
        plan, backend=backend, reason=f"it was asked for; 'auto' would take {plan.backend}: {plan.reason}"
    )
