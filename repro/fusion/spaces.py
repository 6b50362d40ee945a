"""Index arithmetic: the box that a kernel loops over, and addresses that are affine in its axes.

A view, a ``cat`` or a padding may make an address that is not affine. Then the box is cut, or an axis is
factored, until it is. So no kernel needs more than strides.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple


class Affine(NamedTuple):
    """``offset + sum(step * index)`` over the axes of a space. An axis of size 1 has the step 0."""

    offset: int
    steps: tuple[int, ...]

    def bounds(self, sizes: Sequence[int]) -> tuple[int, int]:
        reaches = [step * (size - 1) for step, size in zip(self.steps, sizes, strict=True)]
        return self.offset + sum(r for r in reaches if r < 0), self.offset + sum(r for r in reaches if r > 0)

    def count(self, sizes: Sequence[int]) -> int:
        """Of the elements that it addresses, if its axes do not overlap."""
        return math.prod(size for size, step in zip(sizes, self.steps, strict=True) if step)

    @property
    def longest_step(self) -> int:
        """The axis that has it."""
        return max(range(len(self.steps)), key=lambda axis: abs(self.steps[axis]))


def combined(coordinates: Sequence[Affine], strides: Sequence[int], offset: int, rank: int) -> Affine:
    steps = [0] * rank
    for coordinate, stride in zip(coordinates, strides, strict=True):
        offset += coordinate.offset * stride
        for axis, step in enumerate(coordinate.steps):
            steps[axis] += step * stride
    return Affine(offset, tuple(steps))


class Space(NamedTuple):
    sizes: tuple[int, ...]
    addresses: tuple[Affine, ...]  # of what the kernel computes

    @classmethod
    def over(cls, sizes: Sequence[int], *strides: Sequence[int]) -> Space:
        axes = [axis for axis, size in enumerate(sizes) if size > 1]
        addresses = (Affine(0, tuple(each[axis] for axis in axes)) for each in strides)
        return cls(tuple(sizes[axis] for axis in axes), tuple(addresses))

    def with_axis(self, size: int) -> Space:
        return Space((*self.sizes, size), tuple(Affine(x.offset, (*x.steps, 0)) for x in self.addresses))

    def replacing(self, axis: int, start: int, parts: Sequence[tuple[int, int]]) -> Space:
        """From index ``start`` on, an axis becomes these: each a size, and a step in the old axis."""
        parts = [(size, step) for size, step in parts if size > 1]

        def moved(x: Affine) -> Affine:
            own = (x.steps[axis] * step for _, step in parts)
            return Affine(x.offset + start * x.steps[axis], (*x.steps[:axis], *own, *x.steps[axis + 1 :]))

        sizes = (*self.sizes[:axis], *(size for size, _ in parts), *self.sizes[axis + 1 :])
        return Space(sizes, tuple(map(moved, self.addresses)))


class Split(Exception):
    """An axis must be cut before index ``at`` or, with ``factors``, become two with ``at`` inner indices."""

    def __init__(self, axis: int, at: int, factors: bool = False) -> None:
        self.axis, self.at, self.factors = axis, at, factors

    def of(self, space: Space) -> list[Space]:
        axis, at, size = self.axis, self.at, space.sizes[self.axis]
        if self.factors:
            return [space.replacing(axis, 0, [(size // at, at), (at, 1)])]
        return [space.replacing(axis, 0, [(at, 1)]), space.replacing(axis, at, [(size - at, 1)])]


def cut_within(coordinate: Affine, sizes: Sequence[int], begin: int, end: int) -> Split:
    """Cuts off those first indices of the longest step for which the coordinate stays in a range."""
    axis, (low, high) = coordinate.longest_step, coordinate.bounds(sizes)
    step = coordinate.steps[axis]
    excess = high - (end - 1) if step > 0 else begin - low
    outside = -(-excess // abs(step))
    return Split(axis, min(max(sizes[axis] - outside, 1), sizes[axis] - 1))


def coordinates(
    address: Affine, sizes: Sequence[int], shape: Sequence[int], strides: Sequence[int]
) -> list[Affine]:
    """The index along each dimension of a dense tensor. Raises ``Split`` where one would wrap around."""
    found = [Affine(0, (0,) * len(sizes))] * len(shape)
    dims = sorted((dim for dim, size in enumerate(shape) if size > 1), key=strides.__getitem__, reverse=True)
    offset, steps = address
    for dim in dims:
        stride = strides[dim]
        own = tuple(step // stride if step >= 0 else -(-step // stride) for step in steps)
        found[dim] = Affine(offset // stride, own)
        offset, steps = offset % stride, tuple(step - x * stride for step, x in zip(steps, own, strict=True))
    for dim in reversed(dims):
        low, high = found[dim].bounds(sizes)
        if low < 0 or high >= shape[dim]:
            split = cut_within(found[dim], sizes, 0, shape[dim])
            size, period = sizes[split.axis], split.at
            if period > 1 and period * abs(found[dim].steps[split.axis]) == shape[dim]:
                raise (
                    Split(split.axis, size - size % period)
                    if size % period
                    else Split(split.axis, period, True)
                )
            # A new one, since `split` would make a cycle with this frame and keep the model's tensors alive.
            raise Split(split.axis, period)
    return found
