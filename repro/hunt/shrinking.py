"""From a failing call to one where no option can go and no size can drop by one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from repro.hunt.sketches import draws_of, is_valid
from repro.records import Sketch

Outcome = Literal["fails", "right", "other"]  # "other": refused, or a different fault


class OutOfTime(Exception):
    """Raised by a probe, to end the shrinking where it is."""


@dataclass(frozen=True)
class Shrunk:
    sketch: Sketch
    neighbour: Sketch | None  # a right call that differs in one thing
    difference: str
    complete: bool


def shrink(sketch: Sketch, probe: Callable[[Sketch], Outcome]) -> Shrunk:
    shrinker = _Shrinker(sketch, probe)
    try:
        shrinker.run()
    except OutOfTime:
        return shrinker.result(complete=False)
    return shrinker.result(complete=True)


def _simpler(sketch: Sketch) -> Iterator[tuple[str, Sketch]]:
    """``benchmark`` stays: torch keeps the plan for a shape, so only a new process could tell."""
    yield "no bias", sketch.without("bias")
    yield "contiguous", replace(sketch, layout="contiguous")
    yield from draws_of(sketch).simpler(sketch)


class _Shrinker:
    def __init__(self, sketch: Sketch, probe: Callable[[Sketch], Outcome]) -> None:
        self._best, self._probe = sketch, probe
        self._known: dict[Sketch, Outcome] = {sketch: "fails"}

    def run(self) -> None:
        before = None
        while before != self._best:
            before = self._best
            # Sizes go first: they make later probes cheap, and give a neighbour if time runs out.
            for axis in sorted(range(len(before.sizes)), key=lambda axis: -before.sizes[axis]):
                self._shrink_size(axis)
            for position in range(len(list(_simpler(before)))):
                self._take(list(_simpler(self._best))[position][1])

    def _take(self, candidate: Sketch) -> bool:
        if candidate not in self._known:
            self._known[candidate] = self._probe(candidate) if is_valid(candidate) else "other"
        if self._known[candidate] == "fails":
            self._best = candidate
        return self._best == candidate

    def _shrink_size(self, axis: int) -> None:
        size = self._best.sizes[axis]
        smallest = next(n for n in range(1, size + 1) if is_valid(self._best.resized(axis, n)))
        if self._take(self._best.resized(axis, smallest)):
            return
        # Halving finds faults that need an alignment; one less, those that need a total size.
        if not any(self._take(self._best.resized(axis, n)) for n in ((size + 1) // 2, size - 1) if n < size):
            return
        low = smallest if self._best.sizes[axis] < size - 1 else max(smallest, (size + 1) // 2)
        while (high := self._best.sizes[axis]) - low > 1:
            if not self._take(self._best.resized(axis, middle := (low + high) // 2)):
                low = middle

    def result(self, complete: bool) -> Shrunk:
        best, neighbours = self._best, []
        for other, outcome in self._known.items():
            for axis, size in enumerate(other.sizes):
                if outcome == "right" and other == best.resized(axis, size):
                    distance = abs(size / best.sizes[axis] - 1)
                    neighbours.append((distance, f"{draws_of(best).size_names(best)[axis]} {size}", other))
        neighbours += [
            (1, text, other) for text, other in _simpler(best) if self._known.get(other) == "right"
        ]
        _, difference, neighbour = min(neighbours, key=lambda entry: entry[0], default=(0, "", None))
        return Shrunk(best, neighbour, difference, complete)
