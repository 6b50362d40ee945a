"""Float64 arrays of any size that are never stored: each computes the box of itself that is asked for.

A definition is a short formula of such arrays, and its memory is a few slabs, however large the call is.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from repro.oracle import boxes
from repro.oracle.boxes import Box, Sizes, sizes_of
from repro.oracle.interpreter import Interpreter

JOINS: dict[str, Any] = {"sum": torch.add, "prod": torch.mul, "amax": torch.maximum, "amin": torch.minimum}
# A reduction is computed once and kept if its rows are long and its result is small, as shares of a slab.
_SHORT_SHARE, _KEPT_SHARE = 64, 8


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a reference computes such values."""
    return torch.float64 if dtype.is_floating_point else torch.complex128 if dtype.is_complex else dtype


class Evaluation:
    """What the arrays of one formula share."""

    def __init__(self, device: torch.device, interpreter: Interpreter, results: Sequence[Any] = ()) -> None:
        self.device, self.interpreter = device, interpreter
        self.slab = boxes.slab(device)  # the most elements that are computed at once
        self.results = results  # the kernel's, for a formula that has several right answers
        self.latest: dict[object, tuple[Box, Any]] = {}  # each array's last box, which is often wanted again

    def widen(self, values: Tensor) -> Tensor:
        """A contiguous copy on this device, in float64 unless it holds integers."""
        dtype = wide_dtype(values.dtype)
        wide = values.detach().to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)
        return self.interpreter.loaded(wide)

    def array(self, tensor: Any, shape: Sequence[int] | None = None) -> Any:
        """An argument, reshaped if a shape is given. None stays None."""
        if tensor is None:
            return None
        tensor = tensor if shape is None else tensor.reshape(shape)
        return Lazy(self, tensor.shape, lambda box: self.widen(tensor[box]))

    def positions(self, size: int, after: int = 0) -> Lazy:
        """0 to ``size - 1``, along a dimension that so many others follow."""

        def compute(box: Box) -> Tensor:
            return torch.arange(box[0].start, box[0].stop, device=self.device).view(-1, *[1] * after)

        return Lazy(self, (size, *[1] * after), compute)

    def coordinates(self, shape: Sequence[int]) -> list[Lazy]:
        return [self.positions(size, len(shape) - 1 - dim) for dim, size in enumerate(shape)]

    def full(self, shape: Sequence[int], value: Any, dtype: torch.dtype = torch.float64) -> Lazy:
        one = torch.tensor(value, dtype=dtype, device=self.device)
        return Lazy(self, shape, lambda box: one.expand(sizes_of(box)))


class Lazy:
    """An array that is never stored. ``compute`` returns any box of it, which callers must not change.

    ``rows`` are the dimensions that a box had better hold whole, since their values are computed together.
    """

    slack: Lazy | None = None  # how far off a fair kernel may be, beyond the rounding of values

    def __init__(
        self, ev: Evaluation, shape: Sequence[int], compute: Callable[[Box], Any], rows: Collection[int] = ()
    ) -> None:
        self.evaluation, self.shape, self.rows = ev, tuple(shape), frozenset(rows)
        self._compute, self._key = compute, object()

    def at(self, box: Box) -> Any:
        latest = self.evaluation.latest
        if self._key not in latest or latest[self._key][0] != box:
            latest.pop(self._key, None)
            latest[self._key] = box, self._compute(box)
        return latest[self._key][1]

    def broadcast_to(self, box: Box) -> Any:
        """The part of it that broadcasts to a box of a larger array."""
        return self.at(_within(box, self.shape))

    def pieces(self, region: Box | None = None, order: Sequence[int] = ()) -> Iterator[Box]:
        """Boxes of at most a slab that cover the region. ``order`` has the outermost dimension first."""
        region = boxes.whole(self.shape) if region is None else region
        sizes, room = list(sizes_of(region)), self.evaluation.slab
        innermost_first = (order or range(len(sizes)))[::-1]
        for dim in sorted(innermost_first, key=lambda dim: dim not in self.rows):
            sizes[dim] = max(min(sizes[dim], room), 1)
            room //= sizes[dim]
        return boxes.cut(region, tuple(sizes))

    def whole(self) -> Tensor:
        return assembled(boxes.whole(self.shape), ((box, self.at(box)) for box in self.pieces()))

    def arranged(self, *dims: int | None) -> Lazy:
        """With these of its dimensions, and one of size 1 for each None. Any left out must have size 1."""
        shape = [1 if dim is None else self.shape[dim] for dim in dims]
        kept = [dim for dim in dims if dim is not None]
        order = [*kept, *(dim for dim in range(len(self.shape)) if dim not in kept)]

        def compute(box: Box) -> Tensor:
            own = tuple(box[dims.index(dim)] if dim in dims else slice(0, 1) for dim in range(len(order)))
            return self.at(own).permute(order).reshape(sizes_of(box))  # type: ignore[no-any-return]

        return Lazy(self.evaluation, shape, compute, [at for at, dim in enumerate(dims) if dim in self.rows])

    @property
    def mT(self) -> Lazy:
        rank = len(self.shape)
        return self.arranged(*range(rank - 2), rank - 1, rank - 2)

    def reduced(self, dims: Collection[int], how: str = "sum") -> Lazy:
        """Its "sum", "prod", "amax" or "amin". The dimensions stay, with size 1."""
        dims, evaluation = sorted(dims), self.evaluation
        shape = [1 if dim in dims else size for dim, size in enumerate(self.shape)]
        if not dims:
            return self
        if not math.prod(self.shape):
            return evaluation.full(shape, float(how == "prod"))

        def compute(box: Box) -> Tensor:
            region = tuple(slice(0, self.shape[dim]) if dim in dims else at for dim, at in enumerate(box))
            parts = ((_within(at, shape), _reduce(self.at(at), dims, how)) for at in self.pieces(region))
            return assembled(box, parts, JOINS[how])

        length = math.prod(self.shape[dim] for dim in dims)
        if length * _SHORT_SHARE <= evaluation.slab or math.prod(shape) * _KEPT_SHARE > evaluation.slab:
            return Lazy(evaluation, shape, compute, {*self.rows, *dims})
        kept = functools.cache(lambda: compute(boxes.whole(shape)))
        return Lazy(evaluation, shape, lambda box: kept()[box])

    def mean(self, dims: Collection[int]) -> Lazy:
        count = math.prod(self.shape[dim] for dim in dims)
        return apply(lambda total: total / count, self.reduced(dims))


def _reduce(x: Tensor, dims: Sequence[int], how: str) -> Tensor:
    if how == "prod":  # which takes one dimension
        return functools.reduce(lambda x, dim: x.prod(dim, True), dims, x)
    return getattr(x, how)(dims, True)  # type: ignore[no-any-return]


def _within(box: Box, shape: Sequence[int]) -> Box:
    """The part of an array of this shape that broadcasts to the box."""
    pieces = box[len(box) - len(shape) :]
    return tuple(slice(0, 1) if size == 1 else piece for size, piece in zip(shape, pieces, strict=True))


def assembled(region: Box, parts: Iterator[tuple[Box, Tensor]], join: Any = None) -> Tensor:
    """The region, from its boxes. Those that are given more than once are joined."""
    result, seen = None, set()
    for box, part in parts:
        corner = tuple(piece.start for piece in box)
        if box == region:
            result = part if result is None else join(result, part)
            continue
        result = part.new_empty(sizes_of(region)) if result is None else result
        place = result[boxes.relative(box, region)]
        place.copy_(join(place, part) if corner in seen else part)
        seen.add(corner)
    assert result is not None
    return result


def apply(function: Callable[..., Tensor], *operands: Any) -> Lazy:
    """A function of each element. The arrays among the operands broadcast, and all else is passed on."""
    arrays = [x for x in operands if isinstance(x, Lazy)]
    shape: Sizes = np.broadcast_shapes(*(x.shape for x in arrays))

    def compute(box: Box) -> Tensor:
        values = function(*(x.broadcast_to(box) if isinstance(x, Lazy) else x for x in operands))
        return values if values.shape == sizes_of(box) else values.expand(sizes_of(box))

    rows = {dim + len(shape) - len(x.shape) for x in arrays for dim in x.rows}
    return Lazy(arrays[0].evaluation, shape, compute, rows)


def product(a: Lazy, b: Lazy) -> Lazy:
    """``a @ b``, for arrays of one rank."""
    evaluation, length = a.evaluation, a.shape[-1]
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])

    def cost(sizes: Sizes) -> int:
        *batch, rows, columns, terms = sizes
        return math.prod(batch) * max(rows, columns) * terms

    def parts(box: Box) -> Iterator[tuple[Box, Tensor]]:
        sizes = boxes.fit((*sizes_of(box), length), cost, evaluation.slab)
        for *batch, rows, columns, terms in boxes.cut((*box, slice(0, length)), sizes):
            left, right = a.broadcast_to((*batch, rows, terms)), b.broadcast_to((*batch, terms, columns))
            yield (*batch, rows, columns), left @ right

    return Lazy(evaluation, shape, lambda box: assembled(box, parts(box), torch.add))


def scan(x: Lazy, dim: int, join: Callable[[Tensor, Tensor], Tensor]) -> Lazy:
    """The running ``join`` along a dimension."""
    carries: dict[Hashable, Tensor] = {}  # the running value of some rows, at the place they have reached

    def key(box: Box, at: int) -> Hashable:
        return tuple((at, at) if each == dim else (piece.start, piece.stop) for each, piece in enumerate(box))

    def compute(box: Box) -> Tensor:
        wanted = box[dim]
        first = wanted.start if key(box, wanted.start) in carries else 0
        carry = carries.pop(key(box, first), None)
        step = max(x.evaluation.slab * (wanted.stop - wanted.start) // math.prod(sizes_of(box)), 1)
        earlier = [slice(at, min(at + step, wanted.start)) for at in range(first, wanted.start, step)]
        for piece in (*earlier, wanted):
            values = _prefixes(x.at((*box[:dim], piece, *box[dim + 1 :])).movedim(dim, 0), join)
            values = values if carry is None else join(carry, values)
            carry = values[-1:].clone()
        if wanted.stop < x.shape[dim] and carry is not None:
            carries[key(box, wanted.stop)] = carry
        return values.movedim(0, dim)

    return Lazy(x.evaluation, x.shape, compute, {dim})


def _prefixes(x: Tensor, join: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Along the first dimension: those of the pairs, and from them the others."""
    if len(x) < 2:
        return x
    result = x.clone()
    result[1::2] = _prefixes(join(x[:-1:2], x[1::2]), join)
    result[2::2] = join(result[1:-1:2], x[2::2])
    return result
