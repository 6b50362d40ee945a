"""Which part of the array each rank holds, and which blocks it exchanges."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

PENCILS = ("x", "y", "z")
# For each axis of a pencil, the axis of the process grid that splits it.
_SPLIT_BY = {"x": (None, 0, 1), "y": (0, None, 1), "z": (0, 1, None)}

Box = tuple[slice, ...]
Neighbours = tuple[int | None, int | None]  # the ranks below and above; None beyond an edge


def check_pencil(pencil: object) -> None:
    if pencil not in PENCILS:
        raise ValueError(f"unknown pencil {pencil!r}; expected 'x', 'y' or 'z'")


def share(size: int, parts: int, index: int) -> slice:
    """Part ``index`` of ``size`` elements that are cut into ``parts``. The first parts take the remainder."""
    each, extra = divmod(size, parts)
    start = index * each + min(index, extra)
    return slice(start, start + each + (index < extra))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def grids(ranks: int) -> list[tuple[int, int]]:
    """Every grid of that many ranks, the squarest first."""
    all_ = [(rows, ranks // rows) for rows in range(ranks, 0, -1) if ranks % rows == 0]
    return sorted(all_, key=sum)


@dataclass(frozen=True)
class Geometry:
    shape: tuple[int, ...]
    grid: tuple[int, ...]

    def box(self, pencil: str, rank: int) -> Box:
        at = divmod(rank, self.grid[1])  # the rank's row and column
        axes = zip(self.shape, _SPLIT_BY[pencil], strict=True)
        return tuple(
            slice(0, size) if by is None else share(size, self.grid[by], at[by]) for size, by in axes
        )

    def line(self, rank: int, along: int) -> Sequence[int]:
        """The ranks that differ from this one in that coordinate alone."""
        rows, columns = self.grid
        column, first = rank % columns, rank - rank % columns
        return range(column, rows * columns, columns) if along == 0 else range(first, first + columns)

    def partners(self, source: str, target: str, rank: int) -> Sequence[int]:
        """The ranks that this one exchanges blocks with, in a transpose from ``source`` to ``target``."""
        return [rank] if source == target else self.line(rank, 0 if "x" in (source, target) else 1)

    def block(self, pencil: str, rank: int, other_pencil: str, other_rank: int) -> Box:
        """The part of a rank's pencil that the other holds too, counted from the first one's corner."""
        parts = []
        for mine, theirs in zip(self.box(pencil, rank), self.box(other_pencil, other_rank), strict=True):
            start = min(max(mine.start, theirs.start), mine.stop)
            parts.append(slice(start - mine.start, max(min(mine.stop, theirs.stop), start) - mine.start))
        return tuple(parts)

    def largest_block(self, source: str, target: str, rank: int) -> int:
        """The number of elements in the largest block that this rank's partners exchange."""
        first = self.partners(source, target, rank)[0]
        return math.prod(shape_of(self.block(source, first, target, first)))

    def neighbours(self, pencil: str, rank: int, periodic: Sequence[bool]) -> Iterator[Neighbours]:
        """This rank's neighbours along each axis of the array."""
        for by, wraps in zip(_SPLIT_BY[pencil], periodic, strict=True):
            line = [rank] if by is None else self.line(rank, by)
            at = line.index(rank)
            below, above = line[at - 1], line[(at + 1) % len(line)]
            yield below if wraps or at > 0 else None, above if wraps or at + 1 < len(line) else None

    def check_halos(self, pencil: str, widths: Sequence[int], periodic: Sequence[bool]) -> None:
        for axis, by in enumerate(_SPLIT_BY[pencil]):
            parts = 1 if by is None else self.grid[by]
            thinnest = self.shape[axis] // parts
            if widths[axis] > thinnest and (parts > 1 or periodic[axis]):
                raise ValueError(
                    f"a halo of {widths[axis]} along axis {axis} is wider than its neighbour, "
                    f"whose {pencil} pencil has {thinnest} there"
                )
