"""Goes through two records once, and notes the calls at which they differ.

A result's drift is its difference between the sides, relative to its size. A jump is a drift that neither
the call's own rounding nor the drift of its inputs explains.
"""

from __future__ import annotations

import itertools
import math
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from repro.drift.alignment import Pair, align
from repro.drift.sides import Side, Step
from repro.records.comparison import LayerDrift, StepDrift
from repro.records.runs import Site

_LEAST_ROUNDING = 1e-4  # long sums in float32 differ by so much
_LEAST_NORM_CHANGE = 4e-6  # the norm itself is summed in float32
_GROWTH = 16  # how much a right call may enlarge the drift of its inputs
_FADING = 8  # a sample may miss a difference, so a result keeps this share of its inputs' drift
_TRACE = 1e-30  # the drift of what looks the same, but has been computed from something that differed
_MOST_ALIGNMENTS = 64


class Spot(NamedTuple):
    """One tensor on both sides."""

    step: int
    order: int  # in the run
    sites: tuple[Site, Site]
    calls: tuple[int, int]
    drift: float
    before: float  # the drift of its inputs; 0 if nothing that it depends on has differed
    other_numbers: bool = False  # the call has other arguments
    other_calls: bool = False


@dataclass
class Scan:
    origin: Spot | None = None  # the first that differs at all
    jump: Spot | None = None
    later_jumps: dict[str, Spot] = field(default_factory=dict)  # the first of each kind of call
    grown: Spot | None = None  # the first beyond rounding, in the first step where most are
    wrong: Spot | None = None  # the first that the oracle has found wrong
    shared: Spot | None = None  # the same, where both sides are wrong alike
    steepest: Spot | None = None  # the one that enlarges the drift most
    steps: list[StepDrift] = field(default_factory=list)
    layers: dict[int, tuple[LayerDrift, ...]] = field(default_factory=dict)  # of the steps that may be shown
    compared: int = 0
    unmatched: int = 0
    extra_steps: tuple[int, int] = (0, 0)


def rounding_of(*sites: Site) -> float:
    return max(4 * max(site.eps for site in sites), _LEAST_ROUNDING)


def scan(a: Side, b: Side) -> Scan:
    scanner, extra = _Scanner(a, b), [0, 0]
    for left, right in itertools.zip_longest(a.steps(), b.steps()):
        if left and right:
            scanner.take(left, right)
        else:
            extra[left is None] += 1
    scanner.found.extra_steps = extra[0], extra[1]
    return scanner.found


class _Drifts:
    """Of the pairs of one step."""

    def __init__(self, a: np.ndarray, b: np.ndarray, sizes: np.ndarray) -> None:
        a, b = a.astype(np.float64), b.astype(np.float64)
        with np.errstate(all="ignore"):
            equal = (a == b) | (np.isnan(a) & np.isnan(b))
            largest = np.nan_to_num(np.maximum(np.abs(a), np.abs(b)), posinf=0)
            self.size = np.maximum(largest[:, 0] / np.sqrt(sizes), _rms(largest[:, 1:]))
            gaps = np.where(equal, 0, np.abs(a - b))
            self._samples = np.nan_to_num(gaps[:, 1:] / self.size[:, None], nan=0, posinf=2).clip(max=1e3)
            self._samples[~np.isfinite(gaps[:, 1:])] = 2
            self.of_norm = np.where(np.isfinite(gaps[:, 0]), np.nan_to_num(gaps[:, 0] / largest[:, 0]), 2)
        self.whole = np.maximum(_rms(self._samples), self.of_norm).clip(max=2)

    def is_only_in_norm(self, at: int) -> bool:
        return not self._samples[at].any()

    def without_outliers(self, at: int, before: float) -> float:
        """Once inputs differ, a few elements cross a threshold, as in a ReLU's gradient."""
        samples = np.sort(self._samples[at])
        dropped = 2 + int(len(samples) * min(4 * before, 0.25))
        return max(float(_rms(samples[None, :-dropped])[0]), float(self.of_norm[at]))


def _rms(x: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(x).mean(1))  # type: ignore[no-any-return]


class _Scanner:
    def __init__(self, a: Side, b: Side) -> None:
        self._sides, self.found = (a, b), Scan()
        self._alignments: dict[tuple[bytes, bytes], list[Pair]] = {}
        self._level = self._steepest = 0.0  # the largest drift in this step, and the largest growth so far
        # For rows of the last step that only one side has, or that stand for a list: the call behind them.
        self._makers: tuple[dict[int, Site], dict[int, Site]] = {}, {}
        self._lists: dict[int, Spot] = {}

    def take(self, left: Step, right: Step) -> None:
        steps, found = (left, right), self.found
        sites = [
            [side.sites[n] for n in step.rows["site"].tolist()]
            for side, step in zip(self._sides, steps, strict=True)
        ]
        if (key := (left.rows["site"].tobytes(), right.rows["site"].tobytes())) not in self._alignments:
            if len(self._alignments) >= _MOST_ALIGNMENTS:
                self._alignments.clear()
            self._alignments[key] = align(*sites)
        pairs = self._alignments[key]
        sizes = np.array([max(math.prod(sites[0][pair.a].shape), 1) for pair in pairs], np.float64)
        drifts = _Drifts(
            left.rows["values"][[x.a for x in pairs]], right.rows["values"][[x.b for x in pairs]], sizes
        )
        known = found.jump, found.grown, found.wrong, len(found.later_jumps)
        spots = self._walk(steps, sites, pairs, drifts)
        found.compared += len(pairs)
        found.unmatched += len(left.rows) + len(right.rows) - 2 * len(pairs)
        values = [spot.drift for spot in spots] or [0.0]
        found.steps.append(StepDrift(left.number, statistics.median(values), max(values)))
        found.grown = found.grown or _grown(spots)
        if not pairs and not found.jump:
            found.jump = Spot(
                left.number, found.compared, (sites[0][0], sites[1][0]), (0, 0), 1, 0, False, True
            )
        found.layers[-1] = _by_layer(spots)
        if known != (found.jump, found.grown, found.wrong, len(found.later_jumps)):
            found.layers[left.number] = found.layers[-1]

    def _walk(
        self, steps: tuple[Step, Step], sites: list[list[Site]], pairs: list[Pair], drifts: _Drifts
    ) -> list[Spot]:
        """Returns the spots of floating-point results, less those that are only noise."""
        (a, b), found, spots = self._sides, self.found, list[Spot]()
        columns = [{name: x.rows[name].tolist() for name in ("call", "numbers", "sources")} for x in steps]
        self._level, self._makers, done = 0.0, ({}, {}), [0, 0]
        self._lists = dict(list(self._lists.items())[-256:])

        def sources(side: int, row: int) -> list[int]:
            return [steps[side].first_row + row - back for back in columns[side]["sources"][row] if back]

        def pass_unmatched(*ends: int) -> None:
            for side, end in enumerate(ends):
                for row in range(done[side], end):
                    self._pass(side, sites[side][row], sources(side, row))
                    call = columns[side]["call"][row]
                    if not found.wrong and _is_wrong(self._sides[side], call):
                        calls = (0, call) if side else (call, 0)
                        found.wrong = Spot(
                            steps[0].number, found.compared + len(spots), (sites[side][row],) * 2, calls, 0, 0
                        )
                done[side] = end + 1

        measured = zip(pairs, drifts.whole.tolist(), drifts.size.tolist(), strict=True)
        for at, ((i, j, is_loose), drift, size) in enumerate(measured):
            pass_unmatched(i, j)
            mine, theirs, site = sources(0, i), sources(1, j), sites[0][i]
            before = max([0.0, *[a.carried[n] for n in mine], *[b.carried[n] for n in theirs]])
            before = max(before, self._level) if site.kind == "list" else before
            calls, other_numbers = (
                (columns[0]["call"][i], columns[1]["call"][j]),
                columns[0]["numbers"][i] != columns[1]["numbers"][j],
            )
            spot = Spot(
                steps[0].number,
                found.compared + at,
                (site, sites[1][j]),
                calls,
                drift,
                before,
                other_numbers,
                is_loose,
            )
            is_noise = bool(drift and mine) and _is_noise(spot, size, a.sizes[mine[0]])
            if drift and not is_noise:
                self._look_at(spot, drifts, at, (mine, theirs))
            if (
                not found.wrong
                and (_is_wrong(a, calls[0]) or _is_wrong(b, calls[1]))
                and site.kind not in ("input", "item")
            ):
                if drift or _is_wrong(a, calls[0]) != _is_wrong(b, calls[1]):
                    found.wrong = spot
                found.shared = found.shared or spot
            if site.kind == "list":
                self._lists[len(a.carried)] = spot
            carried = max(
                drift,
                before if site.kind == "list" else before / _FADING,
                _TRACE * bool(before or other_numbers),
            )
            self._level = max(self._level, drift)
            for side in self._sides:
                side.carried.append(carried)
                side.sizes.append(min(size * math.sqrt(math.prod(site.shape)), 1e38))
            if site.eps and not is_noise:
                spots.append(spot)
        pass_unmatched(len(sites[0]), len(sites[1]))
        return spots

    def _pass(self, index: int, site: Site, sources: list[int]) -> None:
        """A row that the other side lacks."""
        side, makers = self._sides[index], self._makers[index]
        maker = next((makers[n] for n in sources if n in makers), None)
        if maker or site.kind in ("result", "random", "list"):
            makers[len(side.carried)] = maker or site
        side.carried.append(max([site.eps / 2, _TRACE, *[side.carried[n] for n in sources]]))
        side.sizes.append(side.sizes[sources[0]] if sources else 0)

    def _look_at(self, spot: Spot, drifts: _Drifts, at: int, sources: tuple[list[int], list[int]]) -> None:
        found, site, drift, before = self.found, spot.sites[0], spot.drift, spot.before
        if site.kind == "item" and sources[0] and (update := self._lists.get(sources[0][0])):
            spot = update._replace(drift=drift)  # the optimizer's call has made it
        makers = (self._makers[side].get(n) for side in (1, 0) for n in sources[side])
        if not spot.other_calls and (
            maker := min(filter(None, makers), key=lambda x: x.kind != "list", default=None)
        ):
            spot = spot._replace(sites=(maker, maker), other_calls=True)
        found.origin = found.origin or spot
        rounding = max(rounding_of(site), rounding_of(*spot.sites))
        if (growth := drift / (rounding + before)) > self._steepest:
            self._steepest, found.steepest = growth, spot
        if not site.eps:  # an index or a mask changes wholly with the last bit of its input
            jumps = not before
        elif before:
            allowed = rounding + _GROWTH * before
            jumps = drift > allowed and drifts.without_outliers(at, before) > allowed
        else:  # if only the norm differs, then a few elements do, and by more than rounding
            jumps = drift > (
                max(site.eps / 8, _LEAST_NORM_CHANGE) if drifts.is_only_in_norm(at) else rounding
            )
        if jumps and not found.jump:
            found.jump = spot
        elif jumps and len(found.later_jumps) < 32:
            found.later_jumps.setdefault(site.call, spot)


def _is_wrong(side: Side, call: int) -> bool:
    return call in side.judgements and side.judgements[call].is_right is False


def _is_noise(spot: Spot, size: float, norm_of_terms: float) -> bool:
    """A sum whose terms cancel, as the gradient of a bias before a norm does, is nothing but rounding."""
    site = spot.sites[0]
    is_sum = site.operator == "sum" or (
        site.phase == "backward" and len(site.shape) == 1 and "backward" in site.operator
    )
    fair = _GROWTH * max(spot.sites[0].eps, spot.sites[1].eps, spot.before) * norm_of_terms
    is_beyond = spot.drift > rounding_of(*spot.sites)
    return is_sum and is_beyond and spot.drift * size * math.sqrt(math.prod(site.shape)) <= fair


def _grown(spots: list[Spot]) -> Spot | None:
    for phase in ("forward", "backward"):
        own = [spot for spot in spots if spot.sites[0].phase == phase and spot.sites[0].kind == "result"]
        beyond = [spot for spot in own if spot.drift > rounding_of(*spot.sites)]
        if 2 * len(beyond) > len(own):
            return beyond[0]
    return None


def _by_layer(spots: list[Spot]) -> tuple[LayerDrift, ...]:
    groups = itertools.groupby(spots, lambda spot: (spot.sites[0].layer, spot.sites[0].phase))
    largest = ((key, max(group, key=lambda spot: spot.drift)) for key, group in groups)
    return tuple(LayerDrift(*key, spot.drift, rounding_of(*spot.sites)) for key, spot in largest)
