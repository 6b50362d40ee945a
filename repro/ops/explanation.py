"""``repro.explain``: the choice for a call, without making it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from repro import vendor
from repro.ops import arguments, choice
from repro.ops.requests import Request, request
from repro.ops.settings import check_backend
from repro.records import Op
from repro.rules import Decision
from repro.system.loaded import Stack

_NAMES = (
    *(f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)),
    *("matmul", "linear", "permute", "transpose"),
)


def explain(op: Callable[..., Any], /, *args: Any, stack: Stack | None = None, **kwargs: Any) -> Decision:
    """Which backend ``op(*args, **kwargs)`` takes, and why.

    Meta tensors stand for tensors on the GPU. ``stack`` describes another machine than this one.
    """
    name = getattr(op, "__name__", repr(op))
    if name not in _NAMES:
        raise ValueError(f"cannot explain {name}; expected one of {', '.join(_NAMES)}")
    if stack is not None and not isinstance(stack, Stack):
        raise TypeError(f"stack must be a Stack, such as repro.stack() gives, got {type(stack).__name__}")
    backend = kwargs.pop("backend", "auto")
    check_backend(backend)
    asked = _request(name, args, kwargs)
    device = asked.device if stack is None else torch.device("meta")
    decision = choice.decide(asked.call, stack or choice.stack_of(device), asked.flags, device)
    if backend == "auto":
        return decision
    return Decision(backend, decision.rule, f"it was asked for; 'auto' would take {decision}")


def _request(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
    if name in ("matmul", "linear"):
        return request(Op.MATMUL, getattr(arguments, name)(*args, **kwargs))
    if name in ("permute", "transpose"):
        dims = getattr(arguments, name)(*args, **kwargs)
        return request(Op.PERMUTE, (args[0] if args else kwargs["x"],), dims)
    call = getattr(arguments, name[:-2])(int(name[-2]), *args, **kwargs)
    if not any(call.behind):
        return request(Op.CONV, call[:3], vendor.conv_args(*call.args))
    # An uneven padding is described on meta tensors, so that nothing is copied.
    input, weight, bias = (x if x is None else x.to("meta") for x in call[:3])
    padded = call._replace(input=input).evenly_padded().input
    asked = request(Op.CONV, (padded, weight, bias), vendor.conv_args(*call.args))
    return replace(asked, device=call.input.device)
