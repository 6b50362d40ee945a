"""A function with no definition here, as lazy arrays: it runs in float64 on slabs of its arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from repro.internals.dispatcher import tree_leaves, tree_map_only
from repro.oracle import boxes
from repro.oracle.boxes import Box, Sizes
from repro.oracle.lazy import Evaluation, Lazy, assembled
from repro.oracle.outcome import CannotCheck
from repro.records import Args, Cut
from repro.records.cut import Labels

MAX_SLAB = 2**27  # elements that the function takes at once, where its axes cannot be cut smaller


@dataclass(frozen=True)
class Slabwise:
    """A formula. With no labels, the function gets its arguments whole."""

    function: Callable[[Args], Any]
    cut: Cut
    on_cpu: bool = False  # the function must get its tensors there
    temporaries: float = 1  # the memory that it takes, relative to its largest tensor
    promotes: bool = False  # it gets integers as float64 too

    def __call__(self, args: Args, evaluation: Evaluation) -> list[Lazy | None]:
        return self.arrays(args, evaluation, evaluation.results)

    def arrays(self, args: Args, evaluation: Evaluation, like: Sequence[Tensor | None]) -> list[Lazy | None]:
        """For results in the shapes of these tensors."""
        call = _Call(self, args, evaluation, like)
        return [
            None if result is None else call.array(index, result.shape) for index, result in enumerate(like)
        ]


class _Call:
    def __init__(self, formula: Slabwise, args: Args, evaluation: Evaluation, like: Sequence[Any]) -> None:
        self._formula, self._args, self._evaluation, self._key = formula, args, evaluation, object()
        self._labelled = [
            pair for name, x in args.items() for pair in _pairs(x, formula.cut.operands.get(name))
        ]
        self._labelled += [
            pair for x, labels in zip(like, formula.cut.results, strict=False) for pair in _pairs(x, labels)
        ]
        self._extents: dict[Hashable, int] = {}
        for x, labels in self._labelled:
            for axis, size in zip(labels, x.shape, strict=True):
                if axis is not None and self._extents.get(axis, 1) == 1:
                    self._extents[axis] = size
        if self._elements((1,) * len(self._extents)) > MAX_SLAB * formula.temporaries:
            raise CannotCheck(f"it cannot be cut into slabs of under 2^{MAX_SLAB.bit_length() - 1} elements")

    def _elements(self, sizes: Sizes) -> float:
        tile = dict(zip(self._extents, sizes, strict=True))
        counts = (
            math.prod(min(tile.get(axis, size), size) for axis, size in zip(labels, x.shape, strict=True))
            for x, labels in self._labelled
        )
        return max(counts, default=0) * self._formula.temporaries

    def array(self, index: int, shape: Sizes) -> Lazy:
        given = self._formula.cut.results[index] if index < len(self._formula.cut.results) else None
        labels = _axes(given, len(shape))

        def compute(box: Box) -> Tensor:
            region = tuple(
                piece if axis is not None else slice(0, size)
                for piece, axis, size in zip(box, labels, shape, strict=True)
            )
            parts = self._parts(index, labels, region, repeated=given is None)
            return assembled(region, parts, self._formula.cut.combine)[boxes.relative(box, region)]

        return Lazy(
            self._evaluation, shape, compute, [dim for dim, axis in enumerate(labels) if axis is None]
        )

    def _parts(self, index: int, labels: Labels, region: Box, repeated: bool) -> Iterator[tuple[Box, Tensor]]:
        """A ``repeated`` result is the same for every slab."""
        own = dict(zip(labels, region, strict=True))
        whole = tuple(
            own.get(axis, slice(0, 1 if repeated else size)) for axis, size in self._extents.items()
        )
        room = max(self._evaluation.slab, int(self._elements((1,) * len(whole))))
        sizes = boxes.fit(boxes.sizes_of(whole), self._elements, room)
        for box in boxes.cut(whole, sizes) if all(sizes) else [whole]:
            named = dict(zip(self._extents, box, strict=True))
            place = tuple(named.get(axis, piece) for axis, piece in zip(labels, region, strict=True))
            part = self._results(box)[index]
            if not isinstance(part, Tensor) or part.shape != boxes.sizes_of(place):
                raise CannotCheck(f"result {index} and its reference differ in shape")
            if self._formula.cut.averaged:
                part = part * (math.prod(boxes.sizes_of(box)) / math.prod(self._extents.values()))
            yield place, part.to(self._evaluation.device)

    def _results(self, box: Box) -> Sequence[Any]:
        latest, named = self._evaluation.latest, dict(zip(self._extents, box, strict=True))
        if self._key not in latest or latest[self._key][0] != box:
            operands = self._formula.cut.operands
            slabs = {
                name: slab_of(x, operands.get(name), named, self._load) for name, x in self._args.items()
            }
            latest[self._key] = box, tree_leaves(self._formula.function(Args(slabs)))
        return latest[self._key][1]  # type: ignore[no-any-return]

    def _load(self, slab: Tensor) -> Tensor:
        wide = self._evaluation.widen(slab.double() if self._formula.promotes else slab)
        return wide.cpu() if self._formula.on_cpu else wide


def slab_of(value: Any, labels: Any, box: Mapping[Hashable, slice], load: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, list | tuple) and labels:
        return [slab_of(item, own, box, load) for item, own in zip(value, labels, strict=True)]

    def slab(x: Tensor) -> Tensor:
        dims = zip(_axes(labels, x.dim()), x.shape, strict=True)
        return load(x[tuple(box.get(axis, slice(None)) if size != 1 else slice(None) for axis, size in dims)])

    return tree_map_only(Tensor, slab, value)


def _axes(labels: Labels | None, rank: int) -> list[Hashable]:
    return [None if axis == "." else axis for axis in labels] if labels else [None] * rank


def _pairs(value: Any, labels: Any) -> list[tuple[Tensor, Labels]]:
    if isinstance(value, list | tuple) and labels:
        return [pair for item, own in zip(value, labels, strict=True) for pair in _pairs(item, own)]
    return [(x, _axes(labels, x.dim())) for x in tree_leaves(value) if isinstance(x, Tensor)]
