"""A kind of call is described once and planned once. One bounded cache holds the plans."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from repro.internals.settings import flag_values
from repro.internals.threads import bypass
from repro.oracle import checking, effects
from repro.records import ITEMSIZE, Args, Call, Flags, TensorSpec, signature
from repro.runtime import native, replays, settings, tuning
from repro.runtime.native import Declined, Fit
from repro.runtime.operation import operation_for
from repro.runtime.plan import Plan
from repro.runtime.rules import DEFAULT_FLAGS, Rule
from repro.runtime.settings import LIMIT, overrides
from repro.system.loaded import Stack, stack

MAX_PLANS = 8192
ALIGNMENT = 16  # in elements; no kernel tells coarser ones apart
_NO_KERNEL = "there is no native kernel for this operation"

logger = logging.getLogger("repro")
_plans: dict[Hashable, Plan] = {}
settings.on_change.append(_plans.clear)


def forbidding(call: Call, stack: Stack, flags: Flags = DEFAULT_FLAGS, limit: int = LIMIT) -> Rule | None:
    """The first rule that keeps this call from torch, if any does."""
    if rules := operation_for(call.op).rules:
        call = signature.completed(call)
    return next((rule for rule in rules if rule.applies(call, stack, flags, limit)), None)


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
    rule, kernel = forbidding(call, stack, flags, limit), operation_for(call.op).native
    if not (fast and kernel):
        return _by_prior(rule, None, fit)
    kind = None if rule or times else kernel.faster_on(call, stack, flags)
    plan = _by_times(rule, times) if times else _by_prior(rule, kind, fit)
    return replace(plan, measured=bool(times)) if kernel.is_worth_timing(call, flags) else plan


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
    kernel = operation_for(call.op).native
    return kernel.fit(call, flags, native.target(device, stack)) if kernel else Fit(refusal=_NO_KERNEL)


def decide(
    call: Call,
    device: torch.device | str,
    fast: bool = True,
    *,
    stack: Stack | None = None,
    flags: Flags | None = None,
    tune: bool = True,
    values: Call | None = None,
) -> Plan:
    """What "auto" does with a described call here. Without ``fast``, it is what the guard does.

    With ``tune`` it goes by the call's times, if they are known. Given ``values``, it measures them.
    """
    call, device = signature.completed(call), torch.device(device)
    here, now = stack or stack_of(device), flags or Flags.current()
    about: dict[str, Any] = {"call": call, "device": device, "flags": now}
    if unknown := [spec.dtype for _, spec in call.tensors() if spec.dtype not in ITEMSIZE]:
        return Plan("torch", None, f"only torch has kernels for {unknown[0]}", **about)
    fit = functools.cache(lambda: fit_of(call, device, here, now))

    def by(times: tuning.Times | None) -> Plan:
        return replace(select(call, here, now, fit, fast, overrides().limit, times), **about)

    plan = by(None)
    if not (tune and plan.measured is False and tuning.is_on(device, now) and fit().choices):
        return plan
    key = repr((call.op, sorted(call.args.items()), now, plan.rule is None))
    if times := tuning.known(key, device):
        return by(times)
    if values is None or tuning.must_wait(device):
        return replace(plan, provisional=True)
    values = effects.functional(values)
    ways = {} if plan.rule else {tuning.TORCH: functools.partial(execute, values, "torch", plan)}
    for choice in fit().choices:
        chosen = replace(plan, choice=choice, launch_cache={})
        ways[str(choice)] = functools.partial(execute, values, "native", chosen)
    # cuDNN may copy every tensor to another layout.
    return by(tuning.measure(key, device, ways, 2 * call.stored.bytes + tuning.WORKSPACE))


def describe(call: Call) -> Call:
    return Call(call.op, Args({name: _described(value) for name, value in call.args.items()}))


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        # Of the offset only the alignment is kept, so that the slices of one buffer are one kind of call.
        return replace(TensorSpec.of(value), offset=int(value.storage_offset()) % ALIGNMENT)
    if isinstance(value, tuple | list):
        return tuple(map(_described, value))
    if isinstance(value, torch.dtype | torch.device | torch.memory_format | torch.layout | complex):
        return str(value).removeprefix("torch.")
    return value if isinstance(value, bool | int | float | str | TensorSpec) else None


def _kind_of(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device, value.storage_offset() % ALIGNMENT
    if type(value) is list:
        return tuple(map(_kind_of, value))
    return value if isinstance(value, tuple(_HASHED)) else None


_HASHED = {tuple, int, bool, float, str, torch.dtype, type(None)}  # these are their own kind


def _without_numbers(value: Any) -> Any:
    """A new learning rate is no new kind of call. Kernels treat 0, 1 and 2 apart."""
    if type(value) is list:
        return [_without_numbers(item) for item in value]
    return (value == 0, value == 1, value == 2) if type(value) in (int, float) else value


def cached(key: Hashable, make: Callable[[], Plan]) -> Plan:
    """A plan that is still to be timed is made again, once there is time for that."""
    plan = _plans.get(key := (key, overrides()))
    if plan is None or (plan.provisional and not tuning.must_wait(plan.device)):
        replays.not_again()  # planning calls operators of its own
        plan = make()
        logger.log(logging.DEBUG if plan.backend == "torch" else logging.INFO, "%s: %s", plan.call, plan)
        if len(_plans) >= MAX_PLANS:
            _plans.clear()
        _plans[key] = plan
    if plan.provisional:
        replays.not_again()
    return plan


def plan_for(call: Call, fast: bool = True, tune: bool = False) -> Plan:
    """With ``tune`` it may time the call. Raises a ValueError or TypeError if the call cannot be made."""
    operation = operation_for(call.op)
    values: Iterable[Any] = call.args.values()
    if operation.ignores_numbers or not operation.rules:
        numbers = signature.of(call.op).numbers
        values = [_without_numbers(x) if name in numbers else x for name, x in call.args.items()]
    kind = (call.op, flag_values(), *[x if type(x) in _HASHED else _kind_of(x) for x in values])

    def make() -> Plan:
        operation.validate(call)
        device = next((x.device for x in signature.tensors_of(call.args) if not x.is_cpu), "cpu")
        return replace(decide(describe(call), device, fast, tune=tune, values=call), kind=kind)

    return cached((kind, fast, tune), make)


def gradients_at_risk(plan: Plan) -> bool:
    """Whether a rule forbids a call of this one's backward pass."""
    if "at risk" not in plan.launch_cache:
        calls, here = operation_for(plan.call.op).gradients(plan.call), stack_of(plan.device)
        rules = (forbidding(call, here, plan.flags, overrides().limit) for call in calls)
        plan.launch_cache["at risk"] = any(rules)
    return bool(plan.launch_cache["at risk"])


def with_gradients(plan: Plan, needs: tuple[bool, ...] = (True, True)) -> list[Plan | None]:
    """This plan, and those that "auto" has by now for its gradients. One that is not needed is None."""
    now = tuning.measurements()
    if plan.launch_cache.get(needs, (None,))[0] != now:
        pairs = zip(operation_for(plan.call.op).gradients(plan.call), needs, strict=False)
        plan_of = functools.partial(decide, device=plan.device, flags=plan.flags)
        replays.not_again()
        plan.launch_cache[needs] = now, [plan_of(call) if need else None for call, need in pairs]
    return [plan, *plan.launch_cache[needs][1]]


def alternatives(plan: Plan) -> list[str]:
    """The backends to try when one is wrong, the fastest first. "general" is the plainest native kernel."""
    found = fit_of(plan.call, plan.device, stack_of(plan.device), plan.flags)
    return [*["native"] * found.tuned, "split", *["general"] * bool(found.kernel), "reference"]


def execute(call: Call, backend: str = "auto", plan: Plan | None = None) -> Any:
    """Run a call past the guard, with no autocast. The public functions and the guard both end here."""
    plan = plan or plan_for(call, tune=backend == "auto")
    backend, operation = plan.backend if backend == "auto" else backend, operation_for(call.op)
    with bypass():
        if backend == "torch":
            return operation.by_torch(call)
        if backend == "split":
            if not operation.split:
                raise Declined("it cannot be cut into slabs that are small enough")
            return operation.split(call)
        if backend == "reference":  # slow and sure; torch's run gives the form of the results
            before, result = effects.snapshot(call), operation.by_torch(call)
            checking.overwrite(before, effects.outputs(call, result))
            return result
        if not operation.native:
            raise Declined(_NO_KERNEL)
        if backend == "general" and plan.backend != backend:
            plan = replace(plan, backend=backend, launch_cache={})
        return operation.native.run(call, plan)
