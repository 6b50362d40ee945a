"""The public functions' arguments in one form, after autocast. torch.compile traces this file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repro.ops import checks, eager

Ints = int | Sequence[int]


class Convolution(NamedTuple):
    input: Tensor  # with a batch dimension
    weight: Tensor
    bias: Tensor | None
    args: tuple[Any, ...]  # what follows the tensors in ``aten::convolution``
    batched: bool  # as the caller gave it
    behind: tuple[int, ...]  # the zeros that "same" adds at the back alone, for an even kernel

    def evenly_padded(self) -> Convolution:
        """The same call on a padded copy of the input, which is how torch runs it."""
        if not any(self.behind):
            return self
        padded = torch.constant_pad_nd(self.input, [n for odd in self.behind[::-1] for n in (0, odd)])
        return Convolution(padded, self.weight, self.bias, self.args, self.batched, ())


def conv(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Convolution:
    input, weight, bias, batched = _conv_operands(rank, input, weight, bias)
    steps = checks.per_dimension("stride", stride, rank, 1)
    gaps = checks.per_dimension("dilation", dilation, rank, 1)
    behind: tuple[int, ...] = ()
    if not isinstance(padding, str):
        front = checks.per_dimension("padding", padding, rank, 0)
    elif padding == "valid":
        front = (0,) * rank
    elif padding != "same":
        raise ValueError(f"padding is {padding!r}; expected 'valid', 'same' or integers")
    elif max(steps) > 1:
        raise ValueError(f"stride is {stride}; expected 1 with padding='same'")
    else:
        reach = [gaps[dim] * max(weight.shape[2 + dim] - 1, 0) for dim in range(rank)]
        front, behind = tuple([n // 2 for n in reach]), tuple([n % 2 for n in reach])
    args = (steps, front, gaps, False, (0,) * rank, checks.integer("groups", groups))
    return Convolution(input, weight, bias, args, batched, behind)


def conv_transpose(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Convolution:
    input, weight, bias, batched = _conv_operands(rank, input, weight, bias)
    args = (
        checks.per_dimension("stride", stride, rank, 1),
        checks.per_dimension("padding", padding, rank, 0),
        checks.per_dimension("dilation", dilation, rank, 1),
        True,
        checks.per_dimension("output_padding", output_padding, rank, 0),
        checks.integer("groups", groups),
    )
    return Convolution(input, weight, bias, args, batched, ())


def _conv_operands(
    rank: int, input: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, bool]:
    checks.check_tensors(input=input, weight=weight, bias=bias)
    if input.dim() not in (rank + 1, rank + 2):
        raise ValueError(
            f"input is {tuple(input.shape)}; expected {rank + 2} dimensions, or {rank + 1} with no batch"
        )
    if weight.dim() != rank + 2:
        raise ValueError(f"weight is {tuple(weight.shape)}; expected {rank + 2} dimensions")
    input, weight, bias = eager.autocast(input, weight, bias)
    batched = input.dim() == rank + 2
    return input if batched else input.unsqueeze(0), weight, bias, batched


def matmul(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    checks.check_tensors(a=a, b=b)
    return eager.autocast(a, b, None)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
    checks.check_tensors(input=input, weight=weight, bias=bias)
    if weight.dim() not in (1, 2):
        raise ValueError(f"weight is {tuple(weight.shape)}; expected 1 or 2 dimensions")
    if input.dim() == 0 or input.shape[-1] != weight.shape[-1]:
        raise ValueError(
            f"input is {tuple(input.shape)}; expected {weight.shape[-1]} features in its last dimension, "
            f"as weight is {tuple(weight.shape)}"
        )
    input, weight, bias = eager.autocast(input, weight, bias)
    checks.check_alike(input=input, weight=weight, bias=bias)
    return input, weight.t(), bias


def permute(x: Tensor, dims: Sequence[int], out: Tensor | None = None) -> tuple[int, ...]:
    checks.check_tensors(x=x, out=out)
    return checks.permutation(dims, x.dim())


def transpose(x: Tensor, dim0: int, dim1: int, out: Tensor | None = None) -> tuple[int, ...]:
    checks.check_tensors(x=x, out=out)
    first, second = checks.dimension(dim0, x.dim()), checks.dimension(dim1, x.dim())
    return tuple([second if dim == first else first if dim == second else dim for dim in range(x.dim())])
