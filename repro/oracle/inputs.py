"""Inputs whose result is exact in every dtype and in any order of summing.

They are small integers, hashed from their position, with sum |x * w| + |bias| <= 256 for every
result: bfloat16 holds each integer up to there. When a sum is too long for that, one factor is
sparse. Its terms lie at both ends, beside each boundary where offsets overflow, and spread evenly
in between, at places that change with the channel and the seed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from repro.oracle import boxes
from repro.oracle.boxes import Sizes
from repro.oracle.contraction import Contraction, Factor
from repro.oracle.hashing import Stream, hashed, signed
from repro.records import TensorSpec

_BIAS = 8
_SUM = 256 - _BIAS
_MOST_TERMS = _SUM // 2  # which leaves the dense factor four values
_BOUNDARIES = (2**31, 2**32)
_CHEAP_TO_FILL = 2**24


def fill_exact(sums: Contraction, bias: Tensor | None, seed: int) -> None:
    """Fill the tensors that a sum of products reads."""
    if bias is not None:
        _fill_dense(bias, _BIAS, seed)
    _fill_factors(*sums.factors(), seed + 2)


def fill_reals(tensor: Tensor, seed: int, near: float | None = None) -> None:
    """Values between -2 and 2 that bfloat16 holds, or values close around ``near``."""
    fill_any(tensor, seed, amplitude=127)
    distinct(tensor).mul_(2.0**-6 if near is None else 2.0**-12).add_(near or 0)


def fill_integers(tensor: Tensor, seed: int, low: int, high: int) -> None:
    """From ``low`` to ``high - 1``."""
    for start, slab in _slabs(distinct(tensor), boxes.budget(tensor.device) // 4):
        positions = torch.arange(start, start + slab.numel(), device=tensor.device).view(slab.shape)
        slab.copy_((hashed(positions, seed) << 31 | hashed(positions, seed + 1)) % max(high - low, 1) + low)


def _slabs(tensor: Tensor, limit: int) -> Iterator[tuple[int, Tensor]]:
    """Views that cover the tensor in row-major order, each with the number of its first element."""
    start = 0
    for box in boxes.runs(tensor.shape, limit):
        yield start, tensor[box]
        start += tensor[box].numel()


def allocate(spec: TensorSpec, device: torch.device) -> Tensor:
    size = spec.offset + spec.span
    storage = torch.empty(size, dtype=getattr(torch, spec.dtype), device=device)
    # A read between the elements must show. The pages of a vast, thin view are left untouched.
    if storage.is_floating_point() and spec.numel < size <= max(4 * spec.numel, _CHEAP_TO_FILL):
        storage.fill_(math.nan)
    return storage.as_strided(spec.shape, spec.strides, spec.offset)


def _memory(tensor: Tensor) -> Tensor:
    """A flat view from its first element to its last."""
    return tensor.as_strided((TensorSpec.of(tensor).span,), (1,))


def _unexpanded(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _overlaps(tensor: Tensor) -> bool:
    """Whether elements may share memory other than by a stride of 0, as sliding windows do."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and 0 < stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def distinct(tensor: Tensor) -> Tensor:
    """A view that covers the tensor's memory once, in the order that it lies there."""
    return _memory(tensor) if _overlaps(tensor) else _unexpanded(tensor).permute(TensorSpec.of(tensor).order)


def _fill_dense(tensor: Tensor, amplitude: int, seed: int) -> None:
    target = distinct(tensor)
    stream = Stream(amplitude, seed, target.numel(), tensor.dtype, tensor.device)
    for start, slab in _slabs(target, boxes.budget(tensor.device)):
        slab.copy_(stream.read(start, slab.numel()).view(slab.shape))


def fill_any(tensor: Tensor, seed: int, amplitude: int | None = None) -> None:
    """As many different values as any dtype of this size holds."""
    if tensor.dtype is torch.bool:
        bits = distinct(tensor).view(torch.int8)
        _fill_dense(bits, 1, seed)
        bits.clamp_(min=0)
    else:
        parts = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        _fill_dense(parts, amplitude or (127 if parts.element_size() < 4 else 2**23), seed)


def _repeats(factor: Factor) -> float:
    """How many terms of one sum a single value in each row of this factor can become."""
    tensor = factor.tensor
    if _overlaps(tensor):
        return math.inf
    return factor.uses * math.prod(tensor.shape[d] for d in factor.summed if not tensor.stride(d))


def _fill_factors(first: Factor, second: Factor, seed: int) -> None:
    length = min(x.uses * math.prod(x.tensor.shape[dim] for dim in x.summed) for x in (first, second))
    if length <= _MOST_TERMS or not first.tensor.numel() or not second.tensor.numel():
        room = _SUM // max(1, min(length, _MOST_TERMS))
        amplitude = math.isqrt(room // 2)
        _fill_dense(first.tensor, amplitude, seed)
        _fill_dense(second.tensor, room // amplitude, seed + 2)
        return
    sparse, dense = sorted((first, second), key=_repeats)
    count = int(_MOST_TERMS / _repeats(sparse))
    if count == 0:
        raise ValueError(
            f"no exact inputs exist for a sum of {length} terms whose factors both repeat their "
            f"elements (strides {first.tensor.stride()} and {second.tensor.stride()})"
        )
    _fill_dense(dense.tensor, 2, seed)
    _fill_sparse(sparse, dense.tensor, count, seed + 2)


def _boundary_indices(tensor: Tensor) -> Iterator[Sizes]:
    """The elements whose offset, in bytes or in elements, is once or twice the first boundary."""
    spec, units = TensorSpec.of(tensor), (1, tensor.element_size())
    for offset in sorted({n * _BOUNDARIES[0] // unit for n in (1, 2) for unit in units}):
        if offset < spec.span:
            index = [0] * tensor.dim()
            for dim in spec.order:
                if stride := tensor.stride(dim):
                    index[dim] = min(offset // stride, tensor.shape[dim] - 1)
                    offset -= index[dim] * stride
            yield tuple(index)


def _landmarks(factor: Factor, other: Tensor, sizes: Sizes) -> list[int]:
    """The terms that a fault of size is most likely to lose, counted in row-major order."""
    terms = [tuple(index[d] for d in factor.summed) for index in _boundary_indices(factor.tensor)]
    if factor.meets is not None:
        terms += map(factor.meets, _boundary_indices(other))
    steps = [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
    marks = [sum(i * step for i, step in zip(term, steps, strict=True)) for term in terms]
    length = math.prod(sizes)
    beside = [mark + step for mark in (*marks, 2**16, *_BOUNDARIES) for step in (-1, 0, 1)]
    return list(dict.fromkeys(mark for mark in (length - 1, 0, *beside) if 0 <= mark < length))


def _offsets(flat: Tensor, tensor: Tensor, dims: Sizes) -> Tensor:
    """From row-major numbers over ``dims`` to offsets in memory."""
    offsets = torch.zeros_like(flat)
    for dim in reversed(dims):
        offsets += flat % tensor.shape[dim] * tensor.stride(dim)
        flat = flat // tensor.shape[dim]
    return offsets


def _fill_sparse(factor: Factor, other: Tensor, count: int, seed: int) -> None:
    """Put at most ``count`` values of 1 or -1 in each row."""
    tensor = _unexpanded(factor.tensor)
    sizes = tuple(tensor.shape[dim] for dim in factor.summed)
    length, device = math.prod(sizes), tensor.device
    if length <= count:
        _fill_dense(tensor, 1, seed)
        return
    tensor.zero_()
    row_dims = tuple(dim for dim in range(tensor.dim()) if dim not in factor.summed)
    marks = torch.tensor(_landmarks(factor, other, sizes)[: count // 2], dtype=torch.int64, device=device)
    strata = count - len(marks)
    edges = torch.arange(strata + 1, device=device) * length // strata
    for (part,) in boxes.runs((tensor.numel() // length,), boxes.budget(device) // (8 * count)):
        rows = torch.arange(part.start, part.stop, device=device)[:, None]
        draws = hashed(rows * strata + torch.arange(strata, device=device), seed)
        terms = torch.cat([marks.expand(len(rows), -1), edges[:-1] + draws % edges.diff()], dim=1)
        offsets = _offsets(rows, tensor, row_dims) + _offsets(terms, tensor, factor.summed)
        _memory(tensor)[offsets] = signed(hashed(offsets, seed + 1), 1).to(tensor.dtype)
