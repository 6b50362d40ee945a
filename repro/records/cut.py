"""Along which axes a call can be cut, said by labels as in einsum."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any

from repro.records.arguments import Args

Labels = Sequence[Hashable]  # for each dimension of a tensor: its axis, or None if it is never cut


class Cut:
    """Labels for a call's tensors: ``Cut("r.", input="r.", scale="r")`` cuts the rows, and no column.

    The positional arguments are the results' labels. A dimension that is labelled "." or None is never cut,
    nor is one of size 1 that broadcasts. A result that lacks an axis is the ``combine`` of its parts,
    or if it is ``averaged`` their mean.
    """

    def __init__(
        self, *results: Labels | None, combine: Any = operator.add, averaged: Any = False, **operands: Any
    ) -> None:
        self.results, self.operands, self.combine, self.averaged = results, operands, combine, averaged

    def tensors(self, args: Args) -> list[tuple[Any, Labels]]:
        """Each labelled tensor, or its description, with its labels. A list's are given as a list."""
        found = []
        for name, labels in self.operands.items():
            value = args.get(name)
            pairs = zip(value, labels, strict=True) if isinstance(value, list | tuple) else [(value, labels)]
            found += [(x, own) for x, own in pairs if hasattr(x, "shape")]
        return found

    def extents(self, args: Args) -> dict[Hashable, int]:
        """Of each axis, in the order of the largest tensor's memory, so that its slabs have no gaps."""
        extents: dict[Hashable, int] = {}
        for x, labels in sorted(self.tensors(args), key=lambda pair: -math.prod(pair[0].shape)):
            strides = x.strides if hasattr(x, "strides") else x.stride()
            if len(labels) != len(strides):
                raise ValueError(f"{len(labels)} labels do not fit a tensor of shape {tuple(x.shape)}")
            for dim in sorted(range(len(strides)), key=lambda dim: -strides[dim]):
                if labels[dim] not in (None, ".") and extents.get(labels[dim], 1) == 1:
                    extents[labels[dim]] = x.shape[dim]
        return extents

    def result_elements(self, args: Args) -> int:
        """Of the largest result."""
        extents = self.extents(args)
        sizes = (math.prod(extents.get(axis, 1) for axis in each or ()) for each in self.results)
        return max(sizes, default=0)


def trailing(x: Any, rank: int) -> list[Hashable]:
    """The labels of a tensor that broadcasts against ``rank`` dimensions, which are numbered from 0."""
    return list(range(rank - len(getattr(x, "shape", ())), rank))


def all_but(dims: Sequence[int], rank: int) -> list[Hashable]:
    """The labels of a tensor that is cut along all other dimensions."""
    kept = [dim % max(rank, 1) for dim in dims]
    return [None if dim in kept else dim for dim in range(rank)]
