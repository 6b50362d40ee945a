"""Lazy arrays whose elements are read from, or written to, places that other arrays name."""

from __future__ import annotations

import bisect
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from repro.oracle import boxes
from repro.oracle.boxes import Box, sizes_of
from repro.oracle.lazy import JOINS, Lazy, apply
from repro.records import TensorSpec

_FEW = 16  # values are few if the base has so many elements for each
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # integers, by their size in bytes


def read(table: Tensor, *coordinates: Lazy) -> Lazy:
    """``table[coordinates]``, by 64-bit offsets into its memory."""
    evaluation, table = coordinates[0].evaluation, table.detach().resolve_conj().resolve_neg()
    memory = table.as_strided((TensorSpec.of(table).span,), (1,))
    memory = memory.view(BITS.get(table.itemsize, table.dtype))  # numpy reads integers without a copy

    def values(*places: Tensor) -> Tensor:
        offsets = _offsets(places, table.stride())
        return evaluation.widen(memory.take(offsets).view(table.dtype))

    return apply(values, *coordinates)


def _offsets(coordinates: Sequence[Tensor], strides: Sequence[int]) -> Tensor:
    terms = [each.long() * stride for each, stride in zip(coordinates, strides, strict=True)]
    first, *others = sorted(terms, key=Tensor.numel)  # so that only the last sums are of full size
    return sum(others, first)


def unraveled(flat: Lazy, shape: Sequence[int]) -> list[Lazy]:
    """From row-major numbers to coordinates."""
    axes = zip(TensorSpec.dense(shape, "").strides, shape, strict=True)
    return [apply(lambda flat, step, n: flat // step % n, flat, step, max(n, 1)) for step, n in axes]


def owners(counts: Lazy) -> Lazy:
    """Each element's row-major number, as often as the element says. So a mask gives its true places."""
    evaluation = counts.evaluation
    runs = list(boxes.runs(counts.shape, evaluation.slab))
    starts = [0, *itertools.accumulate(int(counts.at(run).sum()) for run in runs)]
    firsts = [0, *itertools.accumulate(math.prod(sizes_of(run)) for run in runs)]

    def parts(wanted: slice) -> Iterator[Tensor]:
        first = bisect.bisect_right(starts, wanted.start) - 1
        for at in range(first, bisect.bisect_left(starts, wanted.stop)):
            ranks = max(wanted.start, starts[at]), min(wanted.stop, starts[at + 1])
            ends = counts.at(runs[at]).reshape(-1).cumsum(0) + starts[at]
            found = torch.searchsorted(ends, torch.arange(*ranks, device=evaluation.device), right=True)
            yield found + firsts[at]

    return Lazy(evaluation, (starts[-1],), lambda box: torch.cat(list(parts(box[0]))))


def scattered(
    base: Lazy,
    places: Sequence[int | Lazy],
    values: Lazy,
    how: str | None = "sum",
    include_base: bool = True,
    given: Lazy | None = None,
) -> Lazy:
    """``base`` after ``values`` are reduced into it, or with no ``how`` written to it.

    ``places`` has, for each dimension of ``base``, the coordinates of the values, or the dimension of theirs
    that runs along it. A value that falls outside is skipped. Of several values that are written to one
    element any may be the last, so one that equals the ``given`` result wins.
    """
    entries = _Entries(places, values)

    def merged(start: Tensor, parts: Iterable[tuple[Tensor, Tensor]], wanted: Tensor | None) -> Tensor:
        total, count = torch.zeros_like(start), torch.zeros_like(start, dtype=torch.int64)
        agreeing = torch.zeros_like(count)
        for offsets, terms in parts:
            terms = terms.to(total.dtype)
            if how in (None, "sum", "mean"):
                entries.write(total, offsets, terms, how and "sum")
            else:
                own = entries.write(torch.zeros_like(total), offsets, terms, how)
                hit = entries.write(torch.zeros_like(count), offsets, torch.ones_like(offsets), "sum") > 0
                total = torch.where(hit, torch.where(count > 0, JOINS[how](total, own), own), total)
            if wanted is not None:
                entries.write(agreeing, offsets, (terms == wanted[offsets]).long(), "sum")
            entries.write(count, offsets, torch.ones_like(offsets), "sum")
        if how and include_base:
            total = JOINS[how.replace("mean", "sum")](start, total)
        if how == "mean":
            whole = not (total.is_floating_point() or total.is_complex())
            total = total.div((count + include_base).clamp(min=1), rounding_mode="floor" if whole else None)
        if wanted is not None:
            total = torch.where(agreeing > 0, wanted, total)
        return torch.where(count > 0, total, start)

    def compute(box: Box) -> Tensor:
        start, parts = base.at(box).reshape(-1), entries.inside(box)
        wanted = None if how or given is None else given.at(box).reshape(-1)
        if not few:
            return merged(start, parts, wanted).view(sizes_of(box))
        for offsets, terms in parts:  # one at most, and only the elements that it names are worked on
            named, offsets = offsets.unique(return_inverse=True)
            changed = merged(start[named], [(offsets, terms)], None if wanted is None else wanted[named])
            start = entries.write(start.clone(), named, changed, None)
        return start.view(sizes_of(box))

    few = math.prod(values.shape) <= min(base.evaluation.slab, math.prod(base.shape) // _FEW)
    indexed = [dim for dim, place in enumerate(places) if isinstance(place, Lazy) and not few]
    return Lazy(base.evaluation, base.shape, compute, indexed)


class _Entries:
    """The values of a scatter, with their places."""

    def __init__(self, places: Sequence[int | Lazy], values: Lazy) -> None:
        self._places, self._values = places, values
        own = values.evaluation.coordinates(values.shape)
        self._coordinates = [own[place] if isinstance(place, int) else place for place in places]
        self._ranges: dict[tuple[tuple[int, int], ...], list[list[int]]] = {}  # of each piece's coordinates
        self._scatters = not any(name.startswith("scatter") for name in values.evaluation.interpreter.judged)

    def inside(self, box: Box) -> Iterator[tuple[Tensor, Tensor]]:
        """Those that fall into the box: their row-major offsets in it, and their values."""
        region = list(boxes.whole(self._values.shape))
        for place, own in zip(self._places, box, strict=True):
            if isinstance(place, int):
                region[place] = slice(own.start, max(min(own.stop, region[place].stop), own.start))
        for piece in self._values.pieces(tuple(region)):
            key = tuple((each.start, each.stop) for each in piece)
            if key not in self._ranges:
                self._ranges[key] = [[int(x.amin()), int(x.amax())] for x in self._coordinates_of(piece)]
            ranges = list(zip(self._ranges[key], box, strict=True))
            if any(high < own.start or low >= own.stop for (low, high), own in ranges):
                continue
            local = [x - own.start for x, own in zip(self._coordinates_of(piece), box, strict=True)]
            offsets = _offsets(local, TensorSpec.dense(sizes_of(box), "").strides).expand(sizes_of(piece))
            values = self._values.at(piece)
            if any(low < own.start or high >= own.stop for (low, high), own in ranges):
                within = [(x >= 0) & (x < size) for x, size in zip(local, sizes_of(box), strict=True)]
                chosen = torch.stack(torch.broadcast_tensors(offsets >= 0, *within)).all(0)
                offsets, values = offsets[chosen], values[chosen]
            yield offsets.reshape(-1), values.reshape(-1)

    def _coordinates_of(self, piece: Box) -> list[Tensor]:
        return [each.broadcast_to(piece) for each in self._coordinates]

    def write(self, target: Tensor, offsets: Tensor, values: Tensor, how: str | None) -> Tensor:
        """By torch's scatter kernels, or by its index kernels if those are being judged."""
        kind = "scatter" if self._scatters else "index"
        if how in (None, "sum"):
            name = f"{kind}_add_" if how else "scatter_" if self._scatters else "index_copy_"
            return getattr(target, name)(0, offsets, values)  # type: ignore[no-any-return]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # index_reduce says that it is in beta
            return getattr(target, f"{kind}_reduce_")(0, offsets, values, how, include_self=False)  # type: ignore[no-any-return]
