"""A function with no definition here, as lazy arrays: it runs in float64 on slabs of its arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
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


class Slabwise:
    """One call of ``function``, whose results have the shapes of the tensors in ``like``.

    ``load`` prepares a slab for it; a tensor that ``cut`` does not label is loaded whole.
    ``temporaries`` is the memory that it takes, relative to its largest tensor.
    """

    def __init__(
        self,
        function: Callable[[Args], Any],
        cut: Cut,
        args: Args,
        ev: Evaluation,
        like: Sequence[Tensor | None],
        load: Callable[[Tensor], Tensor],
        temporaries: float = 1,
    ) -> None:
        self._cut, self._evaluation, self._like, self._temporaries = cut, ev, like, temporaries
        given = [(x, cut.operands.get(name)) for name, x in args.items()]
        given += zip(like, cut.results, strict=False)
        self._labelled = [pair for x, labels in given for pair in _pairs(x, labels)]
        self._extents = extents = dict[Hashable, int]()
        for x, labels in self._labelled:
            for axis, size in zip(labels, x.shape, strict=True):
                if axis is not None and extents.get(axis, 1) == 1:
                    extents[axis] = size
        if self._elements((1,) * len(extents)) > MAX_SLAB * temporaries:
            raise CannotCheck(f"it cannot be cut into slabs of under 2^{MAX_SLAB.bit_length() - 1} elements")

        def results(box: Box) -> list[Any]:
            return tree_leaves(function(slabs_of(args, cut, dict(zip(extents, box, strict=True)), load)))

        self._results = Lazy(ev, tuple(extents.values()), results)  # so that all results share one run

    def arrays(self) -> list[Lazy | None]:
        return [None if x is None else self._array(index, x.shape) for index, x in enumerate(self._like)]

    def _elements(self, sizes: Sizes) -> float:
        tile = dict(zip(self._extents, sizes, strict=True))
        counts = (
            math.prod(min(tile.get(axis, size), size) for axis, size in zip(labels, x.shape, strict=True))
            for x, labels in self._labelled
        )
        return max(counts, default=0) * self._temporaries

    def _array(self, index: int, shape: Sizes) -> Lazy:
        given = self._cut.results[index] if index < len(self._cut.results) else None
        labels = _axes(given, len(shape))
        rows = [dim for dim, axis in enumerate(labels) if axis is None]

        def compute(box: Box) -> Tensor:
            region = tuple(slice(0, shape[dim]) if dim in rows else piece for dim, piece in enumerate(box))
            parts = self._parts(index, labels, region, repeated=given is None)
            return assembled(region, parts, self._cut.combine)[boxes.relative(box, region)]

        return Lazy(self._evaluation, shape, compute, rows)

    def _parts(self, index: int, labels: Labels, region: Box, repeated: bool) -> Iterator[tuple[Box, Tensor]]:
        """A ``repeated`` result is the same for every slab."""
        own = dict(zip(labels, region, strict=True))
        whole = tuple(own.get(axis, slice(0, 1 if repeated else n)) for axis, n in self._extents.items())
        room = max(self._evaluation.slab, int(self._elements((1,) * len(whole))))
        sizes = boxes.fit(boxes.sizes_of(whole), self._elements, room)
        for box in boxes.cut(whole, sizes) if all(sizes) else [whole]:
            named = dict(zip(self._extents, box, strict=True))
            place = tuple(named.get(axis, piece) for axis, piece in zip(labels, region, strict=True))
            part = self._results.at(box)[index]
            if not isinstance(part, Tensor) or part.shape != boxes.sizes_of(place):
                raise CannotCheck(f"result {index} and its reference differ in shape")
            if self._cut.averaged:
                part = part * (math.prod(boxes.sizes_of(box)) / math.prod(self._extents.values()))
            yield place, part.to(self._evaluation.device)


def slabs_of(args: Args, cut: Cut, box: Mapping[Hashable, slice], load: Callable[[Tensor], Tensor]) -> Args:
    """The arguments, with the part of each tensor that lies in the box."""
    return Args({name: _slab(x, cut.operands.get(name), box, load) for name, x in args.items()})


def _slab(value: Any, labels: Any, box: Mapping[Hashable, slice], load: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, list | tuple) and labels:
        return [_slab(item, own, box, load) for item, own in zip(value, labels, strict=True)]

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
