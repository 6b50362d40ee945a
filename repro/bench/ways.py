"""The ways to make a call: by torch's function, by ours on each backend, and by torch's under the guard."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

import repro
from repro import ops
from repro.cases.functions import spelled
from repro.intercept import fusing
from repro.records import Args, Call
from repro.runtime.operation import operation_for

BACKENDS = ("native", "split", "auto", "fast")  # the last is torch's function under the guard


class Way(NamedTuple):
    function: Callable[..., Any]
    context: Callable[[], Any] = nullcontext


def by_torch(call: Call) -> Callable[..., Any]:
    if "dims" in call.args:  # torch's own only makes a view
        return lambda x, dims: x.permute(dims).clone(memory_format=torch.contiguous_format)
    return pkgutil.resolve_name(":".join(operation_for(call.op).function.named(call)))  # type: ignore[no-any-return]


def ours(call: Call, backends: Sequence[str]) -> dict[str, Way]:
    """Where we have no function for the call, "fast" is the only way, and "auto" can stand for it."""
    function = getattr(ops, operation_for(call.op).function.named(call)[1], None)
    # One guard for all samples, as for a step's two passes.
    guarded = Way(by_torch(call), functools.cache(functools.partial(repro.guard, fast=True)))
    if function is None:
        return dict.fromkeys([name for name in ("fast", "auto") if name in backends][:1], guarded)
    usual = {"auto": Way(function), "fast": guarded}
    return {x: usual.get(x) or Way(functools.partial(function, backend=x)) for x in backends}


def as_a_user_calls(function: Callable[..., Any], calls: Sequence[Call], args: Args) -> Callable[[], Any]:
    """The call itself, or for gradients one backward pass through autograd."""
    names = filter(None, map(operation_for(calls[0].op).function.gradient, calls))
    leaves = {name: args[name].detach().requires_grad_() for name in names}
    positional, _ = spelled(Call(calls[0].op, args.but(**leaves)))
    if not leaves:
        return functools.partial(function, *positional)
    return _backward_pass(function(*positional), list(leaves.values()), args.grad_output)


def _backward_pass(output: Tensor, leaves: Sequence[Tensor], grad: Tensor) -> Callable[[], Any]:
    """A repeatable backward pass. It lets the output be freed, except before torch 2.9, which needs it."""
    start: Any = output if torch.__version__ < "2.9" else torch.autograd.graph.get_gradient_edge(output)
    return functools.partial(torch.autograd.grad, [start], leaves, [grad], retain_graph=True)


def completed(step: Callable[[], Any]) -> Any:
    """Under the guard a result may be pending, or in another layout than torch's. That work counts too."""
    result = step()
    fusing.compute_pending("a benchmark", reveals=True)
    return result
