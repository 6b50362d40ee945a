"""Cutting a call for torch's own kernel: by samples and channels, and by whole periods with a halo.

A channels-last tensor is best cut along its depth or height, since such a slab has no gaps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.ops.spatial.windows import Period, Windows
from repro.records import Args, TensorSpec
from repro.runtime.rules import GRID
from repro.runtime.split import Along, Axes, Box, Kernel, Tile, length, place, slab_bytes, within

Run = Callable[[Args, Kernel, bool], Sequence[Any]]


def slabs(
    args: Args, windows: Sequence[Windows], results: int, run: Run, longest: float, keep_planes: bool
) -> Axes:
    """No slab has more than ``longest`` inputs or outputs along a dimension, where it can be cut.

    With ``keep_planes``, the planes are cut into strips before any are left out of a slab.
    """
    backward = "grad_output" in args
    source = args.grad_output if backward else args.input
    lead = source.dim() - len(windows)
    sides = [(size, size) for size in source.shape[:lead]] + [(w.inputs, w.outputs) for w in windows]
    periods = [Period(1, 1)] * lead + [w.period() or Period(w.inputs, w.outputs) for w in windows]
    dims = range(source.dim())
    # The gradient of a sum has no layout, so the forward call's input goes first.
    order = TensorSpec.of(args.get("input", source)).order
    order = sorted(order, key=lambda dim: dim != lead) if keep_planes else order
    extents: Tile = {dim: max(sides[dim][0] // periods[dim].inputs, 1) for dim in order}
    labels = [[Along(dim, periods[dim][side], sides[dim][side]) for dim in dims] for side in (0, 1)]
    whole = [size for size, _ in sides[lead:]]

    def with_halo(box: Box, side: int) -> tuple[slice, ...]:
        """Whole periods are left out at both ends, so a slab keeps any remainder."""
        pieces = []
        for dim, period in enumerate(periods):
            before = max(box[dim].start - period.halo, 0)
            after = max(extents[dim] - box[dim].stop - period.halo, 0)
            pieces.append(slice(before * period[side], sides[dim][side] - after * period[side]))
        return tuple(pieces)

    def compute(box: Box, kernel: Kernel) -> Sequence[Any]:
        inputs, outputs = with_halo(box, 0), with_halo(box, 1)
        places = {"input": inputs, "grad_output": outputs, "indices": outputs}
        slab = args.but(**{name: kernel.load(args[name][at]) for name, at in places.items() if name in args})
        for name, pieces in (("input_size", inputs), ("output_size", outputs[lead:])):
            if name in args:
                slab[name] = [length(piece) for piece in pieces]
        shape, starts = [length(piece) for piece in inputs[lead:]], [piece.start for piece in inputs[lead:]]
        made, wanted = inputs if backward else outputs, place(extents, labels[not backward], box)
        if "indices" in args:
            shifts = [-start for start in starts]
            slab["indices"] = _reindexed(slab.indices, whole, shape, shifts, made != wanted)
        parts = list(run(slab, kernel, made == wanted))
        if made != wanted:
            parts = [part[tuple(map(within, wanted, made))] for part in parts]
        if shape[1:] == whole[1:]:  # the usual cut, in one pass over the indices
            shift = starts[0] * math.prod(whole[1:])
            return [parts[0], *(x.add_(shift) if shift else x for x in parts[1:])]
        return [parts[0], *(_reindexed(indices, shape, whole, starts, False) for indices in parts[1:])]

    def elements(tile: Tile) -> list[float]:
        box: Box = {dim: slice(at := (extents[dim] - tile[dim]) // 2, at + tile[dim]) for dim in dims}
        inputs, outputs = ([length(piece) for piece in with_halo(box, side)] for side in (0, 1))
        indexed = results == 2 or "indices" in args
        total = math.prod(inputs) + math.prod(outputs) * (1 + indexed * 8 / source.itemsize)
        return [total, max(*inputs[lead:], *outputs[lead:]) / longest * slab_bytes() / source.itemsize]

    most: Tile = dict.fromkeys(range(lead), GRID)
    return Axes(extents, [labels[not backward]] * results, compute, elements, source.dtype, most=most)


def _reindexed(
    indices: Tensor, old: Sequence[int], new: Sequence[int], shifts: Sequence[int], has_halo: bool
) -> Tensor:
    """From flat indices in one shape to those in another. One that falls outside moves to the halo's edge."""
    if old == new:
        return indices
    if old[1:] == new[1:]:
        moved = indices + shifts[0] * math.prod(new[1:])
        return moved.clamp_(0, math.prod(new) - 1) if has_halo else moved
    moved = torch.zeros_like(indices)
    for dim, shift in enumerate(shifts):
        along = (indices // math.prod(old[dim + 1 :])).remainder_(old[dim]).add_(shift)
        moved.add_(along.clamp_(0, new[dim] - 1), alpha=math.prod(new[dim + 1 :]))
    return moved
