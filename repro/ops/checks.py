"""Arguments, checked and put in one form. Each error names the value and what was expected."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from repro.ops.describe import output_shape
from repro.records import ConvArgs


def check_tensors(**operands: Any) -> None:
    for name, value in operands.items():
        if not isinstance(value, Tensor) and not (name in ("bias", "out") and value is None):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
        if value is not None and (value.layout != torch.strided or value.is_nested or value.is_quantized):
            raise TypeError(f"{name} is a sparse, nested or quantized tensor; expected a dense one")


def check_alike(**operands: Tensor | None) -> None:
    """All on the device of the first, and of its dtype."""
    (first_name, first), *others = ((name, x) for name, x in operands.items() if x is not None)
    for name, tensor in others:
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device}; expected {first.device}, like {first_name}")
        if tensor.dtype != first.dtype:
            raise TypeError(f"{name} is {tensor.dtype}; expected {first.dtype}, like {first_name}")


def integer(name: str, value: Any) -> Any:
    if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} takes integers, got {value!r}")
    return operator.index(value)


def per_dimension(name: str, value: Any, rank: int, least: int) -> tuple[int, ...]:
    """One integer for each spatial dimension, from one for all or a sequence."""
    if type(value) is int and value >= least:
        return (value,) * rank
    values = tuple([integer(name, item) for item in (value if isinstance(value, (tuple, list)) else [value])])
    if len(values) not in (1, rank):
        raise ValueError(f"{name} is {value}; expected one integer or {rank}")
    if min(values) < least:
        raise ValueError(f"{name} is {value}; expected {least} or more")
    return values * rank if len(values) == 1 else values


def check_conv(input: Tensor, weight: Tensor, bias: Tensor | None, conv: ConvArgs) -> tuple[int, ...]:
    """Returns the output's shape."""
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
    y = output_shape(x, w, conv)
    if any(size < 1 for size in y[2:]):
        raise ValueError(
            f"input {x} is too small for the kernel {w[2:]} with padding {conv.padding} and "
            f"dilation {conv.dilation}: the output would be {y}"
        )
    if bias is not None and tuple(bias.shape) != y[1:2]:
        raise ValueError(f"bias is {tuple(bias.shape)}; expected {y[1:2]}, one for each output channel")
    return y if x[1] else (y[0], 0, *y[2:])  # torch gives an input with no channels an output with none


def check_matmul(a: Tensor, b: Tensor, bias: Tensor | None) -> tuple[int, ...]:
    """Returns the output's shape."""
    check_alike(a=a, b=b, bias=bias)
    left, right = tuple(a.shape), tuple(b.shape)
    if not left or not right:
        raise ValueError(f"cannot multiply {left} by {right}; expected at least one dimension in each")
    rows = right[-2:][0]
    if left[-1] != rows:
        raise ValueError(f"cannot multiply {left} by {right}; expected {left[-1]} rows, got {rows}")
    if not all(m == n or m == 1 or n == 1 for m, n in zip(left[-3::-1], right[-3::-1], strict=False)):
        raise ValueError(f"cannot multiply {left} by {right}; expected batch dimensions that broadcast")
    shape = output_shape(left, right)
    if bias is not None:
        pairs = zip(bias.shape[::-1], shape[::-1], strict=False)
        if bias.dim() > len(shape) or not all(mine == size or mine == 1 for mine, size in pairs):
            raise ValueError(f"bias is {tuple(bias.shape)}; expected a shape that broadcasts to {shape}")
    return shape


def dimension(dim: Any, rank: int) -> int:
    """A dimension counted from the front. Like torch, it lets a scalar have one."""
    count, index = max(rank, 1), integer("a dimension", dim)
    if not -count <= index < count:
        raise IndexError(f"dimension {dim} is out of range; expected {-count} to {count - 1}")
    return index % count


def permutation(dims: Sequence[int], rank: int) -> tuple[int, ...]:
    if not isinstance(dims, (tuple, list, range)):
        raise TypeError(f"dims must be a sequence of integers, got {dims!r}")
    if len(dims) != rank:
        raise ValueError(f"dims is {tuple(dims)}; expected {rank} of them, one for each dimension")
    order = tuple([dimension(dim, rank) for dim in dims])
    if len(set(order)) != rank:
        raise ValueError(f"dims {tuple(dims)} repeats a dimension; expected each once")
    return order


def check_out(out: Tensor, shape: Sequence[int], like: Tensor) -> None:
    check_alike(x=like, out=out)
    if tuple(out.shape) != tuple(shape):
        raise ValueError(f"out is {tuple(out.shape)}; expected {tuple(shape)}")
