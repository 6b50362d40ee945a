"""Adding up the wrong elements of many boxes into one ``Check``."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from repro.oracle.bias import Bias
from repro.oracle.boxes import Box, Sizes, sizes_of, whole
from repro.oracle.outcome import Check

_CELLS = 16384
_CELLS_PER_DIM = 128


def _cell_sizes(shape: Sizes) -> Sizes:
    """Outer dimensions get their resolution first, since faults of size follow the offset."""
    left, cell = _CELLS, []
    for size in shape:
        cell.append(max(1, -(-size // min(left, _CELLS_PER_DIM))))
        left //= max(1, -(-size // cell[-1]))
    return tuple(cell)


def _index(box: Box, flat: int) -> Sizes:
    offsets = np.unravel_index(flat, sizes_of(box))
    return tuple(part.start + int(offset) for part, offset in zip(box, offsets, strict=True))


def _number(value: Tensor) -> float:
    return float(value.abs() if value.is_complex() else value)


class Tally:
    def __init__(self, shape: Sizes, exact: bool) -> None:
        self._cell = _cell_sizes(shape)
        self.so_far = Check(shape, exact=exact, cell=self._cell)  # without the counts, which `check` adds
        grid = [-(-n // c) for n, c in zip(shape, self._cell, strict=True)]
        self._counts = torch.zeros(grid, dtype=torch.int64, device="cpu")

    @property
    def found(self) -> bool:
        return self.so_far.first is not None

    def add(self, box: Box, wrong: Tensor, got: Tensor, expected: Tensor, bias: Bias | None = None) -> None:
        """The three tensors hold the elements of ``box`` in row-major order, in any shape.

        With a ``bias``, the elements that show it are wrong too.
        """
        if bias:
            wrong = wrong | bias.shown_by(got, expected)
        if not wrong.any():
            return
        flags, check = wrong.reshape(-1).to(torch.uint8), self.so_far
        first, last = int(flags.argmax()), len(flags) - 1 - int(flags.flip(0).argmax())
        index = _index(box, first)
        if check.first is None or index < check.first:
            at = _index(whole(got.shape), first)
            check = replace(check, first=index, got=_number(got[at]), expected=_number(expected[at]))
        error = float(torch.where(wrong, (got - expected).abs(), 0).max())
        error = max(check.max_error, math.inf if math.isnan(error) else error)
        check = replace(check, last=max(check.last or (), _index(box, last)), max_error=error)
        self.so_far = replace(check, note=check.note or str(bias or ""))
        self._count(box, flags.view(sizes_of(box)))

    def _count(self, box: Box, counts: Tensor) -> None:
        cells = tuple(
            slice(part.start // c, (part.stop - 1) // c + 1) for part, c in zip(box, self._cell, strict=True)
        )
        grid = sizes_of(cells)
        counts = counts.to(torch.int32)
        if within_one_cell := [dim for dim, n in enumerate(grid) if n == 1]:
            counts = counts.sum(within_one_cell, keepdim=True, dtype=torch.int32)
        for dim, (part, cell) in enumerate(zip(box, self._cell, strict=True)):
            if counts.shape[dim] > grid[dim]:
                bins = torch.arange(part.start, part.stop, device=counts.device) // cell
                binned = counts.new_zeros((*counts.shape[:dim], grid[dim], *counts.shape[dim + 1 :]))
                counts = binned.index_add_(dim, bins - cells[dim].start, counts)
        self._counts[cells] += counts.cpu()

    def check(self) -> Check:
        if not self.found:
            return self.so_far
        counts = tuple(self._counts.reshape(-1).tolist())
        return replace(self.so_far, wrong=sum(counts), counts=counts)
