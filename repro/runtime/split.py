"""The one splitter: it cuts a call's axes into boxes, and runs each box on slabs of the tensors.

A slab is the part of a tensor that one box reads or writes. A result that lacks an axis is summed over it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repro.records import Args, TensorSpec
from repro.records.cut import Labels
from repro.runtime import native, replays
from repro.runtime.settings import overrides

Box = dict[Hashable, slice]
Tile = dict[Hashable, int]  # the size of a box along each axis

# A cut is good if it leaves little more than half: the rest is halo, which both sides compute on.
_GOOD_CUT = 0.56
SLAB_BYTES = 2**29  # of all the slabs of one box


class Along(NamedTuple):
    """The label of a dimension that moves ``step`` places for each of an axis. The last box has the rest."""

    axis: Hashable
    step: Any  # whole for a result; an operand's may be any ratio
    size: int


@dataclass
class Kernel:
    """The function that computes on slabs, with the dtype and the memory budget of those slabs."""

    call: Callable[..., Sequence[Any]] | None = None
    dtype: torch.dtype | None = None  # that floating-point slabs are cast to
    budget: int = field(default_factory=lambda: overrides().limit // 4)  # bytes; torch wants workspace on top
    into: Sequence[Tensor | None] = ()  # where the parts of the current box may be written at once

    def load(self, slab: Tensor) -> Tensor:
        """The slab without gaps, since a view's own strides may pass the limit. A broadcast stays one."""
        stored = unexpanded(slab)
        dtype = self.dtype if self.dtype and slab.is_floating_point() else slab.dtype
        spec = TensorSpec.of(stored)
        if dtype != slab.dtype or spec.span > spec.numel + spec.numel // 8:
            dense = torch.empty_permuted(spec.shape, spec.order, dtype=dtype, device=slab.device)
            stored = move(stored, dense)
        elif spec.is_dense:  # a dimension of size 1 may still have a vast stride
            stored = stored.as_strided(spec.shape, TensorSpec.dense(spec.shape, "", spec.order).strides)
        return stored.expand(slab.shape)

    def run(self, args: Args, in_place: bool = False) -> Sequence[Any]:
        """``in_place`` says that the results are the box's parts as they are."""
        assert self.call is not None
        return self.call(args, self.into if in_place else ())


@dataclass
class Axes:
    """How one call can be cut.

    Its functions must not refer to it: such a cycle would keep the tensors until the next garbage collection.
    """

    extents: Tile  # in the order in which they are best cut
    results: Sequence[Labels | None]  # None for a result that is the same for every box
    compute: Callable[[Box, Kernel], Sequence[Any]]  # one box's part of each result
    elements: Callable[[Tile], Sequence[float]]  # sizes that must each fit the budget
    dtype: torch.dtype  # of those elements
    combine: Callable[[Tensor, Tensor], Tensor] = torch.add
    widens: bool = False  # in half precision, a sum that is cut is computed in float32
    known: Mapping[int, Tensor] = field(default_factory=dict)  # results that an earlier pass has finished
    most: Tile = field(default_factory=dict)  # the largest box along some axes, as for a launch's grid
    arrange: Callable[[Sequence[Any]], Sequence[Any]] = tuple  # views of the results that suit their labels

    def kept(self, index: int) -> list[Hashable]:
        """The axes that a result has."""
        labels = [each.axis if isinstance(each, Along) else each for each in self.results[index] or ()]
        return [axis for axis in self.extents if axis in labels]

    def tile(self, budget: float, start: Tile | None = None) -> Tile:
        """Halve axes until all ``elements`` fit, taking the first axis that cuts well or else the best.

        ``start`` gives some axes their first size, and they are then the first to be cut.
        """
        tile = (start or {}) | self.extents | (start or {})
        tile = {axis: min(size, self.most.get(axis, size)) for axis, size in tile.items()}
        while large := [index for index, size in enumerate(self.elements(tile)) if size > budget]:
            cuts = [{**tile, axis: (size + 1) // 2} for axis, size in tile.items() if size > 1]
            before, *after = (sum(self.elements(each)[index] for index in large) for each in (tile, *cuts))
            if not after or min(after) >= before:
                break  # a part that cannot be cut is over the budget by itself
            enough = max(before * _GOOD_CUT, min(after))
            tile = next(cut for cut, left in zip(cuts, after, strict=True) if left <= enough)
        return tile

    def boxes(self, tile: Tile, axes: Sequence[Hashable]) -> Iterator[Box]:
        """The last of the axes moves fastest."""
        ends = {axis: [*range(0, self.extents[axis], tile[axis]), self.extents[axis]] for axis in axes}
        pieces = [itertools.starmap(slice, itertools.pairwise(ends[axis])) for axis in axes]
        return (dict(zip(axes, chosen, strict=True)) for chosen in itertools.product(*pieces))


def per_element(factor: float) -> Callable[[Tile], Sequence[float]]:
    """For ``Axes.elements``, where a box needs so many elements of memory for each of its own."""
    return lambda tile: [factor * math.prod(tile.values())]


def place(extents: Tile, labels: Labels, box: Box) -> tuple[slice, ...]:
    """Where a box lies in a tensor."""

    def piece(label: Hashable) -> slice:
        if not isinstance(label, Along):
            return box.get(label, slice(None))
        own, (axis, step, size) = box[label.axis], label
        stop = size if own.stop == extents[axis] else own.stop * step
        return slice(min(own.start * step, size), min(stop, size))

    return tuple(map(piece, labels))


def slab_bytes() -> int:
    """The budget of an operator whose kernel needs no workspace."""
    return min(overrides().limit, SLAB_BYTES)


def length(piece: slice) -> int:
    return piece.stop - piece.start


def within(piece: slice, whole: slice) -> slice:
    """The piece, counted from the start of the whole."""
    return slice(piece.start - whole.start, piece.stop - whole.start)


def clip(tensor: Tensor, window: Sequence[slice]) -> tuple[Tensor, list[int]]:
    """The part of a window of the last dimensions that exists, and the margins that ``pad`` must add."""
    margins: list[int] = []
    for dim, piece in enumerate(window, -len(window)):
        start, stop = (min(max(end, 0), tensor.shape[dim]) for end in (piece.start, piece.stop))
        front = min(max(-piece.start, 0), length(piece))
        margins = [front, length(piece) - front - (stop - start), *margins]
        tensor = tensor.narrow(dim, start, stop - start)
    return tensor, margins


def unexpanded(x: Tensor, but_last: int = 0) -> Tensor:
    """With size 1 along each broadcast dimension, but for so many last ones."""
    return x[tuple(slice(None if step else 1) for step in x.stride()[: x.dim() - but_last])]


def move(source: Tensor, target: Tensor) -> Tensor:
    """``target.copy_(source)``. Ours copies a strided slab in less than half of torch's time."""
    if source.is_cuda and source.dtype == target.dtype and not native.refusal(source.device):
        native.copy(source.expand_as(target), target)
        return target
    return target.copy_(source)


def split(axes: Axes, kernel: Kernel | None = None, out: Sequence[Any] | None = None) -> list[Any]:
    """Compute all results, in ``out`` or in new tensors that are laid out as the parts are."""
    replays.not_again()  # a replay would keep all slabs at once
    kernel = kernel or Kernel()
    tile = axes.tile(kernel.budget / (kernel.dtype or axes.dtype).itemsize)
    streamed = [index for index, labels in enumerate(axes.results) if labels is not None]
    summed = {index: [axis for axis in tile if axis not in axes.kept(index)] for index in streamed}
    cut = any(tile[axis] < axes.extents[axis] for each in summed.values() for axis in each)
    results = list(new_results(axes, kernel) if out is None else out)
    if axes.widens and cut and axes.dtype.itemsize == 2 and axes.dtype.is_floating_point and not kernel.dtype:
        kernel.dtype, tile = torch.float32, axes.tile(kernel.budget / 4)
    views = axes.arrange(results)
    for index, values in axes.known.items():
        if views[index] is not None and views[index].numel():
            views[index].copy_(values.reshape(views[index].shape))
    streamed = [index for index in streamed if views[index] is not None]
    if not streamed or 0 in axes.extents.values():
        for index in streamed:
            views[index].zero_()  # a sum of no terms
        return results
    counts = {i: math.prod(-(-axes.extents[axis] // tile[axis]) for axis in summed[i]) for i in streamed}
    unfinished: dict[Hashable, tuple[Tensor, int]] = {}  # sums, and how many parts each has had
    for box in axes.boxes(tile, [*axes.kept(streamed[0]), *summed[streamed[0]]]):
        targets = {i: views[i][place(axes.extents, axes.results[i] or (), box)] for i in streamed}
        kernel.into = [targets.get(i) if counts.get(i) == 1 else None for i in range(len(views))]
        parts = axes.compute(box, kernel)
        for index, target in targets.items():
            part, key = parts[index], (index, *(box[axis].start for axis in axes.kept(index)))
            total, count = unfinished.pop(key, (None, 0))
            part = part if total is None else axes.combine(total, part)
            if count + 1 < counts[index]:
                half = part.is_floating_point() and part.itemsize == 2
                unfinished[key] = part.float() if half else part, count + 1
            elif part is not target:
                move(part, target)
        del parts, part, total  # before the next box's are made
    return results


def new_results(axes: Axes, kernel: Kernel) -> list[Any]:
    """A box of two places along each axis shows the dtypes and the layouts that the kernel gives."""
    pairs = {axis: min(size, 2) for axis, size in axes.extents.items()}
    tile = axes.tile(min(overrides().limit - 1, SLAB_BYTES / axes.dtype.itemsize), pairs)
    results = list(axes.compute({axis: slice(0, size) for axis, size in tile.items()}, kernel))
    for index, labels in enumerate(axes.results):
        if labels is not None and (part := results[index]) is not None:
            dims = zip(labels, part.shape, strict=True)
            shape = [each.size if isinstance(each, Along) else axes.extents.get(each, n) for each, n in dims]
            order = TensorSpec.of(part).order
            results[index] = torch.empty_permuted(shape, order, dtype=part.dtype, device=part.device)
    return results
