"""What a check found."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from repro import display


class CannotCheck(ValueError):
    """There is no reference for a call. The message says why."""


@dataclass(frozen=True)
class Check(display.Displayed):
    """Whether a result is right, and where it is wrong. It is true when ``ok``."""

    shape: tuple[int, ...]
    wrong: int = 0
    exact: bool = False  # judged by equality rather than by a bound on rounding
    first: tuple[int, ...] | None = None  # the first and last wrong index, in row-major order
    last: tuple[int, ...] | None = None
    got: float | None = None  # at `first`
    expected: float | None = None
    max_error: float = 0.0  # over the wrong elements; infinite if one is NaN
    # The wrong elements in each cell of a coarse grid over the result, in row-major order.
    cell: tuple[int, ...] = field(default=(), repr=False)
    counts: tuple[int, ...] = field(default=(), repr=False)
    note: str = ""  # such as a steady bias, in words
    output: int = 0  # which of the call's results this is about

    def __bool__(self) -> bool:
        return self.ok

    @property
    def ok(self) -> bool:
        return self.wrong == 0

    @property
    def total(self) -> int:
        return math.prod(self.shape)

    @property
    def fraction(self) -> float:
        return self.wrong / self.total if self.wrong else 0.0

    @property
    def only_rounding(self) -> bool:
        """An exact check failed, yet every value rounds to the right integer.

        FFT and Winograd kernels do that. A fault of indexing cannot.
        """
        return self.exact and not self.ok and self.max_error < 0.5

    def summary(self) -> str:
        values = f"{self.total:,} values" + (f" of result {self.output}" if self.output else "")
        if self.ok:
            return f"all {values} are {'exact' if self.exact else 'within rounding'}"
        share = f"{self.wrong:,} of {values} are wrong ({100 * self.fraction:.3g}%)"
        first = f"the first, at {self.first}, is {self.got:.6g} instead of {self.expected:.6g}"
        return "; ".join(filter(None, [share, first, self.note]))

    def __str__(self) -> str:
        return self.summary()

    def _display(self) -> Iterator[display.Html]:
        if not self.total:
            yield display.verdict("Nothing was checked.", "muted", f"The result's shape is {self.shape}.")
            return
        yield display.verdict("Right." if self.ok else "Wrong.", "good" if self.ok else "bad", self.summary())
        wrong = [("last wrong index", self.last), ("largest error", f"{self.max_error:.3g}")]
        rule = "exact equality" if self.exact else "float64, within a bound on rounding"
        yield display.pairs([("shape", self.shape), ("judged by", rule), *wrong * (not self.ok)])
        for dim, size in enumerate(self.shape if self.counts else ()):
            if size > 1:
                counts = np.moveaxis(self._grid(), dim, 0).reshape(len(widths := self._widths()[dim]), -1)
                shares = counts.sum(1) / (widths * self.total / size)
                depths = np.where(shares > 0, 0.25 + 0.75 * shares, 0)  # one wrong value must show
                label = f"wrong values along dimension {dim}, from 0 to {size - 1:,}"
                yield display.strip(label, zip(widths / size, depths, strict=True), "bad")

    def _widths(self) -> list[npt.NDArray[np.int64]]:
        """Of the grid's cells, along each dimension."""
        return [np.diff([*range(0, n, c), n]) for n, c in zip(self.shape, self.cell, strict=True)]

    def _grid(self) -> npt.NDArray[np.int64]:
        grid = [len(each) for each in self._widths()]
        return np.reshape(self.counts, grid) if self.counts else np.zeros(grid, np.int64)

    def map(self, rows: int, columns: int) -> npt.NDArray[np.float64]:
        """The wrong fraction over two dimensions. A pixel is ``cell[rows]`` by ``cell[columns]``."""
        dims = range(len(self.shape))
        rows, columns = dims[rows], dims[columns]
        if rows == columns:
            raise ValueError(f"a map needs two different dimensions, got {rows} twice")
        widths = self._widths()
        counts = np.moveaxis(self._grid(), (rows, columns), (0, 1))
        wrong = counts.reshape(*counts.shape[:2], -1).sum(2)
        depth = math.prod(self.shape[d] for d in dims if d not in (rows, columns))
        return np.asarray(wrong / (np.outer(widths[rows], widths[columns]) * max(depth, 1)))
