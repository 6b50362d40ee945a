"""The two layouts that torch gives its results, and how it tells them apart."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from repro.records import TensorSpec


def is_channels_last(x: Tensor | TensorSpec) -> bool:
    """As torch reads the strides when it chooses a result's layout. An ambiguous one counts as contiguous."""
    shape, strides = x.shape, x.stride() if isinstance(x, Tensor) else x.strides
    if len(shape) not in (4, 5) or strides[1] == 0 or 0 in shape:
        return False
    least = 0
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return True


def dense(shape: Sequence[int], dtype: str, channels_last: bool) -> TensorSpec:
    return (TensorSpec.channels_last if channels_last else TensorSpec.dense)(shape, dtype)


def memory_format(rank: int, channels_last: bool) -> torch.memory_format:
    if not channels_last:
        return torch.contiguous_format
    return torch.channels_last if rank == 4 else torch.channels_last_3d


def empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    if channels_last and len(shape) == 3:
        return empty(like, (*shape[:2], 1, shape[2]), True).squeeze(2)
    layout = memory_format(len(shape), channels_last)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def laid_out(x: Tensor, channels_last: bool) -> Tensor:
    """With the strides that ``empty`` gives, on which a compiled graph relies."""
    if channels_last and x.dim() == 3:
        return laid_out(x.unsqueeze(2), True).squeeze(2)
    x = x.contiguous(memory_format=memory_format(x.dim(), channels_last))
    strides = dense(x.shape, "", channels_last).strides
    return x if x.stride() == strides else x.as_strided(x.shape, strides)


def strides_in(spec: TensorSpec, shape: Sequence[int]) -> list[int]:
    """The strides of a tensor that is broadcast to this shape."""
    missing = len(shape) - len(spec.shape)
    pairs = zip(spec.shape, spec.strides, shape[missing:], strict=True)
    return [0] * missing + [step if own == size else 0 for own, step, size in pairs]


def pointwise_result(shape: tuple[int, ...], operands: Sequence[TensorSpec], dtype: str) -> TensorSpec:
    """The result that torch's TensorIterator allocates."""
    if all(x.shape == shape for x in operands):
        if all(x.layout == "contiguous" for x in operands):
            return TensorSpec.dense(shape, dtype)
        last = TensorSpec.channels_last(shape, dtype) if len(shape) == 4 else None
        if last and all(x.is_laid_out_like(last) for x in operands):
            return last
        if all(x.strides == operands[0].strides for x in operands) and operands[0].is_dense:
            return TensorSpec(shape, operands[0].strides, dtype)
    return TensorSpec.dense(shape, dtype, pointwise_order(shape, operands))


def pointwise_order(shape: Sequence[int], operands: Sequence[TensorSpec]) -> list[int]:
    """The dimensions from the outermost, as TensorIterator sorts them where it has no shortcut."""

    def compare(first: int, second: int) -> int:
        """Positive if the first dimension belongs outside the second, and 0 if no operand tells."""
        for strides in (strides_in(x, shape) for x in operands):
            gap = strides[first] - strides[second]
            if strides[first] and strides[second] and (gap or shape[first] > shape[second]):
                return gap or 1
        return 0

    order = list(range(len(shape)))[::-1]  # the innermost first
    for moving in range(1, len(shape)):
        for other in range(moving - 1, -1, -1):
            if (sign := compare(order[other], order[moving])) < 0:
                break
            if sign:
                order[other], order[moving], moving = order[moving], order[other], other
    return order[::-1]
