"""A convolution's shapes and layouts, as torch has them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any, TypeVar

import torch
from torch import Tensor

from repro.internals.dispatcher import convolution_format
from repro.records import Args, Call
from repro.records.contractions import CONV, CONV_BACKWARD, MASKS, ConvArgs, conv_gradient
from repro.runtime.arguments import check_alike
from repro.runtime.layouts import is_channels_last
from repro.runtime.native import Declined

T = TypeVar("T")


class Pass(IntEnum):
    """Which tensor of y = conv(x, w) a call computes. The kernels number them in this way."""

    OUTPUT, INPUT, WEIGHT = range(3)


COMPUTED = ("grad_output", "input", "weight")  # by pass: the argument whose place the result takes


def pass_of(call: Call) -> Pass:
    if call.is_backward and not conv_gradient(call.args):
        raise Declined("only one gradient of a convolution is computed at a time")
    return Pass(COMPUTED.index(conv_gradient(call.args) or "grad_output"))


def call_of(which: Pass, input: Any, weight: Any, other: Any, conv: Sequence[Any]) -> Call:
    """``other`` is the bias, or for a gradient that of the output. ``conv`` is what follows the bias."""
    args = Args(zip(_OPTIONS, conv, strict=True), input=input, weight=weight)
    if which:
        return Call(CONV_BACKWARD, args.but(grad_output=other, output_mask=MASKS[COMPUTED[which]]))
    args["bias"] = other
    return Call(CONV, args)


_OPTIONS = tuple(ConvArgs.__annotations__)


def untransposed(which: Pass, input: T, output: T, transposed: bool) -> tuple[Pass, T, T]:
    """The pass, x and y of y = conv(x, w): a transposed convolution is the same with the roles swapped."""
    swapped = Pass((1, 0, 2)[which])
    return (swapped, output, input) if transposed else (which, input, output)


def checked_shape(input: Tensor, weight: Tensor, bias: Tensor | None, conv: ConvArgs) -> tuple[int, ...]:
    """Of the output. Raises a ValueError or TypeError if the call cannot be made."""
    check_alike(input=input, weight=weight, bias=bias)
    x, w, groups = tuple(input.shape), tuple(weight.shape), conv.groups
    if not len(x) == len(w) == len(conv.stride) + 2:
        raise ValueError(f"input is {x} and weight {w}; expected {len(conv.stride) + 2} dimensions in each")
    if groups < 1 or w[0] < groups or w[0] % groups:
        raise ValueError(f"groups is {groups}; expected a positive divisor of {w[0]}, as weight is {w}")
    channels = w[0] if conv.transposed else w[1] * groups
    if x[1] != channels:
        expected = f"{channels} for weight {w}, groups {groups}"
        raise ValueError(f"input {x} has {x[1]} channels; expected {expected}")
    if min(*conv.padding, *conv.output_padding) < 0 or min(*conv.stride, *conv.dilation) < 1:
        raise ValueError(f"{conv} is out of range; expected no negative padding, and steps of 1 or more")
    if 0 in w[2:]:
        raise ValueError(f"weight is {w}; expected a kernel of at least one tap")
    if 0 in x[2:] and 0 not in x[:2]:
        raise ValueError(f"input is {x}; only the batch and the channels may be empty")
    extras = zip(conv.output_padding, conv.stride, conv.dilation, strict=True) if conv.transposed else ()
    if any([extra >= stride and extra >= dilation for extra, stride, dilation in extras]):  # noqa: C419
        expected = f"less than the stride {conv.stride} or the dilation {conv.dilation}"
        raise ValueError(f"output_padding is {conv.output_padding}; expected {expected}")
    y = conv.output_shape(x, w)
    if any(size < 1 for size in y[2:]):
        kernel = f"the kernel {w[2:]} with padding {conv.padding} and dilation {conv.dilation}"
        raise ValueError(f"input {x} is too small for {kernel}: the output would be {y}")
    if bias is not None and tuple(bias.shape) != y[1:2]:
        raise ValueError(f"bias is {tuple(bias.shape)}; expected {y[1:2]}, one for each output channel")
    return y if x[1] else (y[0], 0, *y[2:])  # torch gives an input with no channels an output with none


def output_shape(call: Call) -> tuple[int, ...]:
    """Of the forward call, also for a gradient."""
    return ConvArgs.of(call.args).output_shape(call.args.input.shape, call.args.weight.shape)


def gives_channels_last(input: Tensor, weight: Tensor, conv: ConvArgs) -> bool:
    """The layout that torch gives a convolution's output and both gradients. It depends on its kernel."""
    if input.dim() == 3:
        # torch runs this as 2-D on a contiguous input, so only the weight's layout counts.
        if weight.stride(1) > weight.stride(2):
            return False
        input, weight = input.new_empty(1).expand(input.shape).unsqueeze(2), weight.unsqueeze(2)
        stride, dilation = (1, *conv.stride), (1, *conv.dilation)
        conv = ConvArgs(stride, (0, *conv.padding), dilation, conv.transposed, (0, 0), conv.groups)
    elif input.stride(1) > input.stride(-1) and weight.stride(1) > weight.stride(-1):
        return False
    return convolution_format(input, weight, astuple(conv)) is not torch.contiguous_format


def astuple(conv: ConvArgs) -> tuple[Any, ...]:
    return tuple(vars(conv).values())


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
    x, (filters, *rest) = call.args.input, call.args.weight.shape
    shapes = (x.shape, output_shape(call), (padded_channels(filters), *rest))
    spans = (spec.span for name, spec in call.tensors() if name != "bias")
    return int(max(*map(padded_elements, shapes), *spans) * x.itemsize)


def runs_channels_last(call: Call) -> bool:
    """Either operand is enough for torch to run a convolution in that layout."""
    return is_channels_last(call.args.input) or is_channels_last(call.args.weight)
