"""What a scan of two records finds: the tensors at which they differ, and which of those matter."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from repro.drift.measures import GROWTH, rounding_of
from repro.records.comparison import LayerDrift, StepDrift
from repro.records.runs import Site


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
    other_part: bool = False  # it reads a slice of the data, which may be another one

    @property
    def suspects_kernel(self) -> bool:
        """Nothing else that is known of it explains a jump."""
        is_computed = self.sites[0].kind in ("result", "list", "cast")
        return is_computed and not (self.other_numbers or self.other_calls or self.other_part)


@dataclass
class Scan:
    origin: Spot | None = None  # the first that differs at all
    jump: Spot | None = None
    later_jumps: dict[str, Spot] = field(default_factory=dict)  # the first of each kind of call
    grown: Spot | None = None  # the first beyond rounding, in the first step where most are
    wrong: Spot | None = None  # the first that the oracle has found wrong
    shared: Spot | None = None  # the same, where both sides are wrong alike
    steepest: Spot | None = None  # the one that enlarges the drift most
    overflow: Spot | None = None  # where a NaN or an infinity that only one side has began
    setting: Spot | None = None  # the first with other arguments that no earlier difference explains
    # The first jumps outside the model that no call has taken into it. An "idle" one is no result of the run,
    # as initial weights that a checkpoint replaces. A "draw" may steer it through Python, as a seed does.
    outside: dict[str, Spot] = field(default_factory=dict)
    passes: dict[int, tuple[int, int]] = field(default_factory=dict)  # backward, in the steps where unequal
    steps: list[StepDrift] = field(default_factory=list)
    layers: dict[int, tuple[LayerDrift, ...]] = field(default_factory=dict)  # of the steps that may be shown
    has_model: bool = False  # a tensor of a module or an optimizer has been compared
    compared: int = 0
    unmatched: int = 0
    extra_steps: list[int] = field(default_factory=lambda: [0, 0])

    def is_jump(self, spot: Spot) -> bool:
        return spot in (self.jump, *self.later_jumps.values(), *self.outside.values())


def earliest(*spots: Spot | None) -> Spot:
    return min(filter(None, spots), key=lambda spot: spot.order)


def normalizes_gradient(site: Site) -> bool:
    """An optimizer such as Adam makes a full step of any gradient, even of one that is only rounding."""
    return site.phase == "update" and any(name in site.operator for name in ("div", "sign", "_fused_ada"))


def is_cancelling_sum(spot: Spot, size: float, norm_of_terms: float) -> bool:
    """A sum whose terms cancel, as the gradient of a bias before a norm does, is nothing but rounding."""
    site = spot.sites[0]
    is_sum = site.operator == "sum" or (
        site.phase == "backward" and len(site.shape) == 1 and "backward" in site.operator
    )
    fair = GROWTH * max(spot.sites[0].eps, spot.sites[1].eps, spot.before) * norm_of_terms
    is_beyond = spot.drift > rounding_of(*spot.sites)
    return is_sum and is_beyond and spot.drift * size * math.sqrt(math.prod(site.shape)) <= fair


def first_beyond_rounding(spots: list[Spot], jump: Spot | None) -> Spot | None:
    """Under autocast, a call in float32 inherits the rounding of the less precise calls before it."""
    end = jump.order if jump and spots and jump.order >= spots[0].order else math.inf  # the rest is its doing
    limits = list(itertools.accumulate((rounding_of(*spot.sites) for spot in spots), max))
    for phase in ("forward", "backward"):
        own = [at for at, x in enumerate(spots) if (x.sites[0].phase, x.sites[0].kind) == (phase, "result")]
        beyond = [spots[at] for at in own if spots[at].drift > limits[at] and spots[at].order <= end]
        if 2 * len(beyond) > len(own):
            return beyond[0]
    return None


def by_layer(spots: list[Spot]) -> tuple[LayerDrift, ...]:
    groups = itertools.groupby(spots, lambda spot: (spot.sites[0].layer, spot.sites[0].phase))
    largest = ((key, max(group, key=lambda spot: spot.drift)) for key, group in groups)
    return tuple(LayerDrift(*key, spot.drift, rounding_of(*spot.sites)) for key, spot in largest)
