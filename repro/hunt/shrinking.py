"""From a failing call to one where no option can go and no size can drop by one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal

from repro.hunt.sketches import draws_of, is_valid
from repro.records import Sketch
from repro.records.functions import PROGRAM

Outcome = Literal["fails", "right", "other"]  # "other": refused, or a different fault


def _simpler(sketch: Sketch) -> Iterator[tuple[str, Sketch]]:
    """Each with one option less. cudnn.benchmark stays, since torch caches the plan for a shape anyway."""
    yield "no bias", sketch.without("bias")
    yield "contiguous", replace(sketch, layout="contiguous")
    yield "small values", sketch.without("magnitude")
    yield from draws_of(sketch).simpler(sketch)


class Shrinker:
    def __init__(self, sketch: Sketch, probe: Callable[[Sketch], Outcome]) -> None:
        self.best, self._probe = sketch, probe
        self._known: dict[Sketch, Outcome] = {sketch: "fails"}

    def run(self) -> None:
        """Afterwards ``best`` is the smallest failing call that was found, also if the probe has raised."""
        before = None
        while before != self.best:
            before = self.best
            # Sizes go first: they make later probes cheap, and give a neighbour if time runs out.
            # A program's probe takes as long as its steps take to compile, so there those go first.
            if before.op == PROGRAM:
                self._drop_options()
            for axis in sorted(range(len(before.sizes)), key=lambda axis: -before.sizes[axis]):
                self._shrink_size(axis)
            self._drop_options()

    def _drop_options(self) -> None:
        for position in range(len(list(_simpler(self.best)))):
            self._take(list(_simpler(self.best))[position][1])

    def _take(self, candidate: Sketch) -> bool:
        if candidate not in self._known:
            self._known[candidate] = self._probe(candidate) if is_valid(candidate) else "other"
        if self._known[candidate] == "fails":
            self.best = candidate
        return self.best == candidate

    def _shrink_size(self, axis: int) -> None:
        size = self.best.sizes[axis]
        smallest = next(n for n in range(1, size + 1) if is_valid(self.best.resized(axis, n)))
        if self._take(self.best.resized(axis, smallest)):
            return
        # Halving finds faults that need an alignment; one less, those that need a total size.
        if not any(self._take(self.best.resized(axis, n)) for n in ((size + 1) // 2, size - 1) if n < size):
            return
        low = smallest if self.best.sizes[axis] < size - 1 else max(smallest, (size + 1) // 2)
        while (high := self.best.sizes[axis]) - low > 1:
            if not self._take(self.best.resized(axis, middle := (low + high) // 2)):
                low = middle

    def neighbour(self) -> tuple[str, Sketch | None]:
        """The nearest right call that differs from ``best`` in one thing, after that difference in words."""
        best, right = self.best, [sketch for sketch, outcome in self._known.items() if outcome == "right"]
        names = draws_of(best).size_names(best)
        found = [
            (abs(size / best.sizes[axis] - 1), f"{names[axis]} {size}", other)
            for other in right
            for axis, size in enumerate(other.sizes)
            if other == best.resized(axis, size)
        ]
        found += [(1, text, other) for text, other in _simpler(best) if other in right]
        return min(found, key=lambda entry: entry[0], default=(0, "", None))[1:]
