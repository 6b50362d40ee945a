"""What lies behind each tensor of one side, for the calls that read it."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence

from repro.drift.alignment import COMPUTED
from repro.drift.measures import GROWTH, NORM_ERROR
from repro.records.runs import Site

TRACE = 1e-30  # the drift of what looks the same, but has been computed from something that differed
_NONE = -1


class Lineage:
    """Its rows are those of the record, and are added in their order."""

    def __init__(self) -> None:
        self.carried = array("f")  # how far each has drifted, as its readers should expect
        self.norms = array("f")
        self._pairs = array("q")  # the number of its pair, or of the pair that it is a cast of
        self._makers: dict[int, tuple[int, Site]] = {}  # for the other rows: the row and site of their start
        self._step_start = 0
        self._lone: Site | None = None  # the latest call that only this side made, since the backward pass

    def begin_step(self) -> None:
        self._step_start, self._lone = len(self.carried), None

    def add_paired(self, site: Site, norm: float, pair: int, carried: float) -> None:
        self._lone = None if site.phase == "backward" else self._lone
        self._add(norm, pair, carried)

    def add_lone(self, site: Site, norm: float, sources: Sequence[int]) -> None:
        """A row that the other side lacks."""
        row, pair = len(self.carried), _NONE
        if site.kind in ("cast", "item") and sources:
            pair = self._pairs[sources[0]]
            if pair == _NONE:
                self._makers[row] = self._makers[sources[0]]
        else:
            self._makers[row] = self._recent_maker(sources) or (row, site)
            self._lone = site if site.kind in COMPUTED else self._lone
        self._add(norm, pair, max([site.eps / 2, TRACE, *[self.carried[n] for n in sources]]))

    def _add(self, norm: float, pair: int, carried: float) -> None:
        self.norms.append(norm)
        self._pairs.append(pair)
        self.carried.append(carried)

    def _recent_maker(self, rows: Sequence[int]) -> tuple[int, Site] | None:
        makers = (self._makers[n] for n in rows if n in self._makers)
        return next((x for x in makers if x[0] >= self._step_start and x[1].kind in COMPUTED), None)


def lone_call(sides: Sequence[Lineage], sources: Sequence[Sequence[int]]) -> Site | None:
    """A call of this step that only one side has made, and whose result has gone into these rows."""
    makers = (sides[at]._recent_maker([n]) for at in (1, 0) for n in sources[at])
    return min((each[1] for each in makers if each), key=lambda site: site.kind != "list", default=None)


def other_source(
    sides: Sequence[Lineage], sources: Sequence[Sequence[int]], reader: Site, drift: float
) -> Site | None:
    """Where the sides begin to give a call other tensors. None if they do not, so that its kernel is suspect.

    It is the ``reader`` itself if both sides have those tensors, and pass different ones.
    """
    if reader.kind == "list":  # a record names only the last few of its inputs
        return sides[1]._lone or sides[0]._lone
    shared = set.intersection(*({x._pairs[n] for n in rows} for x, rows in zip(sides, sources, strict=True)))
    mine, theirs = (
        [n for n in rows if x._pairs[n] not in shared - {_NONE}]
        for x, rows in zip(sides, sources, strict=True)
    )
    makers = [
        x._makers[n] for x, rows in zip(sides, (mine, theirs), strict=True) for n in rows if n in x._makers
    ]
    if not makers:
        return reader if mine or theirs else None
    if len(makers) == 2 * len(mine) == 2 * len(theirs):
        a, b = sides
        if drift > GROWTH * max(
            _hidden_by(a.norms[i], b.norms[j]) for i, j in zip(mine, theirs, strict=True)
        ):
            return None
    return max(makers, key=lambda each: each[0])[1]


def _hidden_by(a: float, b: float) -> float:
    """The drift that two tensors with these norms may have, if it is at right angles to them."""
    gap = abs(a - b) / max(a, b) if a != b else 0.0
    return math.sqrt(2 * (gap + NORM_ERROR)) if math.isfinite(gap) else math.inf
