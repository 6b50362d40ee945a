"""What the public functions ask of torch's state before they call an operator."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN = (Tensor, torch.nn.Parameter)


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """The operands of a convolution or matmul, cast as autocast casts torch's own."""
    if not torch._C._is_any_autocast_enabled():
        return tensors
    kind = tensors[0].device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    eligible = [x is not None and x.is_floating_point() and x.dtype != torch.float64 for x in tensors]
    return tuple([x.to(dtype) if cast else x for x, cast in zip(tensors, eligible, strict=True)])


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether nothing traces or wraps this call, so that it may skip the dispatcher and its host time."""
    if torch.compiler.is_compiling():
        return False
    for x in tensors:
        if x is not None and (type(x) not in _PLAIN or x.is_meta):
            return False
    if forward_ad._current_level >= 0:
        _refuse_tangents(tensors)
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def _refuse_tangents(tensors: tuple[Tensor | None, ...]) -> None:
    if any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError("repro's operations have no forward-mode gradients; use repro.guard()")


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in tensors])  # noqa: C419
