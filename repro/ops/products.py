"""Matmuls on each backend, below autograd."""

from __future__ import annotations

from torch import Tensor

from repro import vendor
from repro.ops import describe, native, overlap, split_matmul
from repro.ops.requests import request
from repro.records import Op


def product(
    a: Tensor, b: Tensor, bias: Tensor | None = None, backend: str = "auto", out: Tensor | None = None
) -> Tensor:
    """``torch.matmul(a, b) + bias``, for a bias that broadcasts. ``out`` may be one of the operands."""
    if backend == "native" and out is None and (result := native.simple_product(a, b, bias)) is not None:
        return result
    asked = request(Op.MATMUL, (a, b, bias))
    backend = asked.resolve(backend)
    if backend == "torch":
        result = vendor.matmul(a, b, bias)
    elif out is None or any(x is not None and overlap.overlaps(x, out) for x in (a, b, bias)):
        result = write(a, b, bias, a.new_empty(asked.shape), backend)
    else:
        return write(a, b, bias, out, backend)
    return result if out is None else out.copy_(result)


def write(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, backend: str) -> Tensor:
    """Fill ``out`` with "native" or "split", and return it."""
    if backend == "native":
        native.require(a, "matmul")
    if a.numel() == 0 or b.numel() == 0:
        return out.zero_() if bias is None else out.copy_(bias)
    matrices = out
    if b.dim() == 1:
        matrices, bias = matrices.unsqueeze(-1), None if bias is None else bias.unsqueeze(-1)
    if a.dim() == 1:
        matrices = matrices.unsqueeze(-2)
        bias = bias.unsqueeze(-2) if bias is not None and bias.dim() > 1 else bias
    (native if backend == "native" else split_matmul).multiply(*describe.as_matrices(a, b), bias, matrices)
    return out
