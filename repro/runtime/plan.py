"""A call is described once and planned once. One bounded cache maps each kind of call to its plan."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from repro.records import Args, Call, ConvArgs, Flags, TensorSpec
from repro.records.calls import ITEMSIZE
from repro.records.flags import flag_reader
from repro.runtime import native, settings
from repro.runtime.bypass import bypass
from repro.runtime.operation import Fit, Operation, Task, operation_for
from repro.runtime.rules import DEFAULT_FLAGS, Rule
from repro.runtime.settings import LIMIT, overrides
from repro.system.loaded import Stack, stack

MAX_PLANS = 8192
ALIGNMENT = 16  # in elements; no kernel tells coarser ones apart

logger = logging.getLogger("repro")


@dataclass(frozen=True)
class Plan:
    """Which backend takes a call, and why."""

    backend: str  # "torch", "split" or "native"; under verify=True also "general" or "reference"
    rule: str | None  # the name of the rule that forbids torch's own kernel, if one does
    reason: str
    refusal: str | None = field(default=None, compare=False)  # why no tuned native kernel takes the call
    # The rest is set once the call has a device.
    call: Call = field(default=None, compare=False, repr=False)  # type: ignore[assignment]
    device: torch.device = field(default=None, compare=False, repr=False)  # type: ignore[assignment]
    flags: Flags = field(default=DEFAULT_FLAGS, compare=False, repr=False)
    kind: Hashable = field(default=None, compare=False, repr=False)  # equal for calls that one kernel runs
    prepared: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)  # the operation's own

    def __str__(self) -> str:
        rule = f" (rule {self.rule})" if self.rule else ""
        refusal = f"; no tuned native kernel takes it: {self.refusal}" if self.refusal else ""
        return f"{self.backend}: {self.reason}{rule}{refusal}"

    @cached_property
    def operation(self) -> Operation:
        return operation_for(self.call.op)

    @cached_property
    def gradients_at_risk(self) -> bool:
        """Whether a rule forbids a call of this one's backward pass."""
        about = stack_of(self.device), self.flags, overrides().limit
        return any(forbidding(call, *about) for call in self.operation.gradient_calls(self.call))

    @cached_property
    def all_to_torch(self) -> bool:
        """Whether "auto" leaves this call and its backward pass to torch."""
        calls = (self.call, *self.operation.gradient_calls(self.call))
        return all(decide(call, self.device, flags=self.flags).backend == "torch" for call in calls)

    @cached_property
    def large(self) -> bool:
        """Whether an argument spans 2^31 elements."""
        return any(max(spec.span, spec.numel) >= overrides().limit for _, spec in self.call.tensors())

    def alternatives(self) -> list[str]:
        """The backends to try when one is wrong, the fastest first.

        "general" is the plainest native kernel.
        """
        found = fit_of(self.call, self.device, stack_of(self.device), self.flags)
        return [*["native"] * found.tuned, "split", *["general"] * bool(found.kernel), "reference"]


def forbidding(call: Call, stack: Stack, flags: Flags = DEFAULT_FLAGS, limit: int = LIMIT) -> Rule | None:
    """The first rule that keeps this call from torch, if any does."""
    return next(
        (rule for rule in operation_for(call.op).rules if rule.applies(call, stack, flags, limit)), None
    )


def select(
    call: Call,
    stack: Stack,
    flags: Flags = DEFAULT_FLAGS,
    fit: Callable[[], Fit] = Fit,
    fast: bool = True,
    limit: int = LIMIT,
) -> Plan:
    """The fastest backend that no rule forbids. Without ``fast``, torch keeps every call that it may.

    It is a pure function. ``fit`` is asked only if a native kernel could be chosen, since that loads them.
    """
    operation = operation_for(call.op)
    if rule := forbidding(call, stack, flags, limit):
        found = fit()
        backend = "native" if found.tuned and not operation.split_is_faster(call) else "split"
        return Plan(backend, rule.name, rule.reason, found.refusal)
    if fast and (kind := operation.faster_on(call, stack)):
        if (found := fit()).tuned:
            return Plan("native", None, f"the native kernel is faster on {kind}")
        return Plan("torch", None, "no rule applies", found.refusal)
    return Plan("torch", None, "no rule applies")


def stack_of(device: torch.device) -> Stack:
    return overrides().stack or stack(device if device.type in ("cuda", "meta") else "cpu")


def fit_of(call: Call, device: torch.device, stack: Stack, flags: Flags) -> Fit:
    """A meta device stands for the stack's GPU."""
    if refusal := native.refusal(device):
        return Fit(refusal=refusal)
    return operation_for(call.op).fit(call, flags, native.tier(device, stack))


def decide(
    call: Call,
    device: torch.device | str,
    fast: bool = True,
    *,
    stack: Stack | None = None,
    flags: Flags | None = None,
) -> Plan:
    """What "auto" does with a described call here. Without ``fast``, it is what the guard does."""
    device = torch.device(device)
    here, now = stack or stack_of(device), flags or Flags.current()
    if unknown := [spec.dtype for _, spec in call.tensors() if spec.dtype not in ITEMSIZE]:
        plan = Plan("torch", None, f"only torch has kernels for {unknown[0]}")
    else:
        plan = select(call, here, now, lambda: fit_of(call, device, here, now), fast, overrides().limit)
    return replace(plan, call=call, device=device, flags=now)


def describe(task: Task) -> Call:
    return Call.of(task.name, **{name: _described(value) for name, value in task.args.items()})


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        # Of the offset only the alignment is kept, so that the slices of one buffer are one kind of call.
        return replace(TensorSpec.of(value), offset=int(value.storage_offset()) % ALIGNMENT)
    if isinstance(value, tuple | list):
        return tuple(map(_described, value))
    if isinstance(value, torch.dtype | torch.device | torch.memory_format | torch.layout | complex):
        return str(value).removeprefix("torch.")
    return value if isinstance(value, bool | int | float | str | ConvArgs) else None


def _kind_of(value: Any) -> Hashable:
    if value is None or type(value) in _HASHED:  # quicker than to learn that it is no tensor
        return value
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device, value.storage_offset() % ALIGNMENT
    if type(value) is list:
        return tuple(map(_kind_of, value))
    return value if isinstance(value, _HASHED) else None


_HASHED = (ConvArgs, tuple, int, float, str, torch.dtype)
_flag_values = flag_reader()
_plans: dict[Hashable, Plan] = {}
settings.on_change.append(_plans.clear)


def plan_for(task: Task, fast: bool = True) -> Plan:
    """Raises a ValueError or TypeError if the call cannot be made."""
    operation = operation_for(task.name)
    kind = (task.name, _flag_values(), *map(_kind_of, operation.deciding(task)))
    if (plan := _plans.get(key := (kind, fast, overrides()))) is None:
        operation.validate(task)
        plan = replace(decide(describe(task), _device_of(task.args), fast), kind=kind)
        logger.log(logging.DEBUG if plan.backend == "torch" else logging.INFO, "%s: %s", plan.call, plan)
        if len(_plans) >= MAX_PLANS:
            _plans.clear()
        _plans[key] = plan
    return plan


def _device_of(args: Args) -> torch.device:
    values = [x for value in args.values() for x in (value if isinstance(value, list) else [value])]
    devices = [x.device for x in values if isinstance(x, Tensor)]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def execute(task: Task, backend: str = "auto", plan: Plan | None = None) -> Any:
    """Run a task past the guard, with no autocast."""
    plan = plan or plan_for(task)
    backend, operation = plan.backend if backend == "auto" else backend, plan.operation
    with bypass():
        if backend == "torch":
            return operation.by_torch(task)
        if backend == "split":
            return operation.split(task)
        if backend == "reference":
            return operation.by_reference(task)
        if backend == "general" and plan.backend != backend:
            plan = replace(plan, backend=backend, prepared={})
        return operation.native(task, plan)
