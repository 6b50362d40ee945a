"""Splits a call of an operator that has no cut of its own, along the axes that ``trials`` finds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from repro.internals.dispatcher import has_kernel, kernel_of, tree_flatten, tree_unflatten
from repro.internals.threads import without_bypass
from repro.oracle import checking, effects
from repro.oracle.definitions import others
from repro.records import Call, TensorSpec, signature
from repro.runtime import experiments, overlap, prediction, trials
from repro.runtime.native import Declined
from repro.runtime.planner import plan_for
from repro.runtime.settings import overrides
from repro.runtime.split import Along, Axes, Box, Kernel, Tile, length, place, split
from repro.runtime.splitter import write
from repro.runtime.trials import UNIT, Axis, Flat, Relation

LIBRARIES = ("aten", "torchvision")  # whose operators may be tried out; another's could do anything
NO_CUT = "no way to cut it has passed the trials"
_SLAB = 2**25  # elements of one tensor; a kernel's own temporaries may be many times that
_MOST_TENSORS = 32  # of one call; with more there would be too many guesses
_SHAPE_DEPENDS_ON_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def may_try(op: str) -> bool:
    return op.partition(".")[0] in LIBRARIES


@torch.no_grad()
def run(call: Call) -> Any:
    """Returns and writes what the operator does. Raises ``Declined`` before anything is written."""
    own = signature.of(call.op)
    if not may_try(call.op):
        raise Declined("another library's operator is split only once repro.register knows it")
    if has_kernel(name := own.operator.name(), "CompositeExplicitAutograd") and has_kernel(
        name, "CPU", "CUDA"
    ):
        positional, keywords = own.spread(call.args)
        with without_bypass():  # torch's kernel for other devices is made of operators, and each is guarded
            return kernel_of(own.operator, "CompositeExplicitAutograd")(*positional, **keywords)
    if not own.schema.returns and len(items := others.items(call)) > 1:  # such as an optimizer's step
        with without_bypass():
            for item in items:
                own(item.args)
        return None
    plain = effects.functional(call) if own.outs else call
    flat, known = Flat.of(plain), plan_for(call, fast=False).launch_cache
    if "derived" not in known:
        known["derived"] = None if effects.outs(plain) else _derive(flat)
    if not (cut := known["derived"]):
        raise Declined(NO_CUT)
    if not own.outs:
        return cut.run(flat)
    results = tree_flatten(cut.run(flat))[0]
    return write(call, results, lambda _: results)


@dataclass
class _Derived:
    """The axes of one kind of call, in the order in which they are best cut."""

    results: list[Any]  # meta tensors, or None
    relations: dict[Axis, list[Relation]] = field(default_factory=dict)  # of each result
    sizes: dict[Axis, int] = field(default_factory=dict)
    steps: dict[Axis, int] = field(
        default_factory=dict
    )  # a box counts these; the last one takes the rest too
    written: dict[int, int] = field(default_factory=dict)  # for each result that is an argument, its index
    returned: Any = None  # how the operator nests its results

    @property
    def extents(self) -> Tile:
        return {axis: size // self.steps[axis] for axis, size in self.sizes.items()}

    def corner(self, tile: Mapping[Any, int]) -> Box:
        """The last box. It has one step along the axes that are not given."""
        return {axis: slice(n - tile.get(axis, 1), n) for axis, n in self.extents.items()}

    def pieces(self, box: Box) -> dict[Axis, slice]:
        return dict(
            zip(self.sizes, place(self.extents, list(map(self._label, self.sizes)), box), strict=True)
        )

    def _label(self, axis: Axis) -> Along:
        return Along(axis, self.steps[axis], self.sizes[axis])

    def _axes_of(self, index: int) -> dict[int, Axis]:
        """Those along which a result lies, by its dimensions."""
        return {dim: axis for axis, each in self.relations.items() if isinstance(dim := each[index], int)}

    def labels(self, index: int) -> list[Any]:
        along = self._axes_of(index)
        return [self._label(along[dim]) if dim in along else None for dim in range(self.results[index].dim())]

    def blank(self, index: int, part: Tensor) -> Tensor:
        """The whole result of which this is a part."""
        along = self._axes_of(index)
        shape = [self.sizes[along[dim]] if dim in along else n for dim, n in enumerate(part.shape)]
        return torch.empty_permuted(shape, TensorSpec.of(part).order, dtype=part.dtype, device="meta")

    def elements(self, flat: Flat, tile: Mapping[Any, int]) -> list[float]:
        """Of each tensor, in the largest box."""
        pieces = self.pieces(self.corner(tile))
        shares = {axis: length(piece) / self.sizes[axis] for axis, piece in pieces.items()}
        return [x.numel() for x in flat.part(pieces).tensors.values()] + [
            x.numel() * math.prod(shares[axis] for axis in self._axes_of(at).values())
            for at, x in enumerate(self.results)
            if x is not None
        ]

    def largest(self, flat: Flat, tile: Mapping[Any, int] | None = None) -> float:
        return max(self.elements(flat, tile or {}))

    def run(self, flat: Flat) -> Any:
        tensors, device = flat.tensors, flat.device
        for at in self.written.values():
            rest = (x for other, x in tensors.items() if other != at)
            if overlap.overlaps_itself(tensors[at]) or any(overlap.overlaps(x, tensors[at]) for x in rest):
                raise Declined("it writes to a tensor that shares memory")
        out = [
            None if x is None or at in self.written else torch.empty_like(x, device=device)
            for at, x in enumerate(self.results)
        ]
        for at, argument in self.written.items():
            out[at] = tensors[argument]
        repeated: dict[Any, Tensor] = {}  # by where they lie, the parts that later boxes must give again

        def compute(box: Box, kernel: Kernel) -> Sequence[Any]:
            with without_bypass():  # the kernel may call other operators on larger temporaries
                parts = _loaded(flat.part(self.pieces(box))).run()
            for at, part in enumerate(parts):
                same = [axis for axis, each in self.relations.items() if each[at] == "same"]
                if part is not None and same:
                    key = at, *(box[axis].start for axis in self.relations if axis not in same)
                    first = repeated.setdefault(key, part)
                    if not trials.is_close(part, first):
                        raise Declined("its slabs disagree")
                    parts[at] = part if first is part else torch.zeros_like(part)  # the splitter adds them
            return parts

        axes = Axes(
            self.extents,
            [None if x is None else self.labels(at) for at, x in enumerate(self.results)],
            compute,
            lambda tile: self.elements(flat, tile),
            torch.uint8,  # so that the budget counts elements
        )
        try:
            split(axes, Kernel(budget=_budget()), out)
        except RuntimeError as error:
            if self.written or isinstance(error, torch.OutOfMemoryError | Declined):
                raise
            raise Declined("torch refuses a slab of it") from error
        return (
            None if self.returned is None else tree_unflatten(out[: self.returned.num_leaves], self.returned)
        )


def _budget() -> int:
    return min(overrides().limit // 4, _SLAB)


def _loaded(flat: Flat) -> Flat:
    """With no gaps in its tensors, and with copies of those that it writes."""
    kernel, written = Kernel(), flat.written
    return flat.but({at: x.clone() if at in written else kernel.load(x) for at, x in flat.tensors.items()})


def _derive(flat: Flat) -> _Derived | None:
    call, tensors = flat.call, list(flat.tensors.values())
    is_random = checking.is_random(call)
    if _SHAPE_DEPENDS_ON_VALUES & {*signature.of(call.op).operator.tags} or (
        is_random and "generator" not in call.args
    ):
        return None
    if (
        not 0 < len(tensors) <= _MOST_TENSORS
        or len(prediction.dense_tensors(tensors)) < len(tensors)
        or not all(map(Tensor.numel, tensors))
    ):
        return None
    if any(x.is_cuda for x in tensors) and torch.cuda.is_current_stream_capturing():
        raise Declined("it first ran while a CUDA graph was captured")
    blanks = prediction.blank_results(call) or []
    try:
        cut = experiments.search(lambda: _by_trials(flat, blanks))
    except OSError as error:
        raise Declined(f"there is no process for its trials: {error}") from error
    if not cut.relations or cut.largest(flat) >= overrides().limit - 1:
        return None
    for axis, size in cut.sizes.items():  # aligned slabs, where that leaves them small enough
        aligned = replace(cut, steps=cut.steps | {axis: UNIT})
        cut = aligned if size >= 4 * UNIT and aligned.largest(flat) <= _budget() else cut
    try:
        return cut if _holds_on_real_values(cut, flat) and cut.largest(flat) < overrides().limit - 1 else None
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, IndexError):
        return None


def _by_trials(flat: Flat, blanks: list[Any]) -> _Derived:
    """With as many axes as its slabs need."""
    cut = _Derived(blanks)
    if not (miniature := trials.miniature_of(flat, has_meta=bool(blanks))):
        return cut
    for axis in _guesses(flat, signature.tensors_of([flat.values, blanks])):
        is_free = all(set(axis).isdisjoint(each) for each in cut.relations)
        if is_free and (relations := miniature.holds(axis, tuple(cut.relations))):
            size = cut.sizes[axis] = flat.size(axis)
            cut.relations[axis], cut.steps[axis] = relations, miniature.unit if size > UNIT else 1
            if cut.largest(flat) <= _budget():
                break
    return cut


def _guesses(flat: Flat, tensors: Sequence[Tensor]) -> Iterator[Axis]:
    """For each size of the largest tensors, from the outermost in memory."""
    ranked = sorted(tensors, key=lambda x: -max(x.numel(), TensorSpec.of(x).span))
    large = [x for x in ranked if x.numel() > _budget() or x is ranked[0]]
    for size in dict.fromkeys(x.shape[dim] for x in large for dim in TensorSpec.of(x).order):
        yield from trials.guesses(flat, size) if size > 1 else ()


def _holds_on_real_values(cut: _Derived, flat: Flat) -> bool:
    """The last trial: the real kernel, on the far corner of the call. It also shows the results' form."""
    seeded = flat.with_own_generator(torch.Generator(flat.device))
    for number, (axis, relations) in enumerate(cut.relations.items()):
        two = {axis: min(cut.extents[axis], 2)}
        box = cut.corner(two if cut.largest(flat, two) < overrides().limit - 1 else {})
        corner = _loaded(seeded.part(cut.pieces(box)))
        returned = signature.of(flat.op)(corner.call.args)
        whole = effects.outputs(corner.call, returned)
        if number == 0:
            cut.results = [None if x is None else cut.blank(at, x) for at, x in enumerate(whole)]
            cut.written = {
                at: own for at, x in enumerate(whole) for own in flat.written if x is corner.values[own]
            }
            cut.returned = None if returned is None else tree_flatten(returned)[1]
        if length(box[axis]) == 2 and not checking.is_random(flat.call):
            halves = [
                cut.pieces(box | {axis: slice(at, at + 1)}) for at in range(box[axis].start, box[axis].stop)
            ]
            parts = [_loaded(flat.part(each)).run() for each in halves]
            found = trials.relations(whole, parts, [length(each[axis]) for each in halves])
            if not all(each in possible for each, possible in zip(relations, found, strict=True)):
                return False
    return True
