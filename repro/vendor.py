"""The one way to call torch's own kernels: past the guard, and with no autocast."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from repro.records import ConvArgs


class _Thread(threading.local):
    depth = 0  # above 0, the guard's hooks hand this thread's calls straight to torch


thread = _Thread()


class bypass:
    """In this context, the guard leaves this thread's calls alone."""

    def __enter__(self) -> None:
        thread.depth += 1

    def __exit__(self, *_: object) -> None:
        thread.depth -= 1


def aten_arguments(conv: ConvArgs) -> tuple:
    """What follows the tensors in ``aten::convolution`` and its backward op."""
    return conv.stride, conv.padding, conv.dilation, conv.transposed, conv.output_padding, conv.groups


def conv_args(
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> ConvArgs:
    """The inverse of ``aten_arguments``."""
    return ConvArgs(tuple(stride), tuple(padding), tuple(dilation), transposed, tuple(output_padding), groups)


def convolution(input: Tensor, weight: Tensor, bias: Tensor | None, conv: ConvArgs) -> Tensor:
    with bypass(), torch._C._DisableAutocast():
        return torch.convolution(input, weight, bias, *aten_arguments(conv))


def convolution_backward(
    grad_output: Tensor, input: Tensor, weight: Tensor, conv: ConvArgs, output_mask: Sequence[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the input, the weight and the bias. Use only those that the mask asks for."""
    bias_sizes = grad_output.shape[1:2] if output_mask[2] else None
    with bypass(), torch._C._DisableAutocast():
        return torch.ops.aten.convolution_backward.default(
            grad_output, input, weight, bias_sizes, *aten_arguments(conv), output_mask
        )


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """``a @ b + bias``, by the kernels that ``torch.matmul`` and ``F.linear`` take."""
    with bypass(), torch._C._DisableAutocast():
        if bias is None:
            return torch.matmul(a, b)
        if b.dim() == 2 and bias.dim() == 1:
            return torch.nn.functional.linear(a, b.T, bias)
        return torch.matmul(a, b).add_(bias)
