"""Which traits to draw next: those that reached new kernels, and not those that are refused."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Mapping
from typing import TypeVar

from repro.records import Status, Trial

T = TypeVar("T")
Traits = dict[str, str]  # the random choices that made one call, such as {"layout": "contiguous"}

_MUTATIONS = 0.25  # the share of calls that vary an earlier one
_INHERITED = 0.75  # the share of its traits that they keep


class Guide:
    def __init__(self) -> None:
        self.kernels: set[str] = set()
        self._tried: Counter[tuple[str, str]] = Counter()
        self._ran: Counter[tuple[str, str]] = Counter()
        self._new: Counter[tuple[str, str]] = Counter()
        self._parents: list[Traits] = []

    def learn(self, traits: Traits, trial: Trial) -> None:
        self._tried.update(traits.items())
        if trial.status in (Status.RIGHT, Status.WRONG):
            self._ran.update(traits.items())
        if not self.kernels.issuperset(trial.kernels):
            self.kernels.update(trial.kernels)
            self._new.update(traits.items())
            self._parents.append(traits)

    def weight(self, name: str, value: str) -> float:
        """A trait that was never tried gets the most."""
        trait = name, value
        tried = self._tried[trait] + 2
        return ((self._ran[trait] + 2) / tried) ** 2 * (0.5 + (self._new[trait] + 2) / tried)

    def draw(self, rng: random.Random) -> Draw:
        parent = rng.choice(self._parents[-32:]) if self._parents and rng.random() < _MUTATIONS else {}
        return Draw(self, rng, {name: value for name, value in parent.items() if rng.random() < _INHERITED})


class Draw:
    """The traits of one call, chosen one at a time."""

    def __init__(self, guide: Guide, rng: random.Random, inherited: Traits) -> None:
        self.rng, self._guide, self._inherited = rng, guide, inherited
        self.traits: Traits = {}

    def pick(self, name: str, priors: Mapping[T, float]) -> T:
        options = {str(value): value for value, prior in priors.items() if prior}
        chosen = self._inherited.get(name)
        if chosen not in options:
            weights = [priors[value] * self._guide.weight(name, text) for text, value in options.items()]
            (chosen,) = self.rng.choices(list(options), weights)
        self.traits[name] = str(chosen)
        return options[str(chosen)]
