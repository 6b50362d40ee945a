"""Goes through two records once, and notes the calls at which they differ.

A result's drift is its difference between the sides, relative to its size. A jump is a drift that neither
the call's own rounding nor the drift of its inputs explains.
"""

from __future__ import annotations

import itertools
import math
import statistics

from repro.drift import arguments, lineage
from repro.drift.alignment import Pair, align, is_in_model, path_of
from repro.drift.lineage import NOTICEABLE, TRACE, Lineage
from repro.drift.measures import GROWTH, Drifts, rounding_of
from repro.drift.sides import Side, Step
from repro.drift.spots import (
    Scan,
    Spot,
    by_layer,
    earliest,
    first_beyond_rounding,
    is_cancelling_sum,
    normalizes_gradient,
)
from repro.records.comparison import StepDrift
from repro.records.runs import Site

_LEAST_NORM_CHANGE = 4e-6  # the norm itself is summed in float32
_FADING = 8  # a sample may miss a difference, so a result keeps this share of its inputs' drift
_MOST_ALIGNMENTS = 64


def scan(a: Side, b: Side) -> Scan:
    scanner = _Scanner(a, b)
    for left, right in itertools.zip_longest(a.steps(), b.steps()):
        scanner.take(left, right)
    return scanner.finish()


class _Scanner:
    def __init__(self, a: Side, b: Side) -> None:
        self._sides, self._found = (a, b), Scan()
        self._lineages = Lineage(), Lineage()
        self._alignments: dict[tuple[bytes, bytes], list[Pair]] = {}
        self._level = self._steepest = 0.0  # the largest drift in this step, and the largest growth so far
        self._lists: dict[int, Spot] = {}  # by a's row
        self._overflows: dict[int, Spot] = {}  # the same
        self._has_nan = False
        self._first_numbers: tuple[dict[int, int], dict[int, int]] = {}, {}  # by the site's id
        # For rows outside the model: the jump that they come from, until one has reached it.
        self._held: tuple[dict[int, Spot], dict[int, Spot]] = {}, {}

    def finish(self) -> Scan:
        found = self._found
        if not found.has_model and (idle := found.outside.pop("idle", None)):
            found.outside["result"] = earliest(idle, found.outside.get("result"))
        found.origin = found.origin or min(found.outside.values(), key=lambda x: x.order, default=None)
        return found

    def take(self, left: Step | None, right: Step | None) -> None:
        found = self._found
        sites = [
            [side.sites[n] for n in step.rows["site"].tolist()] if step else []
            for side, step in zip(self._sides, (left, right), strict=True)
        ]
        runs = [any(map(is_in_model, each)) for each in sites]
        # What a script does after its optimizer's last step, such as logging, is no further step.
        if not (left and right) or (found.steps and runs[0] != runs[1]):
            for at, step in enumerate((left, right)):
                found.extra_steps[at] += bool(step and (runs[at] or not found.steps))
                found.unmatched += 0 if any(runs) else len(sites[at])
                for site in sites[at] if left and right else ():
                    self._lineages[at].add_lone(site, math.nan, ())
            return
        if (key := (left.rows["site"].tobytes(), right.rows["site"].tobytes())) not in self._alignments:
            if len(self._alignments) >= _MOST_ALIGNMENTS:
                self._alignments.clear()
            self._alignments[key] = align(*sites)
        pairs = self._alignments[key]
        drifts = Drifts(
            left.rows["values"][[x.a for x in pairs]],
            right.rows["values"][[x.b for x in pairs]],
            [sites[0][x.a] for x in pairs],
        )
        known = self._landmarks()
        spots, held = self._walk((left, right), sites, pairs, drifts)
        found.compared += len(pairs)
        found.unmatched += len(left.rows) + len(right.rows) - 2 * len(pairs)
        values = [spot.drift for spot in spots] or [0.0]
        found.steps.append(StepDrift(left.number, statistics.median(values), max(values)))
        if not found.grown and (any(runs) or not found.has_model):
            found.grown = first_beyond_rounding([x for x in spots if x.order not in held], found.jump)
        if not pairs and not found.jump and (any(runs) or not found.has_model):
            found.jump = Spot(
                left.number, found.compared, (sites[0][0], sites[1][0]), (0, 0), 1, 0, False, True
            )
        if (passes := (_passes(sites[0]), _passes(sites[1])))[0] != passes[1]:
            found.passes[left.number] = passes
        if spots or -1 not in found.layers:
            found.layers[-1] = by_layer(spots)
        if known != self._landmarks():
            found.layers[left.number] = found.layers[-1]

    def _landmarks(self) -> object:
        found = self._found
        return found.jump, found.grown, found.wrong, found.setting, len(found.later_jumps), len(found.outside)

    def _walk(
        self, steps: tuple[Step, Step], sites: list[list[Site]], pairs: list[Pair], drifts: Drifts
    ) -> tuple[list[Spot], set[int]]:
        """The spots of floating-point results that are more than noise, and the orders of those held back."""
        (a, b), found, spots, held = self._lineages, self._found, list[Spot](), set[int]()
        columns = [{name: x.rows[name].tolist() for name in ("call", "numbers", "sources")} for x in steps]
        norms = [x.rows["values"][:, 0].tolist() for x in steps]
        self._level, done = 0.0, [0, 0]
        self._lists = dict(list(self._lists.items())[-256:])
        a.begin_step()
        b.begin_step()

        def sources(side: int, row: int) -> list[int]:
            return [steps[side].first_row + row - back for back in columns[side]["sources"][row] if back]

        def site_of(side: int, row: int) -> Site:
            site, numbers = sites[side][row], columns[side]["numbers"][row]
            is_as_first = self._first_numbers[side].setdefault(id(site), numbers) == numbers
            return site if is_as_first else arguments.without_numbers(site)

        def pass_unmatched(*ends: int) -> None:
            for side, end in enumerate(ends):
                for row in range(done[side], end):
                    site, own, call = site_of(side, row), sources(side, row), columns[side]["call"][row]
                    self._hand_on(side, site, own)
                    self._lineages[side].add_lone(site, norms[side][row], own)
                    if not found.wrong and _is_wrong(self._sides[side], call):
                        calls = (0, call) if side else (call, 0)
                        found.wrong = Spot(
                            steps[0].number, found.compared + len(spots), (site, site), calls, 0, 0
                        )
                done[side] = end + 1

        measured = zip(pairs, drifts.whole.tolist(), drifts.size.tolist(), strict=True)
        for at, ((i, j, is_loose), drift, size) in enumerate(measured):
            pass_unmatched(i, j)
            mine, theirs, site, other = sources(0, i), sources(1, j), site_of(0, i), site_of(1, j)
            drift = drift if site.shape == other.shape else 1.0
            before = max([0.0, *[a.carried[n] for n in mine], *[b.carried[n] for n in theirs]])
            before = max(before, self._level) if site.kind == "list" else before
            calls = columns[0]["call"][i], columns[1]["call"][j]
            other_numbers = columns[0]["numbers"][i] != columns[1]["numbers"][j]
            other_numbers |= bool(drift) and arguments.has_other_options(site, other)
            spot = Spot(
                steps[0].number,
                found.compared + at,
                (site, other),
                calls,
                drift,
                before,
                other_numbers,
                is_loose,
            )
            is_held = self._hand_on(0, site, mine) | self._hand_on(1, other, theirs)
            is_noise = bool(drift and mine) and is_cancelling_sum(spot, size, a.norms[mine[0]])
            if drift and not (is_noise or is_held):
                is_held = self._look_at(spot, drifts, at, (mine, theirs))
            self._note_judgements(spot)
            if math.isfinite(norms[0][i]) != math.isfinite(norms[1][j]):
                self._note_overflow(spot, mine, math.isnan(norms[0][i] + norms[1][j]))
            if site.kind == "list":
                self._lists[len(a.carried)] = spot
            carried = max(
                drift,
                before if site.kind == "list" else before / _FADING,
                TRACE * bool(before or other_numbers),
            )
            self._level = max(self._level, 0 if is_held else drift)
            found.has_model = found.has_model or bool(path_of(site.layer))
            a.add_paired(site, norms[0][i], spot.order, carried)
            b.add_paired(other, norms[1][j], spot.order, carried)
            if is_held:
                held.add(spot.order)
            if site.eps and not is_noise:
                spots.append(spot)
        pass_unmatched(len(sites[0]), len(sites[1]))
        return spots, held

    def _note_judgements(self, spot: Spot) -> None:
        found = self._found
        a, b = (_is_wrong(side, call) for side, call in zip(self._sides, spot.calls, strict=True))
        if not found.wrong and (a or b) and spot.sites[0].kind not in ("input", "item"):
            if spot.drift or a != b:
                found.wrong = spot
            found.shared = found.shared or spot

    def _note_overflow(self, spot: Spot, sources: list[int], is_nan: bool) -> None:
        """An infinity may be a mask, so the one that leads to the first NaN counts, or else the last."""
        if self._has_nan:
            return
        roots = [self._overflows[n] for n in sources if n in self._overflows]
        self._found.overflow = self._overflows[len(self._lineages[0].carried)] = earliest(spot, *roots)
        self._has_nan = is_nan

    def _hand_on(self, side: int, site: Site, sources: list[int]) -> bool:
        """Whether the next row comes from a jump that is held back. One that reaches the model counts."""
        found, held = self._found, self._held[side]
        if found.jump or site.kind == "input" or not (jumps := [held[n] for n in sources if n in held]):
            return False
        if is_in_model(site):
            found.jump = earliest(*jumps)
            found.origin = earliest(found.jump, found.origin)
        else:
            held[len(self._lineages[side].carried)] = earliest(*jumps)
            if found.has_model:
                found.outside.setdefault("result", earliest(*jumps))
        return not found.jump

    def _hold(self, spot: Spot) -> None:
        site, found = spot.sites[0], self._found
        is_random = site.kind == "random" and not spot.other_calls
        if is_random and (not site.eps or math.prod(site.shape) == 1):
            found.outside.setdefault("draw", spot)
        is_seed = site.operator == "random" and not site.shape  # a data loader draws one for each epoch
        found.outside.setdefault("idle" if is_random and (is_seed or not found.has_model) else "result", spot)
        for own, held in zip(self._lineages, self._held, strict=True):
            held[len(own.carried)] = spot

    def _explained(self, spot: Spot, sources: tuple[list[int], list[int]], jumps: bool) -> Spot:
        """With the other tensors that the sides have given its call, if they have."""
        site = spot.sites[0]
        source = lineage.other_source(self._lineages, sources, site, spot.drift)
        if source and source.phase == "update" != site.phase and self._found.steps:
            return spot._replace(step=self._found.steps[-1].step, sites=(source, source), other_calls=True)
        if source and jumps:
            return spot._replace(sites=(source, source), other_calls=True)
        return spot._replace(other_part=jumps and self._lineages[0].reads_part_of_data(site, sources[0]))

    def _look_at(self, spot: Spot, drifts: Drifts, at: int, sources: tuple[list[int], list[int]]) -> bool:
        """Returns whether it is held back: a jump outside the model, for which no kernel is suspect."""
        found, site, drift, before = self._found, spot.sites[0], spot.drift, spot.before
        if site.kind == "item" and sources[0] and (update := self._lists.get(sources[0][0])):
            spot = update._replace(drift=drift)  # the optimizer's call has made it
        if not spot.other_calls and (maker := lineage.lone_call(self._lineages, sources)):
            spot = spot._replace(sites=(maker, maker), other_calls=True)
        rounding = max(rounding_of(site), rounding_of(*spot.sites))
        if not site.eps:  # an index or a mask changes wholly with the last bit of its input
            jumps = not before
        elif before and found.steps and (site.kind, site.operator) == ("result", "embedding"):
            jumps = False  # a table is trained only in the rows that are looked up, so it drifts far less
        elif before:
            allowed = rounding + GROWTH * before
            jumps = drift > allowed and drifts.without_outliers(at, before) > allowed
        else:  # if only the norm differs, then a few elements do, and by more than rounding
            jumps = drift > (
                max(site.eps / 8, _LEAST_NORM_CHANGE) if drifts.is_only_in_norm(at) else rounding
            )
        if (jumps or not found.origin) and spot.suspects_kernel and site.kind != "item":
            spot = self._explained(spot, sources, jumps)
            is_noise = before > NOTICEABLE and spot.suspects_kernel and normalizes_gradient(site)
            jumps = jumps and not is_noise
        if jumps and not (found.jump or spot.suspects_kernel or is_in_model(site)):
            self._hold(spot)
            return True
        if (
            spot.other_numbers
            and not spot.other_calls
            and (not found.origin or spot.sites[0].phase == "update")
        ):
            found.setting = found.setting or spot
        found.origin = found.origin or spot
        if (growth := drift / (rounding + before)) > self._steepest:
            self._steepest, found.steepest = growth, spot
        if jumps and not found.jump:
            found.jump = spot
        elif jumps and len(found.later_jumps) < 32:
            found.later_jumps.setdefault(site.call, spot)
        return False


def _passes(sites: list[Site]) -> int:
    """How many backward passes."""
    phases = (site.phase in ("backward", "recompute") for site in sites)
    return sum(is_backward for is_backward, _ in itertools.groupby(phases))


def _is_wrong(side: Side, call: int) -> bool:
    return call in side.judgements and side.judgements[call].is_right is False
