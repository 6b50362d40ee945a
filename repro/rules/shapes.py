"""What the rules read off a call's description."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from repro.records import Call, TensorSpec

HALF = ("float16", "bfloat16")
FLOATS = (*HALF, "float32", "float64")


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
