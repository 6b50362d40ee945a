"""Cutting an index space into boxes that each fit a budget."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.system.memory import free_gpu_bytes

Box = tuple[slice, ...]
Sizes = tuple[int, ...]

_CPU_BUDGET = 2**21  # near the cache's size: larger boxes are slower
_GPU_BUDGET = 2**28  # large enough to hide the launches
_CPU_SLAB, _GPU_SLAB = 2**18, 2**25
_SLABS_ALIVE = 32  # at most, while a formula is evaluated and compared


def budget(device: torch.device) -> int:
    """How many float64 values may be alive at once."""
    if device.type != "cuda":
        return _CPU_BUDGET
    return max(_CPU_BUDGET, min(_GPU_BUDGET, free_gpu_bytes(device) // 32))


def slab(device: torch.device) -> int:
    """How many elements of one float64 array a formula computes at once."""
    if device.type != "cuda":
        return _CPU_SLAB
    return max(_CPU_SLAB, min(_GPU_SLAB, free_gpu_bytes(device) // (8 * _SLABS_ALIVE)))


def relative(box: Box, region: Box) -> Box:
    """A box, counted from the corner of a region that holds it."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, region, strict=True))


def whole(sizes: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in sizes)


def sizes_of(box: Box) -> Sizes:
    return tuple(part.stop - part.start for part in box)


def fit(sizes: Sizes, cost: Callable[[Sizes], float], limit: int) -> Sizes:
    """Halve one dimension after another until a box costs no more than ``limit``."""
    while cost(sizes) > limit:
        halves = [(*sizes[:d], (n + 1) // 2, *sizes[d + 1 :]) for d, n in enumerate(sizes) if n > 1]
        if not halves:
            break
        costs = [cost(half) for half in halves]
        # Among near ties the outermost cut wins: it keeps rows long.
        sizes = next(half for half, c in zip(halves, costs, strict=True) if c <= 1.1 * min(costs))
    return sizes


def cut(box: Box, sizes: Sizes) -> Iterator[Box]:
    """The boxes of ``sizes`` that cover ``box``, in row-major order."""
    parts = [
        [slice(i, min(i + size, part.stop)) for i in range(part.start, part.stop, max(size, 1))]
        for part, size in zip(box, sizes, strict=True)
    ]
    return itertools.product(*parts)


def runs(shape: Sequence[int], limit: int) -> Iterator[Box]:
    """Boxes of at most ``limit`` elements that follow one another in row-major order."""
    sizes: list[int] = []
    for size in reversed(shape):
        sizes.insert(0, max(1, min(size, limit)))
        limit //= max(size, 1)
    return cut(whole(shape), tuple(sizes))


def padded(x: Tensor, held: Box, wanted: Box, load: Callable[[Tensor], Tensor], fill: Any = 0) -> Tensor:
    """The box ``wanted`` of an array that is ``x`` in the box ``held``, and ``fill`` everywhere else.

    The boxes are over the last dimensions. ``load`` converts the part of ``x`` that is read.
    """
    edges = [(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(held, wanted, strict=True)]
    shared = tuple(slice(start, max(start, stop)) for start, stop in edges)
    leading = (slice(None),) * (x.dim() - len(wanted))
    values = load(x[leading + relative(shared, held)])
    if shared == wanted:
        return values
    result = values.new_zeros((*x.shape[: -len(wanted)], *sizes_of(wanted)))
    (result.fill_(fill) if fill else result)[leading + relative(shared, wanted)] = values
    return result
