"""Why ``fast=True`` has left a call to torch, for the guard's summary."""

from __future__ import annotations

from typing import NamedTuple

from repro.records import ITEMSIZE, Call
from repro.runtime.native import SMALL_BYTES
from repro.runtime.operation import operation_for
from repro.runtime.plan import Plan
from repro.runtime.planner import stack_of


class Leftover(NamedTuple):
    group: tuple[str, str]  # the function and the reason. A summary shows the largest call of each group.
    call: Call
    size: int  # of its largest tensor, in bytes


def leftover(plan: Plan) -> Leftover:
    size = max((spec.numel * ITEMSIZE.get(spec.dtype, 1) for _, spec in plan.call.tensors()), default=0)
    return Leftover((plan.call.stored.function, _reason(plan, size)), plan.call, size)


def _reason(plan: Plan, size: int) -> str:
    if plan.refusal:
        return plan.refusal
    if plan.measured:
        return "it was timed, and no native kernel is clearly faster"
    if not stack_of(plan.device).has_gpu:
        return "it runs on a CPU"
    if size < (getattr(operation_for(plan.call.op).native, "least_bytes", 0) or SMALL_BYTES):
        return "it is too small to gain"
    return "no native kernel is known to be faster on this kind of call"
