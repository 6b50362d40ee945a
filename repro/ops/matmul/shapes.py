"""A matmul's shapes and arguments.

Its task is activation(alpha * input @ weight + beta * bias). ``summed`` adds up the batch, as addbmm does.
``form`` names the operator that was called, and ``out`` the tensor to write. All but the factors may be None.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repro.records import Call, TensorSpec
from repro.records.calls import matmul_output
from repro.runtime.arguments import check_alike


def scale(value: Any) -> Any:
    return 1 if value is None else value


def activate(values: Tensor, name: str | None) -> Tensor:
    """``name`` is None, "relu", or GELU's ``approximate``."""
    if name is None:
        return values
    return values.relu() if name == "relu" else torch.nn.functional.gelu(values, approximate=name)


def as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The factors, with a vector on the left as a row and one on the right as a column."""
    return a.unsqueeze(0) if a.dim() == 1 else a, b.unsqueeze(1) if b.dim() == 1 else b


def like_matrices(result: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """A result of ``a @ b`` in the shape that their matrices give."""
    result = result.unsqueeze(-1) if b.dim() == 1 else result
    return result.unsqueeze(-2) if a.dim() == 1 else result


def output_shape(a: Tensor, b: Tensor, bias: Tensor | None, summed: bool = False) -> tuple[int, ...]:
    """Raises a ValueError or TypeError if the call cannot be made."""
    check_alike(a=a, b=b, bias=bias)
    left, right = tuple(a.shape), tuple(b.shape)
    if not left or not right:
        raise ValueError(f"cannot multiply {left} by {right}; expected at least one dimension in each")
    rows = right[-2:][0]
    if left[-1] != rows:
        raise ValueError(f"cannot multiply {left} by {right}; expected {left[-1]} rows, got {rows}")
    if not all(m == n or m == 1 or n == 1 for m, n in zip(left[-3::-1], right[-3::-1], strict=False)):
        raise ValueError(f"cannot multiply {left} by {right}; expected batch dimensions that broadcast")
    shape = matmul_output(left, right)[summed:]
    if bias is not None:
        pairs = zip(bias.shape[::-1], shape[::-1], strict=False)
        if bias.dim() > len(shape) or not all(mine == size or mine == 1 for mine, size in pairs):
            raise ValueError(f"bias is {tuple(bias.shape)}; expected a shape that broadcasts to {shape}")
    return shape


class Gemm(NamedTuple):
    """A matmul as torch hands it to its kernels."""

    batch: int
    m: int
    n: int
    k: int
    batched: bool  # it runs as ``bmm``


def as_gemm(call: Call) -> Gemm:
    assert call.weight is not None
    a, b = call.input, call.weight
    m, k = (1, *a.shape)[-2:]
    n = b.shape[-1] if len(b.shape) > 1 else 1
    batch = math.prod(call.output_shape[: max(len(a.shape), len(b.shape), 2) - 2])
    if len(b.shape) <= 2 and _rows_merge(a):
        return Gemm(1, batch * m, n, k, batched=False)
    return Gemm(batch, m, n, k, batched=True)


def _rows_merge(spec: TensorSpec) -> bool:
    dims = range(len(spec.shape) - 2)
    return all(spec.strides[dim] == spec.strides[dim + 1] * spec.shape[dim + 1] for dim in dims)


def matrix_strides(spec: TensorSpec) -> list[int]:
    """The steps between the rows and between the columns of an operand, where it has several."""
    return [stride for size, stride in zip(spec.shape[-2:], spec.strides[-2:], strict=True) if size > 1]


def largest_matmul_elements(call: Call) -> int:
    assert call.weight is not None
    return max(call.input.span, call.weight.span, math.prod(call.output_shape))
