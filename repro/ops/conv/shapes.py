"""A convolution's shapes and layouts, as torch has them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from repro.records import Call, ConvArgs, Op, TensorSpec
from repro.records.calls import conv_output
from repro.runtime.arguments import check_alike

T = TypeVar("T")

_SWAPPED = {Op.CONV.value: Op.CONV_GRAD_INPUT, Op.CONV_GRAD_INPUT.value: Op.CONV}


def aten_arguments(conv: ConvArgs) -> tuple[Any, ...]:
    """What follows the tensors in ``aten::convolution`` and its backward op."""
    return conv.stride, conv.padding, conv.dilation, conv.transposed, conv.output_padding, conv.groups


def conv_args(
    rank: int, stride: Any, padding: Any, dilation: Any, transposed: bool, extra: Any, groups: int
) -> ConvArgs:
    """The inverse. In aten one value may stand for all dimensions."""
    lists = [
        tuple(x) * rank if len(x) == 1 else tuple(x)
        for x in (stride, padding, dilation, extra if transposed else [0])
    ]
    return ConvArgs(lists[0], lists[1], lists[2], transposed, lists[3], groups)


def untransposed(op: str, input: T, output: T, transposed: bool) -> tuple[Op, T, T]:
    """The pass, x and y of y = conv(x, w): a transposed convolution is the same with the roles swapped."""
    return (_SWAPPED.get(op, Op(op)), output, input) if transposed else (Op(op), input, output)


def output_shape(input: Tensor, weight: Tensor, bias: Tensor | None, conv: ConvArgs) -> tuple[int, ...]:
    """Raises a ValueError or TypeError if the call cannot be made."""
    check_alike(input=input, weight=weight, bias=bias)
    x, w, groups = tuple(input.shape), tuple(weight.shape), conv.groups
    if not len(x) == len(w) == len(conv.stride) + 2:
        raise ValueError(f"input is {x} and weight {w}; expected {len(conv.stride) + 2} dimensions in each")
    if groups < 1 or w[0] < groups or w[0] % groups:
        raise ValueError(f"groups is {groups}; expected a positive divisor of {w[0]}, as weight is {w}")
    channels = w[0] if conv.transposed else w[1] * groups
    if x[1] != channels:
        raise ValueError(
            f"input {x} has {x[1]} channels; expected {channels} for weight {w}, groups {groups}"
        )
    if min(*conv.padding, *conv.output_padding) < 0 or min(*conv.stride, *conv.dilation) < 1:
        raise ValueError(f"{conv} is out of range; expected no negative padding, and steps of 1 or more")
    if 0 in w[2:]:
        raise ValueError(f"weight is {w}; expected a kernel of at least one tap")
    if 0 in x[2:] and 0 not in x[:2]:
        raise ValueError(f"input is {x}; only the batch and the channels may be empty")
    if conv.transposed:
        for extra, stride, dilation in zip(conv.output_padding, conv.stride, conv.dilation, strict=True):
            if extra >= stride and extra >= dilation:
                raise ValueError(
                    f"output_padding is {conv.output_padding}; expected less than "
                    f"the stride {conv.stride} or the dilation {conv.dilation}"
                )
    y = conv_output(x, w, conv)
    if any(size < 1 for size in y[2:]):
        raise ValueError(
            f"input {x} is too small for the kernel {w[2:]} with padding {conv.padding} and "
            f"dilation {conv.dilation}: the output would be {y}"
        )
    if bias is not None and tuple(bias.shape) != y[1:2]:
        raise ValueError(f"bias is {tuple(bias.shape)}; expected {y[1:2]}, one for each output channel")
    return y if x[1] else (y[0], 0, *y[2:])  # torch gives an input with no channels an output with none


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
    kernel = torch._C._select_conv_backend(input, weight, None, *aten_arguments(conv))  # type: ignore[attr-defined]
    return torch._C._conv_determine_backend_memory_format(input, weight, kernel)


def empty(like: Tensor, shape: Sequence[int], layout: torch.memory_format) -> Tensor:
    if len(shape) == 3 and layout is not torch.contiguous_format:
        return empty(like, (*shape[:2], 1, shape[2]), layout).squeeze(2)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def covering(conv: ConvArgs) -> ConvArgs:
    """For the uneven padding of "same": an even one that is no smaller, to check shapes and layouts by."""
    return replace(conv, padding=tuple([front + 1 for front in conv.padding]))


def padded_channels(count: int) -> int:
    """cuDNN's own copies of a tensor round its channels up to 8."""
    return -(-count // 8) * 8


def padded_elements(shape: Sequence[int]) -> int:
    return shape[0] * padded_channels(shape[1]) * math.prod(shape[2:])


def largest_conv_bytes(call: Call) -> int:
    """The most bytes that one tensor of a convolution spans, as it lies or as cuDNN would copy it."""
    assert call.weight is not None
    filters, *rest = call.weight.shape
    shapes = (call.input.shape, call.output_shape, (padded_channels(filters), *rest))
    spans = (spec.span for spec in (call.input, call.weight, call.grad_output) if spec is not None)
    return max(*map(padded_elements, shapes), *spans) * call.input.itemsize


def suggests_channels_last(spec: TensorSpec) -> bool:
    """torch's reading of strides, which takes an ambiguous layout for the contiguous one."""
    rank = len(spec.shape)
    if rank not in (4, 5) or spec.strides[1] == 0 or 0 in spec.shape:
        return False
    least = 0
    for dim in (1, *range(rank - 1, 1, -1), 0):
        if spec.strides[dim] < least or (dim == 0 and least == spec.strides[1]):
            return False
        least = spec.strides[dim] * spec.shape[dim]
    return True


def runs_channels_last(call: Call) -> bool:
    """Either operand is enough for torch to run a convolution in that layout."""
    assert call.weight is not None
    return suggests_channels_last(call.input) or suggests_channels_last(call.weight)
