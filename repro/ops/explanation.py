"""``repro.explain``: the choice for a call, without making it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from repro.internals.compiler import uncompiled
from repro.ops import subjects
from repro.oracle.tracing import traced
from repro.records import Call, Flags, signature
from repro.runtime.library import readers
from repro.runtime.operation import by_name
from repro.runtime.plan import Plan
from repro.runtime.planner import decide, fit_of, plan_for, stack_of
from repro.runtime.settings import check_backend
from repro.system import machines
from repro.system.loaded import Stack
from repro.system.misuse import name_of


def _parts(calls: list[Call]) -> list[Call]:
    """The calls that the guard would plan for these: a backward call gives one for each gradient."""
    found = (by_name[call.op].parts(call) for call in calls if call.op in by_name)
    planned = [call for parts in found if parts for call in parts.calls if call]
    # What an earlier call computes is a meta tensor, which must not seem to be on the wrong device.
    return [Call(x.op, signature.on_meta(x.args)) if _has_meta(x) else x for x in planned]


def _has_meta(call: Call) -> bool:
    return any(x.is_meta for x in signature.tensors_of(call.args))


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
    name = name_of(op := uncompiled(op))
    if not callable(op):
        raise TypeError(f"op is {name}; expected a function and its arguments, as in explain(F.conv3d, x, w)")
    if subjects.has_layers(op):
        raise TypeError(
            f"explain takes one call or one layer, and {name} has layers of its own. Run a whole model "
            "inside `with repro.forecast():` on meta tensors, or under a guard and read guard.summary()"
        )
    backend = kwargs.pop("backend", "auto")
    check_backend(backend)
    calls = [subjects.read(op, args, kwargs)] if op in readers else _parts(traced(op, args, kwargs)[0])
    tensors = signature.tensors_of((args, kwargs))
    device = tensors[0].device if tensors and stack is None else torch.device("meta")
    here = stack or stack_of(device)
    assumed = stack is None and device.type == "meta" and not here.has_gpu
    here = machines.describe(here) if assumed else here
    plans = [decide(plan_for(call).call, device, fast, stack=here) for call in calls if call.op in by_name]
    if not plans:
        raise ValueError(
            f"cannot explain {name}: no call of it was seen for which repro has a rule or a kernel. "
            "The guard leaves such calls to torch, and splits or checks the large ones"
        )
    plan = max(plans, key=lambda each: (each.rule is not None, each.backend != "torch"))
    plan = replace(plan, refusal=fit_of(plan.call, device, here, Flags.current()).refusal)
    if assumed:
        plan = replace(plan, reason=f"{plan.reason}, assuming an {machines.in_words(here)}")
    if backend == "auto":
        return plan
    reason = f"it was asked for; 'auto' would take {plan.backend}: {plan.reason}"
    return replace(plan, backend=backend, reason=reason)
