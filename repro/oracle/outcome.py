"""What a check found."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt


class CannotCheck(ValueError):
    """There is no reference for a call. The message says why."""


@dataclass(frozen=True)
class Check:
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

    def map(self, rows: int, columns: int) -> npt.NDArray[np.float64]:
        """The wrong fraction over two dimensions. A pixel is ``cell[rows]`` by ``cell[columns]``."""
        dims = range(len(self.shape))
        rows, columns = dims[rows], dims[columns]
        if rows == columns:
            raise ValueError(f"a map needs two different dimensions, got {rows} twice")
        widths = [np.diff([*range(0, n, c), n]) for n, c in zip(self.shape, self.cell, strict=True)]
        grid = [len(width) for width in widths]
        counts = np.reshape(self.counts, grid) if self.counts else np.zeros(grid)
        wrong = np.moveaxis(counts, (rows, columns), (0, 1)).reshape(grid[rows], grid[columns], -1).sum(2)
        depth = math.prod(self.shape[d] for d in dims if d not in (rows, columns))
        return np.asarray(wrong / (np.outer(widths[rows], widths[columns]) * max(depth, 1)))
