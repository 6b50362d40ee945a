"""The hooks for convolutions. Each takes torch's own kernel, then the operator's arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from repro.intercept.routing import is_settled, route
from repro.intercept.watching import state
from repro.ops import convolutions, overrides
from repro.ops.requests import try_request
from repro.records import ConvArgs, Op

Original = Callable[..., Any]


@functools.lru_cache(maxsize=1024)
def _cached(rank: int, transposed: bool, groups: int, *lists: tuple[int, ...]) -> ConvArgs:
    stride, padding, dilation, extra = (values * rank if len(values) == 1 else values for values in lists)
    return ConvArgs(stride, padding, dilation, transposed, extra if transposed else (0,) * rank, groups)


def conv_args(weight: Tensor, rest: Sequence[Any]) -> ConvArgs:
    """From aten's arguments, in which one value may stand for all dimensions."""
    lists = tuple(rest[0]), tuple(rest[1]), tuple(rest[2]), tuple(rest[4])
    return _cached(weight.dim() - 2, rest[3], rest[5], *lists)


def _glance(x: Tensor, w: Tensor) -> tuple[Any, ...]:
    """With a call's other arguments, all that the rules read of it, in a quarter of a request's time."""
    return overrides(), x.shape, x.stride(), x.dtype, x.is_cuda, w.shape, w.stride()


def forward(original: Original, *args: Any) -> Tensor:
    glance, rest = _glance(args[0], args[1]), args[3:]
    if rest in state.glanced.get(glance, ()):
        return original(*args)
    input, weight, bias = args[:3]
    conv, tensors = conv_args(weight, rest), (input, weight, bias)
    asked = try_request(Op.CONV, tensors, conv)
    if asked is None or is_settled(asked):
        if asked:
            state.let_pass(glance, rest)
        return original(*args)

    def compute(backend: str) -> Tensor:
        if backend == "torch":
            return original(*args)
        return convolutions.convolution(input, weight, bias, conv, backend)

    return route(asked, tensors, compute)


def backward(original: Original, grad: Tensor, input: Tensor, weight: Tensor, sizes: Any, *rest: Any) -> Any:
    glance = _glance(input, weight), grad.stride()
    if rest in state.glanced.get(glance, ()):
        return original(grad, input, weight, sizes, *rest)
    conv, tensors, mask = conv_args(weight, rest), (input, weight, None, grad), rest[-1]
    ops = Op.CONV_GRAD_INPUT, Op.CONV_GRAD_WEIGHT
    requests = [
        try_request(op, tensors, conv) if wanted else None for op, wanted in zip(ops, mask, strict=False)
    ]
    ours = {index: asked for index, asked in enumerate(requests) if asked and not is_settled(asked)}

    def by_torch(mask: Sequence[bool]) -> Any:
        return original(grad, input, weight, sizes, *rest[:-1], mask)

    def compute(index: int, backend: str) -> Tensor:
        if backend == "torch":
            return by_torch(convolutions.MASKS[ops[index]])[index]
        return convolutions.gradient(ops[index], grad, input, weight, conv, backend)

    if not ours:
        if any(requests):
            state.let_pass(glance, rest)
        return by_torch(mask)
    left = [wanted and index not in ours for index, wanted in enumerate(mask)]
    gradients = list(by_torch(left)) if any(left) else [None] * 3
    for index, asked in ours.items():
        gradients[index] = route(asked, tensors, functools.partial(compute, index))
    return tuple(gradients)


def fused(original: Original, input: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    """cuDNN's convolution with a ReLU, and perhaps an addition, which frozen TorchScript models call."""
    *added, bias, stride, padding, dilation, groups = rest
    conv = conv_args(weight, (stride, padding, dilation, False, [0], groups))
    asked = try_request(Op.CONV, (input, weight, bias), conv)
    if asked is None or is_settled(asked):
        return original(input, weight, *rest)
    result = route(
        asked, (input, weight, bias), functools.partial(convolutions.convolution, input, weight, bias, conv)
    )
    if added:
        result.add_(added[0], alpha=1 if added[1] is None else added[1])
    return result.relu_()


HOOKS: dict[str, Callable[..., Any]] = {
    "_convolution": forward,  # `convolution` calls it, and so do traced models
    "convolution_backward": backward,
    "cudnn_convolution_relu": fused,
    "cudnn_convolution_add_relu": fused,
}
