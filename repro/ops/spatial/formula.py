"""The same calls in plain arithmetic, one dimension after another. Any window can be cut, however long."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.ops.spatial.windows import Links, Windows
from repro.records import Args, TensorSpec
from repro.runtime.split import Axes, Box, Kernel, Tile, length

_TEMPORARIES = 8  # each as large as a slab
_INDEX_TEMPORARIES = 48  # and each as long as one dimension of a slab
_SHORT = 64  # a longer window is read in parts
_NONE = torch.iinfo(torch.int64).max


class Formula:
    """Two results are the maxima and their indices. One is a weighted sum, or the gradient of either."""

    def __init__(self, args: Args, windows: Sequence[Windows], results: int) -> None:
        self._args, self._maxima, self._backward = args, results == 2, "grad_output" in args
        self._source = source = args.grad_output if self._backward else args.input
        lead = source.dim() - len(windows)
        self._windows = dict(enumerate(windows, lead))
        self._shape = [*source.shape[:lead], *(w.inputs if self._backward else w.outputs for w in windows)]
        self._ratios = [size / made for size, made in zip(source.shape, self._shape, strict=True)]
        middles = [slice(size // 2, size // 2 + 1) for size in self._shape]
        self._widths = [length(self._read(dim, middle)) for dim, middle in enumerate(middles)]

    def axes(self) -> Axes:
        extents: Tile = {dim: self._shape[dim] for dim in TensorSpec.of(self._source).order}
        results = [range(len(extents))] * (1 + self._maxima)
        return Axes(extents, results, self._compute, self._elements, self._source.dtype)

    def _read(self, dim: int, piece: slice) -> slice:
        """The part of the source that this part of the result is made from."""
        if dim not in self._windows:
            return piece
        windows = self._windows[dim]
        return windows.outputs_of(piece) if self._backward else windows.inputs_of(piece)

    def _elements(self, tile: Tile) -> list[float]:
        read = {dim: (n - 1) * self._ratios[dim] + min(self._widths[dim], _SHORT) for dim, n in tile.items()}  # type: ignore[call-overload]
        return self._working_set({dim: max(n, read[dim]) for dim, n in tile.items()})

    def _working_set(self, sizes: dict[Any, Any]) -> list[float]:
        longest = max(sizes[dim] for dim in self._windows)
        return [_TEMPORARIES * math.prod(sizes.values()) + _INDEX_TEMPORARIES * longest]

    def _parts(self, box: Box, kernel: Kernel) -> Iterator[Box]:
        read = {dim: self._read(dim, box[dim]) for dim in range(len(box))}
        lead = {dim: length(piece) for dim, piece in read.items() if dim not in self._windows}
        extents: Tile = {dim: length(read[dim]) for dim in self._windows}
        parts = Axes(extents, (), self._compute, lambda tile: self._working_set(lead | tile), torch.float64)
        least = self._elements({dim: length(piece) for dim, piece in box.items()})[0]
        for part in parts.boxes(parts.tile(2 * max(kernel.budget / 8, least)), list(extents)):
            starts = {dim: read[dim].start for dim in self._windows}
            yield read | {d: slice(at + part[d].start, at + part[d].stop) for d, at in starts.items()}  # type: ignore[misc]

    def _links(self, windows: Windows, made: slice, read: slice, device: torch.device) -> Links:
        """With the result's places first, and then the source's."""
        if not self._backward:
            return windows.links(made, read, device)
        outputs, inputs, weights = windows.links(read, made, device)
        return Links(inputs, outputs, weights)

    def _compute(self, box: Box, kernel: Kernel) -> Sequence[Tensor]:
        step = self._largest if self._maxima else self._scattered if "indices" in self._args else self._summed
        reads = self._parts(box, kernel)
        parts = (step(kernel.load(self._source[tuple(read.values())]), box, read, kernel) for read in reads)
        if not self._maxima:
            return [functools.reduce(torch.add, parts)]
        ranks = functools.reduce(_larger, parts)[1]
        indices, lead = torch.where(ranks < 0, -1 - ranks, ranks), min(self._windows)
        # The values are read again by their indices, since a maximum does not say which zero it was.
        leading = [torch.arange(box[dim].start, box[dim].stop, device=ranks.device) for dim in range(lead)]
        places = [_along(each, dim, ranks) for dim, each in enumerate(leading)]
        sizes = self._source.shape[lead:]
        places += [indices // math.prod(sizes[at + 1 :]) % size for at, size in enumerate(sizes)]
        return self._source[tuple(places)], indices

    def _summed(self, x: Tensor, box: Box, part: Box, _: Kernel) -> Any:
        empty = 0.0 if self._backward else -0.0  # a sum that starts at -0.0 keeps the sign of a single zero
        for dim, windows in self._windows.items():
            x = _weighted(x, dim, box[dim], self._links(windows, box[dim], part[dim], x.device), empty)
        return x

    def _largest(self, x: Tensor, box: Box, part: Box, _: Kernel) -> Any:
        """Of equal values the lowest rank wins: the first, or the last NaN, as in torch."""
        flat: Any = 0
        for dim, windows in self._windows.items():
            places = torch.arange(part[dim].start, part[dim].stop, device=x.device)
            flat = flat * windows.inputs + _along(places, dim, x)
        ranks = torch.where(x.isnan(), -1 - flat, flat)
        x = x if x.is_floating_point() else x.double()
        for dim, windows in self._windows.items():
            made, read, _weights = self._links(windows, box[dim], part[dim], x.device)
            values, ranks = x.index_select(dim, read), ranks.index_select(dim, read)
            shape, places = _resized(x, dim, box[dim]), _along(made, dim, x).expand(values.shape)
            x = x.new_full(shape, -math.inf).scatter_reduce_(dim, places, values, "amax")
            ranks = torch.where((values == x.index_select(dim, made)) | values.isnan(), ranks, _NONE)
            ranks = ranks.new_full(shape, _NONE).scatter_reduce_(dim, places, ranks, "amin")
        return x, ranks

    def _scattered(self, grad: Tensor, box: Box, part: Box, kernel: Kernel) -> Any:
        """Each gradient goes to the input that its index names."""
        indices, lead = kernel.load(self._args.indices[tuple(part.values())]), min(self._windows)
        flat: Any = 0
        step = math.prod(windows.inputs for windows in self._windows.values())
        for dim, windows in self._windows.items():
            step //= windows.inputs
            places = indices // step % windows.inputs - box[dim].start
            grad = torch.where((places >= 0) & (places < length(box[dim])), grad, 0)
            flat = flat * length(box[dim]) + places.clamp(0, length(box[dim]) - 1)
        sums = grad.new_zeros([length(box[dim]) for dim in range(grad.dim())])
        sums.flatten(lead).scatter_add_(lead, flat.flatten(lead), grad.flatten(lead))
        return sums


def _weighted(x: Tensor, dim: int, piece: slice, links: Links, empty: float) -> Tensor:
    made, read, weights = links
    terms = x.index_select(dim, read)
    if weights is not None:
        terms = terms * _along(weights.to(x.dtype), dim, x)
    return x.new_full(_resized(x, dim, piece), empty).index_add_(dim, made, terms)


def _larger(a: Sequence[Tensor], b: Sequence[Tensor]) -> Sequence[Tensor]:
    values = torch.maximum(a[0], b[0])
    ranks = [torch.where((x == values) | x.isnan(), own, _NONE) for x, own in (a, b)]
    return values, torch.minimum(*ranks)


def _along(values: Tensor, dim: int, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1 - dim))


def _resized(x: Tensor, dim: int, piece: slice) -> list[int]:
    return [*x.shape[:dim], length(piece), *x.shape[dim + 1 :]]
