"""``repro.forecast``: what the guard would do with a model, learned from a run on meta tensors."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from repro.intercept import failures, layers
from repro.intercept.hooks import is_factory
from repro.intercept.state import CoverageWarning
from repro.internals import autograd
from repro.internals.dispatcher import (
    TorchDispatchMode,
    has_kernel,
    is_any_autocast_on,
    kernel_of,
    tree_leaves,
)
from repro.ops import on_meta
from repro.records import Args, Call, TensorSpec, signature
from repro.runtime.operation import by_overload, hooked_by, vouches_for
from repro.runtime.planner import decide, describe, stack_of
from repro.runtime.settings import overrides
from repro.system import machines
from repro.system.loaded import Stack
from repro.watch import meta_gpu

NOT_COVERED = "not-covered"  # in a rule's place, for a large call that the guard splits or checks if it can

_META = torch.device("meta")


@dataclass(frozen=True)
class Prediction:
    """A kind of call, in one layer, that the guard would reroute or warn of."""

    layer: str
    call: str
    rule: str | None  # None if ours would only be faster
    backend: str  # "split" or "native"; "torch" if the guard would only warn
    reason: str
    gradient: bool  # it is made in a backward pass
    times: int = 1

    def __str__(self) -> str:
        cause = f"rule {self.rule}" if self.rule else "fast=True"
        action = (
            "warn, and leave it to torch"
            if self.backend == "torch"
            else f"send it to {self.backend}, by {cause}"
        )
        where = f"{self.layer}, backward" if self.gradient else self.layer
        return f"{where}: {self.times} × {self.call}\n    the guard would {action}: {self.reason}"


class Forecast:
    """It watches the thread that enters it."""

    def __init__(self, stack: Stack | None = None, fast: bool = False) -> None:
        if stack is not None and not isinstance(stack, Stack):
            raise TypeError(f"stack is {type(stack).__name__}; expected one such as repro.stack(gpu='A100')")
        if not isinstance(fast, bool):
            raise TypeError(f"fast is {type(fast).__name__}; expected True or False")
        stack = stack or stack_of(_META)
        self.assumed = not stack.has_gpu  # nobody named the GPU
        self.stack = machines.describe(stack) if self.assumed else stack
        self.fast = fast
        self.calls = 0
        self._counts: Counter[Prediction] = Counter()
        self._named_nodes = 0  # the sequence number up to which autograd's nodes have their layer
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> Forecast:
        nested = torch.autocast_increment_nesting() > 1
        torch.autocast_decrement_nesting()
        if nested and not is_any_autocast_on() and not torch.cuda.is_available():
            problem = (
                "with no GPU, torch turns off an autocast that begins before the forecast; begin it inside"
            )
            warnings.warn(f"repro: {problem}", CoverageWarning, stacklevel=2)
        self._named_nodes = autograd.next_number()
        self._exits.callback(self._forget_nodes, self._named_nodes)
        self._exits.enter_context(meta_gpu.like_gpu(self.stack))
        self._exits.enter_context(_Tracer(self._see))
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    @property
    def findings(self) -> list[Prediction]:
        """In the order of their first calls."""
        return [replace(each, times=times) for each, times in self._counts.items()]

    @property
    def layers(self) -> list[str]:
        """Those that are at risk."""
        return list(dict.fromkeys(each.layer for each in self._counts if each.rule))

    def __str__(self) -> str:
        machine = machines.in_words(self.stack) + " (assumed: there is no GPU here)" * self.assumed
        verdict = f"layers at risk: {len(self.layers)}" if self.calls else "nothing ran inside it"
        head = f"forecast for {machine}; calls seen: {self.calls:,}, {verdict}"
        return "\n  ".join([head, *map(str, self.findings)])

    def _see(self, overload: str, args: Args, result: Any) -> None:
        self.calls += 1
        operation, whole = hooked_by(overload), Call(signature.name_of(overload), args)
        self._name_nodes()
        try:
            if overload in by_overload and (parts := operation.parts(whole)):
                for call in filter(None, parts.calls):
                    self._plan(call)
        except Exception as error:  # then it does as the guard would
            if failures.is_at_risk(whole, result, self.stack):
                raise failures.refusal(overload, error) from error
            failures.warn(overload, error)
        if not operation.rules and not vouches_for(overload) and _is_large([*args.values(), result]):
            reason = "a tensor spans 2^31 elements or more, and the kernel is not known to be safe"
            self._add(describe(whole), NOT_COVERED, "torch", reason)

    def _name_nodes(self) -> None:
        """A backward pass has no module on its stack, so each node keeps the layer that made it."""
        first, self._named_nodes = self._named_nodes, autograd.next_number()
        if first < self._named_nodes:
            layers.of_nodes.update(dict.fromkeys(range(first, self._named_nodes), layers.current()))

    def _forget_nodes(self, first: int) -> None:
        for node in range(first, self._named_nodes):
            layers.of_nodes.pop(node, None)

    def _plan(self, call: Call) -> None:
        plan = decide(describe(call), _META, self.fast, stack=self.stack)
        if plan.backend != "torch":
            self._add(plan.call, plan.rule, plan.backend, plan.reason)

    def _add(self, call: object, rule: str | None, backend: str, reason: str) -> None:
        gradient = autograd.current_node() is not None
        self._counts[Prediction(layers.current(), str(call), rule, backend, reason, gradient)] += 1


def _is_large(values: Any) -> bool:
    dense = (x for x in tree_leaves(values) if isinstance(x, Tensor) and x.layout == torch.strided)
    return any(max(x.numel(), TensorSpec.of(x).span) >= overrides().limit - 1 for x in dense)


class _Tracer(TorchDispatchMode):
    """Reports the calls that the guard's hooks would see, also those that other operators are made of."""

    def __init__(self, see: Callable[[str, Args, Any], None]) -> None:
        super().__init__()
        self._see = see

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        overload, kwargs = func.name(), kwargs or {}
        if overload not in by_overload and (key := _made_of_others(overload)):
            with self:
                return kernel_of(func, key)(*args, **kwargs)
        if overload not in by_overload and (func.namespace == "repro" or not _is_kernel(overload)):
            return func(*args, **kwargs)
        bound = signature.of(overload).bind(args, kwargs)
        _refuse_mixed(overload, bound)
        result = on_meta.laid_out(overload, bound, func(*args, **kwargs))
        self._see(overload, bound, result)
        return result


@functools.cache
def _made_of_others(overload: str) -> str | None:
    """The key of the kernel that only calls other operators, if a GPU runs such a one."""
    if has_kernel(overload, "CPU", "CUDA") or overload in on_meta.CUDA_KERNELS:
        return None
    if has_kernel(overload, "CompositeImplicitAutograd"):
        return "CompositeImplicitAutograd"
    explicit = overload.startswith("aten::") and has_kernel(overload, "CompositeExplicitAutograd")
    return "CompositeExplicitAutograd" if explicit and _is_kernel(overload) else None


@functools.cache
def _is_kernel(overload: str) -> bool:
    """Views, allocations and factories are none."""
    return signature.computes(overload) and not is_factory(overload)


def _refuse_mixed(overload: str, args: Args) -> None:
    """Autograd would give a real parameter a gradient that has no values."""
    tensors = [x for x in tree_leaves(dict(args)) if isinstance(x, Tensor)]
    real = next((x for x in tensors if isinstance(x, torch.nn.Parameter) and not x.is_meta), None)
    if real is not None and not signature.of(overload).updated and any(x.is_meta for x in tensors):
        raise ValueError(
            f"in {layers.current()}, a meta tensor meets a parameter on {real.device}; "
            "expected a model that was built under `with torch.device('meta'):`"
        )


def forecast(stack: Stack | None = None, fast: bool = False) -> Forecast:
    """List the layers that the guard would reroute or warn of. Run the model inside, on meta tensors.

    ``stack`` is the machine, by default this one. ``fast`` adds the calls where ours would only be faster.
    """
    return Forecast(stack, fast)
