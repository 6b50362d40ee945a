"""A call is described once and planned once. One bounded cache maps each kind of call to its plan."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from repro.internals.threads import bypass
from repro.records import Args, Call, ConvArgs, Flags, TensorSpec
from repro.records.calls import ITEMSIZE
from repro.records.flags import flag_reader
from repro.runtime import native, settings, tuning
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
    # Whether timing the call has decided, and not the prior. None for a kind that is never timed.
    measured: bool | None = field(default=None, compare=False)
    choice: int = field(
        default=0, compare=False, repr=False
    )  # of the native kernel's plans; 0 is its usual one
    provisional: bool = field(default=False, compare=False, repr=False)  # it is to be timed on a later call
    # The rest is set once the call has a device.
    call: Call = field(default=None, compare=False, repr=False)  # type: ignore[assignment]
    device: torch.device = field(default=None, compare=False, repr=False)  # type: ignore[assignment]
    flags: Flags = field(default=DEFAULT_FLAGS, compare=False, repr=False)
    kind: Hashable = field(default=None, compare=False, repr=False)  # equal for calls that one kernel runs
    prepared: dict[Hashable, Any] = field(
        default_factory=dict, compare=False, repr=False
    )  # the operation's own

    def __str__(self) -> str:
        rule = f" (rule {self.rule})" if self.rule else ""
        refusal = f"; no tuned native kernel takes it: {self.refusal}" if self.refusal else ""
        how = {None: "", True: "; measured on this GPU", False: "; by the prior, and not measured"}[
            self.measured
        ]
        return f"{self.backend}: {self.reason}{rule}{refusal}{how}"

    @cached_property
    def operation(self) -> Operation:
        return operation_for(self.call.op)

    @cached_property
    def gradients_at_risk(self) -> bool:
        """Whether a rule forbids a call of this one's backward pass."""
        about = stack_of(self.device), self.flags, overrides().limit
        return any(forbidding(call, *about) for call in self.operation.gradient_calls(self.call))

    def with_gradients(self, needs: tuple[bool, ...] = (True, True)) -> Sequence[Plan | None]:
        """This plan, and those that "auto" has by now for its gradients. One that is not needed is None."""
        now = tuning.measurements()
        if self.prepared.get(needs, (None,))[0] != now:
            pairs = zip(self.operation.gradient_calls(self.call), needs, strict=False)
            self.prepared[needs] = (
                now,
                [decide(call, self.device, flags=self.flags) if need else None for call, need in pairs],
            )
        return [self, *self.prepared[needs][1]]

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


def all_to_torch(plans: Sequence[Plan | None]) -> bool:
    return all(plan is None or (plan.backend == "torch" and not plan.provisional) for plan in plans)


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
    times: tuning.Times | None = None,
) -> Plan:
    """The fastest backend that no rule forbids. Without ``fast``, torch keeps every call that it may.

    It is a pure function. ``fit`` is asked only if a native kernel could be chosen, since that loads them.
    With ``times`` those decide, and else the operation's prior.
    """
    operation = operation_for(call.op)
    rule = forbidding(call, stack, flags, limit)
    if fast and times:
        plan = _by_times(rule, times)
    else:
        plan = _by_prior(rule, operation.faster_on(call, stack, flags) if fast and not rule else None, fit)
    return replace(plan, measured=bool(times)) if fast and operation.is_worth_timing(call, flags) else plan


def _by_times(rule: Rule | None, times: tuning.Times) -> Plan:
    choice = tuning.fastest_native(times)
    if rule:
        return Plan("native", rule.name, rule.reason, choice=choice)
    if not tuning.native_wins(times):
        return Plan("torch", None, "no rule applies, and no native kernel is clearly faster")
    gain = times.get(tuning.TORCH, math.inf) / times[str(choice)]
    return Plan("native", None, f"the native kernel is {gain:.2f} times as fast", choice=choice)


def _by_prior(rule: Rule | None, kind: str | None, fit: Callable[[], Fit]) -> Plan:
    if rule:
        found = fit()
        return Plan("native" if found.tuned else "split", rule.name, rule.reason, found.refusal)
    if kind:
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
    return operation_for(call.op).fit(call, flags, native.target(device, stack))


def decide(
    call: Call,
    device: torch.device | str,
    fast: bool = True,
    *,
    stack: Stack | None = None,
    flags: Flags | None = None,
    tune: bool = True,
    task: Task | None = None,
) -> Plan:
    """What "auto" does with a described call here. Without ``fast``, it is what the guard does.

    With ``tune`` it goes by the call's times, if they are known. Given the ``task`` itself, it measures them.
    """
    device = torch.device(device)
    here, now = stack or stack_of(device), flags or Flags.current()
    if unknown := [spec.dtype for _, spec in call.tensors() if spec.dtype not in ITEMSIZE]:
        return Plan(
            "torch", None, f"only torch has kernels for {unknown[0]}", call=call, device=device, flags=now
        )
    fit = functools.cache(lambda: fit_of(call, device, here, now))

    def by(times: tuning.Times | None) -> Plan:
        return replace(
            select(call, here, now, fit, fast, overrides().limit, times), call=call, device=device, flags=now
        )

    plan = by(None)
    if not (tune and plan.measured is False and tuning.is_on(device, now) and fit().choices):
        return plan
    key = repr((call, now, plan.rule is None))
    if times := tuning.known(key, device):
        return by(times)
    if task is None or tuning.must_wait(device):
        return replace(plan, provisional=True)
    task = Task(task.name, task.args.but(out=None))
    ways = {} if plan.rule else {tuning.TORCH: functools.partial(plan.operation.by_torch, task)}
    for choice in fit().choices:
        ways[str(choice)] = functools.partial(
            plan.operation.native, task, replace(plan, backend="native", choice=choice, prepared={})
        )
    # cuDNN may copy every tensor to another layout.
    return by(tuning.measure(key, device, ways, 2 * call.bytes + tuning.WORKSPACE))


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


def kind_of(value: Any) -> Hashable:
    if value is None or type(value) in _HASHED:  # quicker than to learn that it is no tensor
        return value
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device, value.storage_offset() % ALIGNMENT
    if type(value) is list:
        return tuple(map(kind_of, value))
    return value if isinstance(value, _HASHED) else None


_HASHED = (ConvArgs, tuple, int, float, str, torch.dtype)
_flag_values = flag_reader()
_plans: dict[Hashable, Plan] = {}
settings.on_change.append(_plans.clear)


def plan_for(task: Task, fast: bool = True, tune: bool = False) -> Plan:
    """With ``tune`` it may time the task. Raises a ValueError or TypeError if the call cannot be made."""
    operation = operation_for(task.name)
    kind = (task.name, _flag_values(), *map(kind_of, operation.deciding(task)))
    plan = _plans.get(key := (kind, fast, tune, overrides()))
    if plan is None or (tune and plan.provisional and not tuning.must_wait(plan.device)):
        operation.validate(task)
        plan = replace(decide(describe(task), _device_of(task.args), fast, tune=tune, task=task), kind=kind)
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
    plan = plan or plan_for(task, tune=backend == "auto")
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
