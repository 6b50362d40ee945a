"""What the public functions share: ``torch.ops.repro`` operators with gradients, and torch's state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

LIBRARY = torch.library.Library("repro", "FRAGMENT")
_PLAIN = (Tensor, torch.nn.Parameter)


def define(
    schema: str,
    real: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Sequence[Any]] | None = None,
    saved: int = 0,
    batched: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """An operator, as a function that also works under ``torch.func``.

    ``backward(grad, needs, *arguments)`` gets the first ``saved`` arguments and all that are no tensors, and
    gives the gradients of the leading ones. It is made of such operators, so gradients of any order work.
    ``batched(mapped, *arguments)`` is a rule for ``vmap``, with the samples first.
    Where it gives None, the samples go one by one.
    """
    name = schema.partition("(")[0]
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"repro::{name}", fake, lib=LIBRARY)
    operator = getattr(torch.ops.repro, name).default
    if backward is None:
        return operator  # type: ignore[no-any-return]

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*inputs[:saved])
        ctx.rest = [None if isinstance(x, Tensor) else x for x in inputs[saved:]]

    def gradients(ctx: Any, grad: Tensor, *_: Any) -> tuple[Any, ...]:
        found = backward(grad, ctx.needs_input_grad, *ctx.saved_tensors, *ctx.rest)
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))

    def vmap(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, int]:
        dims = [dim if isinstance(x, Tensor) else None for x, dim in zip(args, dims, strict=True)]
        args = tuple(x if dim is None else x.movedim(dim, 0) for x, dim in zip(args, dims, strict=True))
        mapped = [dim is not None for dim in dims]
        if batched and (result := batched(mapped, *args)) is not None:
            return result, 0
        samples = (
            [x[i] if own else x for x, own in zip(args, mapped, strict=True)] for i in range(info.batch_size)
        )
        return torch.stack([call(*each) for each in samples]), 0

    torch.library.register_autograd(f"repro::{name}", gradients, setup_context=save, lib=LIBRARY)
    torch.library.register_vmap(f"repro::{name}", vmap, lib=LIBRARY)
    # torch.func cannot differentiate an operator's own registration, only an autograd.Function.
    methods: dict[str, Any] = {
        "forward": lambda *args: operator(*args),
        "setup_context": save,
        "backward": gradients,
        "vmap": vmap,
    }
    function: Any = type(
        name, (torch.autograd.Function,), {key: staticmethod(x) for key, x in methods.items()}
    )

    def call(*args: Any) -> Any:
        transformed = not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()
        return function.apply(*args) if transformed else operator(*args)

    return call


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
