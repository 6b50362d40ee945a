"""The usual ways to say how a call can be cut: by labels, as in einsum, or by broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.records import Args
from repro.runtime.split import Axes, Box, Kernel, Labels, Tile, length, split

_TEMPORARIES = 6  # of a formula, each as large as its largest slab
_COMBINE: dict[str, Any] = {"sum": torch.add, "amax": torch.maximum, "amin": torch.minimum}


class Cut:
    """Labels for a call's tensors: ``Cut("r.", input="r.", scale="r")`` cuts the rows, and no column.

    The positional arguments are the results' labels. A dimension that is labelled "." or None is never cut,
    nor is one of size 1 that broadcasts. A result that lacks an axis is the ``combine`` of its parts,
    or if it is ``averaged`` their mean.
    """

    def __init__(
        self, *results: Labels | None, combine: Any = torch.add, averaged: Any = False, **operands: Any
    ) -> None:
        self.results, self.operands, self.combine, self.averaged = results, operands, combine, averaged

    def tensors(self, args: Args) -> list[tuple[Any, Labels]]:
        """Each labelled tensor, or its description, with its labels. A list's are given as a list."""
        found = []
        for name, labels in self.operands.items():
            pairs = (
                zip(args[name], labels, strict=True)
                if is_list(args.get(name))
                else [(args.get(name), labels)]
            )
            found += [(x, own) for x, own in pairs if hasattr(x, "shape")]
        return found

    def extents(self, args: Args) -> Tile:
        return _extents(self.tensors(args))

    def axes(self, args: Args) -> Axes:
        tensors = self.tensors(args)
        extents = _extents(tensors)

        def compute(box: Box, kernel: Kernel) -> Sequence[Any]:
            slabs = {name: _slab(x, self.operands.get(name), box, kernel) for name, x in args.items()}
            if not self.averaged:
                return kernel.run(Args(slabs), True)
            share = math.prod(map(length, box.values())) / math.prod(extents.values())
            return [part * share for part in kernel.run(Args(slabs))]

        def elements(tile: Tile) -> list[float]:
            operands = sum(_count(x, labels, tile) * x.itemsize for x, labels in tensors) / dtype.itemsize
            largest = max(_count(x, labels, tile) for x, labels in tensors)
            results = [math.prod(tile.get(axis, 1) for axis in labels or ()) for labels in self.results]
            return [operands + max(largest, *results)]

        dtype = max((x for x, _ in tensors), key=Tensor.numel).dtype
        return Axes(extents, self.results, compute, elements, dtype, self.combine)


def _slab(x: Any, labels: Any, box: Box, kernel: Kernel) -> Any:
    if is_list(x):
        return [_slab(item, labels and labels[i], box, kernel) for i, item in enumerate(x)]
    return kernel.load(sliced(x, labels or (), box)) if isinstance(x, Tensor) else x


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _extents(tensors: Sequence[tuple[Any, Labels]]) -> Tile:
    """In the order of the largest tensor's memory, so that its slabs have no gaps."""
    extents: Tile = {}
    for x, labels in sorted(tensors, key=lambda pair: -math.prod(pair[0].shape)):
        strides = x.stride() if isinstance(x, Tensor) else x.strides
        if len(labels) != len(strides):
            raise ValueError(f"{len(labels)} labels do not fit a tensor of shape {tuple(x.shape)}")
        for dim in sorted(range(len(strides)), key=lambda dim: -strides[dim]):
            if labels[dim] not in (None, ".") and extents.get(labels[dim], 1) == 1:
                extents[labels[dim]] = x.shape[dim]
    return extents


def sliced(x: Tensor, labels: Labels, box: Box) -> Tensor:
    whole = slice(None)
    return x[
        tuple(whole if n == 1 else box.get(axis, whole) for axis, n in zip(labels, x.shape, strict=False))
    ]


def _count(x: Tensor, labels: Labels, tile: Tile) -> int:
    dims = zip(labels, x.shape, x.stride(), strict=True)
    return math.prod(min(tile.get(axis, size), size) for axis, size, step in dims if step or size == 0)


def trailing(x: Any, rank: int) -> list[Hashable]:
    """The labels of a tensor that broadcasts against ``rank`` dimensions, which are numbered from 0."""
    return list(range(rank - len(getattr(x, "shape", ())), rank))


def formula(
    function: Callable[..., Tensor],
    *tensors: Tensor | None,
    over: Sequence[int] = (),
    reduce: str = "sum",
) -> Axes:
    """A function of tensors that broadcast, and its "sum", "amax" or "amin" ``over`` some dimensions."""
    given = [x for x in tensors if x is not None]
    rank = max(x.dim() for x in given)
    operands = [(x, trailing(x, rank)) for x in given]

    def compute(box: Box, kernel: Kernel) -> Sequence[Tensor]:
        values = function(
            *(x if x is None else kernel.load(sliced(x, trailing(x, rank), box)) for x in tensors)
        )
        return [getattr(values, reduce)(tuple(over), keepdim=True) if over else values]

    return Axes(
        _extents(operands),
        [[None if dim in over else dim for dim in range(rank)]],
        compute,
        lambda tile: [_TEMPORARIES * math.prod(tile.values())],
        given[0].dtype,
        _COMBINE[reduce],
    )


def reduced(
    kernel: Kernel,
    function: Callable[..., Tensor],
    *tensors: Tensor | None,
    over: Sequence[int],
    reduce: str = "sum",
) -> Tensor:
    """One whole pass of a ``formula``, for a statistic that a later pass needs."""
    return split(formula(function, *tensors, over=over, reduce=reduce), kernel)[0]
