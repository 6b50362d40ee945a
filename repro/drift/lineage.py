"""What lies behind each tensor of one side, for the calls that read it."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence

from repro.drift.alignment import COMPUTED, is_in_model
from repro.drift.arguments import tensor_sizes
from repro.drift.measures import GROWTH, NORM_ERROR
from repro.records.runs import Site

TRACE = 1e-30  # the drift of what looks the same, but has been computed from something that differed
NOTICEABLE = 1e-20  # a drift that is more than that


class Lineage:
    """Its rows are those of the record, and are added in their order. A lone row has no partner."""

    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.norms = array("f")
        self.carried = array("f")  # how far each has drifted, as its readers should expect
        # The number of its pair, or of the pair that it is a cast of. Else ~n, where n is the lone row that
        # it goes back to.
        self.roots = array("q")
        self.last_lone_call: Site | None = None  # since this step's backward pass
        self._step_start = 0

    def begin_step(self) -> None:
        self._step_start, self.last_lone_call = len(self.sites), None

    def add_paired(self, site: Site, norm: float, pair: int, carried: float) -> None:
        if site.phase == "backward":
            self.last_lone_call = None
        self._add(site, norm, pair, carried)

    def add_lone(self, site: Site, norm: float, sources: Sequence[int]) -> None:
        if site.kind in ("cast", "item") and sources:
            root = self.roots[sources[0]]
        else:
            root = ~next(iter(self.lone_calls_behind(sources)), len(self.sites))
        if site.kind in COMPUTED:
            self.last_lone_call = site
        self._add(site, norm, root, max([site.eps / 2, TRACE, *[self.carried[n] for n in sources]]))

    def _add(self, site: Site, norm: float, root: int, carried: float) -> None:
        self.sites.append(site)
        self.norms.append(norm)
        self.roots.append(root)
        self.carried.append(carried)

    def lone_calls_behind(self, rows: Sequence[int]) -> list[int]:
        """The rows of this step's calls that only this side has made, and that these rows go back to."""
        roots = (~self.roots[n] for n in rows)
        return [n for n in roots if n >= self._step_start and self.sites[n].kind in COMPUTED]

    def reads_part_of_data(self, reader: Site, sources: Sequence[int]) -> bool:
        """As a batch that is a slice of a data set. A record does not say which slice."""
        sizes = tensor_sizes(reader)
        wholes = {math.prod(self.sites[n].shape) for n in sources if not is_in_model(self.sites[n])} - sizes
        return bool(sizes and wholes) and max(wholes) > min(sizes)


def lone_call(sides: Sequence[Lineage], sources: Sequence[Sequence[int]]) -> Site | None:
    """A call of this step that only one side has made, and whose result has gone into these rows."""
    calls = (sides[at].sites[n] for at in (1, 0) for n in sides[at].lone_calls_behind(sources[at]))
    return min(calls, key=lambda site: site.kind != "list", default=None)


def other_source(
    sides: Sequence[Lineage], sources: Sequence[Sequence[int]], reader: Site, drift: float
) -> Site | None:
    """Where the sides begin to give a call other tensors. None if they do not, so its kernel is suspect.

    It is the ``reader`` itself if both sides have those tensors, and pass different ones.
    """
    a, b = sides
    if reader.kind == "list":  # a record names only the last few of its inputs
        return b.last_lone_call or a.last_lone_call
    shared = {a.roots[n] for n in sources[0] if a.roots[n] >= 0} & {b.roots[n] for n in sources[1]}
    mine = [n for n in sources[0] if a.roots[n] not in shared]
    theirs = [n for n in sources[1] if b.roots[n] not in shared]
    lone = [x.sites[~x.roots[n]] for x, rows in ((b, theirs), (a, mine)) for n in rows if x.roots[n] < 0]
    if not lone:
        return reader if mine or theirs else None
    if len(lone) == 2 * len(mine) == 2 * len(theirs):
        hidden = [_hidden_by(a.norms[i], b.norms[j]) for i, j in zip(mine, theirs, strict=True)]
        return lone[hidden.index(max(hidden))] if drift <= GROWTH * max(hidden) else None
    return lone[0]


def _hidden_by(a: float, b: float) -> float:
    """The drift that two tensors with these norms may have, if their difference is at right angles."""
    gap = abs(a - b) / max(a, b) if a != b else 0.0
    return math.sqrt(2 * (gap + NORM_ERROR)) if math.isfinite(gap) else math.inf
