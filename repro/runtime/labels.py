"""The usual ways to say how a call can be split: by the labels of a ``Cut``, or by broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from repro.records import Args, Call, Cut
from repro.records.cut import Labels
from repro.runtime.split import Axes, Box, Kernel, Tile, length, place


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
    """The slab of a box. A dimension of size 1 broadcasts, so it is not cut."""
    return x[place({}, [None if n == 1 else axis for axis, n in zip(labels, x.shape, strict=False)], box)]


def _count(x: Tensor, labels: Labels, tile: Tile) -> int:
    dims = zip(labels, x.shape, x.stride(), strict=True)
    return math.prod(min(tile.get(axis, size), size) for axis, size, step in dims if step or size == 0)
