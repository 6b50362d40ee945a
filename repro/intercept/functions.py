"""Two functions of ``torch.nn.functional`` that ``fast=True`` replaces while it is on.

The dispatcher sees each only as a chain of operators, and it is the chain that is slow. No tensor inside it
can be seen from outside, so the function as a whole can be computed in another way.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from repro.intercept.state import state
from repro.ops import lines
from repro.records import Args, TensorSpec
from repro.runtime import native
from repro.runtime.bypass import bypass, is_bypassed
from repro.runtime.library import is_plain
from repro.runtime.operation import Task
from repro.runtime.plan import Plan, plan_for

_REPLACED: list[tuple[Any, Any]] = []  # torch's function, and ours
_torch_normalize, _torch_instance_norm = F.normalize, F.instance_norm


def update() -> None:
    """Somebody else's replacement is left as it is."""
    wanted = any(guard.fast for guard in state.guards) and not state.checking
    for theirs, ours in _REPLACED:
        if getattr(F, theirs.__name__) in (theirs, ours):
            setattr(F, theirs.__name__, ours if wanted else theirs)


def _replaces(theirs: Any) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Ours gets only plain eager calls. Compilers, tracers and tensor subclasses meet torch's function."""

    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(theirs)
        def ours(input: Tensor, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return theirs(input, *args, **kwargs)
            if torch.overrides.has_torch_function(operands := (input, *args, *kwargs.values())):
                return torch.overrides.handle_torch_function(theirs, operands, input, *args, **kwargs)
            usual = (
                forward_ad._current_level < 0
                and is_plain(input)
                and input.layout == torch.strided
                and not input.is_nested
            )
            taken = usual and getattr(F, theirs.__name__) is ours and not is_bypassed()
            return (function if taken else theirs)(input, *args, **kwargs)

        ours.__prepare_scriptable__ = lambda: theirs  # type: ignore[attr-defined]
        _REPLACED.append((theirs, ours))
        return function

    return register


@_replaces(_torch_instance_norm)
def _instance_norm(*args: Any, **kwargs: Any) -> Tensor:
    """torch returns a view of a batch norm. An activation in place on it then costs autograd three copies."""
    y = _torch_instance_norm(*args, **kwargs)
    if y._base is None or not y.requires_grad or not y._base.is_contiguous():
        return y
    return torch.ops.aten._unsafe_view.default(y._base, y.shape)  # type: ignore[no-any-return]


@_replaces(_torch_normalize)
def _normalize(
    input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: Tensor | None = None
) -> Tensor:
    """One pass over memory. The gradient of torch's chain takes nine."""
    if out is not None or p != 2 or not (plan := _plan(input, dim)):
        return _torch_normalize(input, p, dim, eps, out)
    for guard in state.guards:
        guard.count(plan)
    return _Normalize.apply(input, dim % input.dim(), eps)  # type: ignore[no-any-return]


def _plan(x: Tensor, dim: Any) -> Plan | None:
    """The plan of its vector norm, if the whole function can be taken."""
    if type(dim) is not int or x.is_neg() or not -x.dim() <= dim < x.dim():
        return None
    if x.shape[dim] > lines.LONGEST or (x.itemsize == 2 and torch._C._is_any_autocast_enabled()):
        return None
    plan = plan_for(
        Task("aten.linalg_vector_norm", Args(input=x, ord=2.0, dim=[dim], keepdim=True, dtype=None))
    )
    if plan.backend != "native" or plan.call.dtype not in lines.DTYPES:
        return None
    if "normalize" not in plan.prepared:
        plan.prepared["normalize"] = replace(
            plan, reason="the native kernel takes all of normalize in one pass"
        )
    return plan.prepared["normalize"]  # type: ignore[no-any-return]


def _run(x: Tensor, dim: int, grad: Tensor | None, norms: Tensor, eps: float) -> Tensor:
    """``x`` is dense in some order of its dimensions, which the result gets too."""
    with bypass():
        order, out = TensorSpec.of(x).order, torch.empty_like(x)
        if grad is not None and (grad.stride() != out.stride() or grad.is_neg()):
            native.copy(grad, grad := torch.empty_like(x))
        given = (
            lines.as_lines(x.permute(order), order.index(dim)),
            grad if grad is None else grad.permute(order),
        )
        native.operator("lines", x.device)(
            "normalize", *given, None, None, None, norms, eps, out.permute(order)
        )
    return out


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, eps: float) -> Tensor:
        norms = x.new_empty(x.numel() // x.shape[dim], dtype=torch.float32)
        ctx.save_for_backward(x, norms)
        ctx.dim, ctx.eps = (
            dim,
            torch.tensor(eps, dtype=x.dtype, device="cpu").item(),
        )  # as torch's clamp rounds it
        return _run(x, dim, None, norms, ctx.eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, norms = ctx.saved_tensors
        if not torch.is_grad_enabled() and is_plain(x, grad):
            return _run(x, ctx.dim, grad, norms, ctx.eps), None, None
        _, gradient = torch.func.vjp(lambda x: _torch_normalize(x, 2.0, ctx.dim, ctx.eps), x)[:2]
        return gradient(grad)[0], None, None
