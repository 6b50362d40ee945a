"""The usual ways to say how a call can be split: by the labels of a ``Cut``, or by broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from repro.records import Args, Call, Cut
from repro.records.cut import Labels, trailing
from repro.runtime.split import Axes, Box, Kernel, Tile, length, split

_TEMPORARIES = 6  # of a formula, each as large as its largest slab
_COMBINE: dict[str, Any] = {"sum": torch.add, "amax": torch.maximum, "amin": torch.minimum}


def labelled(cut_of: Callable[[Call], Cut | None], **fields: Any) -> Callable[[Call], Axes | None]:
    """For ``Splitter.axes``."""
    return lambda call: axes_of(cut, call.args, **fields) if (cut := cut_of(call)) else None


def axes_of(cut: Cut, args: Args, **fields: Any) -> Axes:
    """``fields`` replace those of the ``Axes``."""
    tensors, extents = cut.tensors(args), cut.extents(args)

    def compute(box: Box, kernel: Kernel) -> Sequence[Any]:
        slabs = {name: _slab(x, cut.operands.get(name), box, kernel) for name, x in args.items()}
        if not cut.averaged:
            return kernel.run(Args(slabs), True)
        share = math.prod(map(length, box.values())) / math.prod(extents.values())
        return [part * share for part in kernel.run(Args(slabs))]

    def elements(tile: Tile) -> list[float]:
        operands = sum(_count(x, labels, tile) * x.itemsize for x, labels in tensors) / dtype.itemsize
        largest = max(_count(x, labels, tile) for x, labels in tensors)
        results = [math.prod(tile.get(axis, 1) for axis in labels or ()) for labels in cut.results]
        return [operands + max(largest, *results)]

    dtype = max((x for x, _ in tensors), key=Tensor.numel).dtype
    return replace(Axes(extents, cut.results, compute, elements, dtype, cut.combine), **fields)


def _slab(x: Any, labels: Any, box: Box, kernel: Kernel) -> Any:
    if isinstance(x, list | tuple):
        return [_slab(item, labels and labels[i], box, kernel) for i, item in enumerate(x)]
    return kernel.load(sliced(x, labels or (), box)) if isinstance(x, Tensor) else x


def sliced(x: Tensor, labels: Labels, box: Box) -> Tensor:
    whole = slice(None)
    return x[
        tuple(whole if n == 1 else box.get(axis, whole) for axis, n in zip(labels, x.shape, strict=False))
    ]


def _count(x: Tensor, labels: Labels, tile: Tile) -> int:
    dims = zip(labels, x.shape, x.stride(), strict=True)
    return math.prod(min(tile.get(axis, size), size) for axis, size, step in dims if step or size == 0)


def formula(
    function: Callable[..., Tensor],
    *tensors: Tensor | None,
    over: Sequence[int] = (),
    reduce: str = "sum",
) -> Axes:
    """A function of tensors that broadcast, and its "sum", "amax" or "amin" ``over`` some dimensions."""
    given = [x for x in tensors if x is not None]
    rank = max(x.dim() for x in given)
    whole = Cut(operands=[trailing(x, rank) for x in given])

    def compute(box: Box, kernel: Kernel) -> Sequence[Tensor]:
        values = function(
            *(x if x is None else kernel.load(sliced(x, trailing(x, rank), box)) for x in tensors)
        )
        return [getattr(values, reduce)(tuple(over), keepdim=True) if over else values]

    return Axes(
        whole.extents(Args(operands=given)),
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
