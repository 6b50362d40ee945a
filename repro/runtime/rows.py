"""Splits for formulas of tensors that broadcast. Softmax and the norms first reduce rows to statistics."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repro.records import Args, Cut
from repro.records.cut import all_but, trailing
from repro.runtime.labels import sliced
from repro.runtime.split import Axes, Box, Kernel, per_element, split

_TEMPORARIES = 6  # of a formula, each as large as its largest slab
_LONGEST_ROW = 2**16  # that is read in one piece

Tensors = Sequence[Tensor | None]


def _slabs(tensors: Tensors, box: Box, kernel: Kernel, rank: int) -> list[Any]:
    return [x if x is None else kernel.load(sliced(x, trailing(x, rank), box)) for x in tensors]


def formula(
    function: Callable[..., Tensor], tensors: Tensors, over: Sequence[int] = (), how: str = "sum"
) -> Axes:
    """A function of tensors that broadcast, and its "sum" or "amax" ``over`` some dimensions."""
    given = [x for x in tensors if x is not None]
    rank = max(x.dim() for x in given)
    extents = Cut(operands=[trailing(x, rank) for x in given]).extents(Args(operands=given))

    def compute(box: Box, kernel: Kernel) -> Sequence[Tensor]:
        values = function(*_slabs(tensors, box, kernel, rank))
        return [getattr(values, how)(tuple(over), keepdim=True) if over else values]

    combine: Any = torch.maximum if how == "amax" else torch.add
    return Axes(extents, [all_but(over, rank)], compute, per_element(_TEMPORARIES), given[0].dtype, combine)


class Reduce(NamedTuple):
    """A function of the tensors and the earlier statistics, and its "sum", "mean" or "amax" over a row."""

    how: str
    function: Callable[..., Tensor]


# The mean of the first tensor. It is measured from each row's first value, so a constant row's is exact.
CENTRE = Reduce("mean", lambda x, *rest: x - rest[-1])


class Result(NamedTuple):
    """A function of the tensors and all statistics, summed ``over`` some dimensions.

    One that is ``per_row`` is a function of tensors that are the same along a row.
    """

    function: Callable[..., Tensor]
    over: Sequence[int] = ()
    per_row: bool = False


def rows(
    kernel: Kernel, tensors: Tensors, row: Sequence[int], steps: Sequence[Reduce], results: Sequence[Result]
) -> Axes:
    """The tensors broadcast against the first, and ``row`` lists the dimensions that make a row.

    Each step gives a statistic. A long row gets one pass over the tensors for each, and can be cut anywhere.
    """
    values: list[Any] = list(tensors)
    shape, rank = values[0].shape, values[0].dim()
    count = math.prod(shape[dim] for dim in row)
    is_long = count > min(_LONGEST_ROW, kernel.budget // 64)
    first = tuple(slice(1 if dim in row else None) for dim in range(rank))
    for step in steps if is_long else ():
        origin = [kernel.load(values[0][first])] if step is CENTRE else []
        how = "sum" if step.how == "mean" else step.how
        (total,) = split(formula(step.function, [*values, *origin], row, how), kernel)
        values.append(sum(origin, total / count if step.how == "mean" else total))

    def compute(box: Box, kernel: Kernel) -> Sequence[Any]:
        slabs = _slabs(values, box, kernel, rank)
        for step in () if is_long else steps:
            origin = [slabs[0][first]] if step is CENTRE else []
            terms = step.function(*slabs, *origin)
            slabs.append(sum(origin, getattr(terms, step.how)(tuple(row), keepdim=True)))
        parts = [(None if is_long and each.per_row else each.function(*slabs), each.over) for each in results]
        return [x.sum(tuple(over), keepdim=True) if over and x is not None else x for x, over in parts]

    labels = [all_but(row if each.per_row else each.over, rank) for each in results]

    def arrange(found: Sequence[Any]) -> Sequence[Any]:
        shapes = [[1 if dim is None else shape[dim] for dim in each] for each in labels]
        pairs = zip(found, shapes, strict=False)
        return [None if x is None or not x.numel() else x.view(own) for x, own in pairs]

    def is_per_row(x: Tensor | None) -> bool:
        return x is not None and all(x.shape[dim - rank] <= 1 for dim in row if dim >= rank - x.dim())

    axes = replace(formula(lambda x, *_: x, values), results=labels, compute=compute, arrange=arrange)
    if is_long:  # the results that have one value for each row are known by now
        small = [kernel.load(x) if is_per_row(x) else x for x in values]
        axes.known = {index: each.function(*small) for index, each in enumerate(results) if each.per_row}
        axes.results = [None if index in axes.known else each for index, each in enumerate(labels)]
    else:
        axes.extents = {dim: size for dim, size in axes.extents.items() if dim not in row}
        axes.elements = per_element(count * _TEMPORARIES)
    return axes
