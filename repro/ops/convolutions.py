"""Convolutions and their gradients on each backend, below autograd."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from repro import vendor
from repro.ops import checks, choice, native, split_conv
from repro.ops.requests import request
from repro.records import ConvArgs, Op

MASKS = {Op.CONV_GRAD_INPUT: (True, False, False), Op.CONV_GRAD_WEIGHT: (False, True, False)}


def result_format(input: Tensor, weight: Tensor, conv: ConvArgs) -> torch.memory_format:
    """The layout that torch gives a convolution's output and both gradients. It depends on its kernel."""
    if input.dim() == 3:
        # torch runs this as 2-D on a contiguous input, so only the weight's layout counts.
        if weight.stride(1) > weight.stride(2):
            return torch.contiguous_format
        input, weight = input.new_empty(1).expand(input.shape).unsqueeze(2), weight.unsqueeze(2)
        stride, dilation = (1, *conv.stride), (1, *conv.dilation)
        conv = ConvArgs(stride, (0, *conv.padding), dilation, conv.transposed, (0, 0), conv.groups)
    elif input.stride(1) > input.stride(-1) and weight.stride(1) > weight.stride(-1):
        return torch.contiguous_format
    kernel = torch._C._select_conv_backend(input, weight, None, *vendor.aten_arguments(conv))  # type: ignore[attr-defined]
    return torch._C._conv_determine_backend_memory_format(input, weight, kernel)


def empty(like: Tensor, shape: Sequence[int], layout: torch.memory_format) -> Tensor:
    if len(shape) == 3 and layout is not torch.contiguous_format:
        return empty(like, (*shape[:2], 1, shape[2]), layout).squeeze(2)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def covering(conv: ConvArgs) -> ConvArgs:
    """For the uneven padding of "same": an even one that is no smaller, to check shapes and layouts by."""
    return dataclasses.replace(conv, padding=tuple([front + 1 for front in conv.padding]))


def write(
    op: Op, input: Tensor, weight: Tensor, output: Tensor, bias: Tensor | None, conv: ConvArgs, backend: str
) -> None:
    """Fill the one of the three tensors that ``op`` computes, with "native" or "split"."""
    if backend == "native":
        native.require(input, "convolution")
    if input.numel() == 0 or output.numel() == 0:
        (output if op is Op.CONV else input if op is Op.CONV_GRAD_INPUT else weight).zero_()
        return
    op, x, y = choice.untransposed(op, input, output, conv.transposed)
    (native if backend == "native" else split_conv).convolve(op, x, weight, y, bias, conv)


def new_output(input: Tensor, weight: Tensor, bias: Tensor | None, conv: ConvArgs, same: bool) -> Tensor:
    """Check a call, and make its output. ``same`` adds zeros at the back to keep the input's size."""
    conv = covering(conv) if same else conv
    shape = checks.check_conv(input, weight, bias, conv)
    shape = (*shape[:2], *input.shape[2:]) if same else shape
    return empty(input, shape, result_format(input, weight, conv))


def convolution(input: Tensor, weight: Tensor, bias: Tensor | None, conv: ConvArgs, backend: str) -> Tensor:
    """``aten::convolution``."""
    asked = request(Op.CONV, (input, weight, bias), conv)
    backend = asked.resolve(backend)
    if backend == "torch":
        return vendor.convolution(input, weight, bias, conv)
    output = empty(input, asked.shape, result_format(input, weight, conv))
    write(Op.CONV, input, weight, output, bias, conv, backend)
    return output


def gradient(
    op: Op,
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    conv: ConvArgs,
    backend: str,
    layout: torch.memory_format | None = None,
) -> Tensor:
    """The gradient that ``op`` names. Of its own operand, only the shape and the layout count."""
    if backend == "auto":
        backend = request(op, (input, weight, None, grad_output), conv).fastest.backend
    if backend == "torch":
        gradients = vendor.convolution_backward(grad_output, input, weight, conv, MASKS[op])
        return gradients[MASKS[op].index(True)]
    layout = layout or result_format(input, weight, conv)
    if op is Op.CONV_GRAD_INPUT:
        result = input = empty(input, input.shape, layout)
    else:
        result = weight = empty(weight, weight.shape, layout)
    write(op, input, weight, grad_output, None, conv, backend)
    return result


def bias_gradient(grad_output: Tensor) -> Tensor:
    return grad_output.sum([0, *range(2, grad_output.dim())], dtype=grad_output.dtype)
