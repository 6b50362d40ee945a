"""Cutting a call's loops into boxes whose tensors each stay under a size."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

import torch

from repro.ops.settings import overrides

Box = tuple[slice, ...]

# A cut is good if it leaves little more than half: the rest is halo, which both sides compute on.
_GOOD_CUT = 0.56


def slab_bytes() -> int:
    """Well under the limit, since torch's kernels want a few slabs of workspace on top."""
    return overrides().limit // 4


def choose_tile(extents: Sequence[int], sizes: Callable[[list[int]], Sequence[int]]) -> list[int]:
    """Halve axes until all ``sizes(tile)`` fit, taking the first axis that cuts well or else the best."""
    tile, budget = list(extents), slab_bytes()
    while large := [index for index, size in enumerate(sizes(tile)) if size > budget]:
        cuts = [[*tile[:axis], (tile[axis] + 1) // 2, *tile[axis + 1 :]] for axis in range(len(tile))]
        before, *after = (sum(sizes(each)[index] for index in large) for each in (tile, *cuts))
        if min(after) >= before:
            break  # one element of each is over a test's tiny limit
        enough = max(before * _GOOD_CUT, min(after))
        tile = next(cut for cut, left in zip(cuts, after, strict=True) if left <= enough)
    return tile


def plan(
    extents: Sequence[int],
    summed: Collection[int],
    elements: Callable[[list[int]], Sequence[int]],
    dtype: torch.dtype,
) -> tuple[list[int], torch.dtype]:
    """The tile, and the dtype to compute in: a sum that is cut keeps its parts in float32 or better."""

    def tile_for(dtype: torch.dtype) -> list[int]:
        return choose_tile(extents, lambda tile: [count * dtype.itemsize for count in elements(tile)])

    tile = tile_for(dtype)
    if dtype in (torch.float16, torch.bfloat16) and any(tile[axis] < extents[axis] for axis in summed):
        return tile_for(torch.float32), torch.float32
    return tile, dtype


def boxes(extents: Sequence[int], tile: Sequence[int], summed: Collection[int]) -> Iterator[list[Box]]:
    """For each slab of the result, the boxes whose sum it is."""
    pieces = [
        [slice(start, min(start + step, extent)) for start in range(0, extent, step)]
        for extent, step in zip(extents, tile, strict=True)
    ]
    kept = [axis for axis in range(len(extents)) if axis not in summed]
    for chosen in itertools.product(*(pieces[axis] for axis in kept)):
        fixed = {axis: [piece] for axis, piece in zip(kept, chosen, strict=True)}
        yield list(itertools.product(*(fixed.get(axis, pieces[axis]) for axis in range(len(extents)))))


def store_sum(out: torch.Tensor, parts: Iterator[torch.Tensor], bias: torch.Tensor | None) -> None:
    """Add up in the parts' own dtype, and round once."""
    total = next(parts)
    for part in parts:
        total += part
    if bias is None:
        out.copy_(total)
    else:
        torch.add(total, bias, out=out)
