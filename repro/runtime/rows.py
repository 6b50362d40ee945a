"""Formulas that first reduce each row to a few statistics, as softmax and the norms do."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from repro.runtime import labels
from repro.runtime.split import Axes, Box, Kernel

_LONGEST_ROW = 2**16  # that is read in one piece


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
    kernel: Kernel,
    tensors: Sequence[Tensor | None],
    row: Sequence[int],
    statistics: Sequence[Reduce],
    results: Sequence[Result],
) -> Axes:
    """The tensors broadcast against the first, and ``row`` lists the dimensions that make a row.

    A long row gets one pass over the tensors for each statistic, and can then be cut anywhere.
    """
    shape = tensors[0].shape  # type: ignore[union-attr]
    count, values = math.prod(shape[dim] for dim in row), list(tensors)
    is_long = count > min(_LONGEST_ROW, kernel.budget // 64)
    first = tuple(slice(1 if dim in row else None) for dim in range(len(shape)))
    for each in statistics if is_long else ():
        origin = [kernel.load(values[0][first])] if each is CENTRE else []  # type: ignore[index]
        total = labels.reduced(
            kernel, each.function, *values, *origin, over=row, reduce=each.how.replace("mean", "sum")
        )
        values.append(sum(origin, total / count if each.how == "mean" else total))
    axes = labels.formula(lambda x, *_: x, *values)
    if not is_long:
        axes.extents = {dim: size for dim, size in axes.extents.items() if dim not in row}
        per_row = axes.elements
        axes.elements = lambda tile: [count * each for each in per_row(tile)]

    def compute(box: Box, kernel: Kernel) -> Sequence[Any]:
        slabs = [
            x if x is None else kernel.load(labels.sliced(x, labels.trailing(x, len(shape)), box))
            for x in values
        ]
        for each in () if is_long else statistics:
            origin = [slabs[0][first]] if each is CENTRE else []  # type: ignore[index]
            slabs.append(
                sum(origin, getattr(each.function(*slabs, *origin), each.how)(tuple(row), keepdim=True))
            )
        parts = [(None if is_long and each.per_row else each.function(*slabs), each.over) for each in results]
        return [x.sum(tuple(over), keepdim=True) if over and x is not None else x for x, over in parts]

    def kept(result: Result) -> Any:
        gone = row if result.per_row else result.over
        return (
            None
            if is_long and result.per_row
            else [None if dim in gone else dim for dim in range(len(shape))]
        )

    def arrange(found: Sequence[Any]) -> Sequence[Any]:
        shapes = [
            [1 if dim in (row if each.per_row else each.over) else n for dim, n in enumerate(shape)]
            for each in results
        ]
        views = [
            x if x is None or not x.numel() else x.view(own) for x, own in zip(found, shapes, strict=False)
        ]
        return [x if x is not None and x.numel() else None for x in views]

    axes.results, axes.compute, axes.arrange = [kept(each) for each in results], compute, arrange
    if is_long:
        small = [
            x
            if x is None or any(x.shape[d - len(shape)] > 1 for d in row if d - len(shape) >= -x.dim())
            else kernel.load(x)
            for x in values
        ]
        axes.known = {index: each.function(*small) for index, each in enumerate(results) if each.per_row}
    return axes
