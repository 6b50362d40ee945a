"""A matmul's shapes. ``Product`` has its arguments in one form, whichever operator was called."""

from __future__ import annotations

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from repro.records import Call, TensorSpec
from repro.records.contractions import Product, product_shape
from repro.runtime.arguments import check_alike


def product_of(call: Call) -> Product:
    return Product.of(call.op, call.args)


def activate(values: Tensor, name: str | None) -> Tensor:
    """cuBLAS has only the approximation of GELU."""
    if name == "gelu":
        return F.gelu(values, approximate="tanh" if values.is_cuda else "none")
    return values.relu() if name else values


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
    symbolic = any(type(size) is not int for size in (*left, *right, *(() if bias is None else bias.shape)))
    broadcast: Any = torch.broadcast_shapes if symbolic else np.broadcast_shapes
    try:
        shape = product_shape(left, right, broadcast)[summed:]
    except (ValueError, RuntimeError):
        expected = "batch dimensions that broadcast"
        raise ValueError(f"cannot multiply {left} by {right}; expected {expected}") from None
    with contextlib.suppress(ValueError, RuntimeError):
        if bias is None or tuple(broadcast(bias.shape, shape)) == shape:
            return shape
    raise ValueError(f"bias is {tuple(bias.shape)}; expected a shape that broadcasts to {shape}")  # type: ignore[union-attr]


class Gemm(NamedTuple):
    """A matmul as torch hands it to its kernels."""

    batch: int
    m: int
    n: int
    k: int
    batched: bool  # it runs as ``bmm``


def as_gemm(call: Call) -> Gemm:
    a, b, *_ = product_of(call)
    m, k = (1, *a.shape)[-2:]
    n = b.shape[-1] if len(b.shape) > 1 else 1
    batch = math.prod(product_shape(a.shape, b.shape)[: max(len(a.shape), len(b.shape), 2) - 2])
    if len(b.shape) <= 2 and _rows_merge(a):
        return Gemm(1, batch * m, n, k, batched=False)
    return Gemm(batch, m, n, k, batched=True)


def _rows_merge(spec: TensorSpec) -> bool:
    dims = range(len(spec.shape) - 2)
    return all(spec.strides[dim] == spec.strides[dim + 1] * spec.shape[dim + 1] for dim in dims)


def matrix_strides(spec: TensorSpec) -> list[int]:
    """The steps between the rows and between the columns of an operand, where it has several."""
    return [stride for size, stride in zip(spec.shape[-2:], spec.strides[-2:], strict=True) if size > 1]


def spans(call: Call) -> dict[str, int]:
    a, b, *_ = product_of(call)
    return {"input": a.span, "output": math.prod(product_shape(a.shape, b.shape)), "right operand": b.span}
