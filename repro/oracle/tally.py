"""Adding up the wrong elements of many boxes into one ``Check``."""

from __future__ import annotations

import math

import torch

from repro.oracle.bias import Bias
from repro.oracle.boxes import Box, Sizes, sizes_of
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
    index = []
    for part in reversed(box):
        flat, offset = divmod(flat, part.stop - part.start)
        index.append(part.start + offset)
    return tuple(reversed(index))


def _number(value: torch.Tensor) -> float:
    return float(value.abs() if value.is_complex() else value)


class Tally:
    def __init__(self, shape: Sizes, exact: bool) -> None:
        self.shape, self._exact = shape, exact
        self._cell = _cell_sizes(shape)
        grid = [-(-n // c) for n, c in zip(shape, self._cell, strict=True)]
        self._counts = torch.zeros(grid, dtype=torch.int64, device="cpu")
        self._first: tuple[Sizes, float, float] | None = None
        self._last: Sizes = ()
        self._bias: Bias | None = None
        self.max_error = 0.0

    @property
    def found(self) -> bool:
        return self._first is not None

    def add(
        self,
        box: Box,
        wrong: torch.Tensor,
        got: torch.Tensor,
        expected: torch.Tensor,
        bias: Bias | None = None,
    ) -> None:
        """The three tensors hold the elements of ``box`` in row-major order, in any shape.

        With a ``bias``, the elements that show it are wrong too.
        """
        if bias:
            wrong, self._bias = wrong | bias.shown_by(got, expected), self._bias or bias
        if not wrong.any():
            return
        flags = wrong.reshape(-1).to(torch.uint8)
        first, last = int(flags.argmax()), len(flags) - 1 - int(flags.flip(0).argmax())
        index = _index(box, first)
        if self._first is None or index < self._first[0]:
            at = _index(tuple(slice(0, n) for n in got.shape), first)
            self._first = (index, _number(got[at]), _number(expected[at]))
        self._last = max(self._last, _index(box, last))
        error = float(torch.where(wrong, (got - expected).abs(), 0).max())
        self.max_error = max(self.max_error, math.inf if math.isnan(error) else error)
        self._count(box, flags.view(sizes_of(box)))

    def _count(self, box: Box, counts: torch.Tensor) -> None:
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
        if self._first is None:
            return Check(self.shape, exact=self._exact, cell=self._cell)
        first, got, expected = self._first
        return Check(
            shape=self.shape,
            wrong=int(self._counts.sum()),
            exact=self._exact,
            first=first,
            last=self._last,
            got=got,
            expected=expected,
            max_error=self.max_error,
            note=str(self._bias or ""),
            cell=self._cell,
            counts=tuple(self._counts.reshape(-1).tolist()),
        )
