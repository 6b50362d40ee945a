"""Finds out by experiment along which axes an operator can be cut. It knows no operator.

A call is shrunk to a miniature. Dimensions of equal size are then guessed to be one axis, and the miniature
runs whole and in parts along it, on several kinds of random values. The axis holds if the parts always make
the whole.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from repro.internals.dispatcher import has_kernel, tree_flatten, tree_unflatten
from repro.oracle import checking, effects
from repro.records import Args, Call, TensorSpec, signature
from repro.runtime import experiments, prediction
from repro.runtime.planner import describe
from repro.runtime.settings import overrides

Place = tuple[int, int | None]  # a value's index, and its dimension. With None it is a number that is a size.
Axis = tuple[Place, ...]
# A result's parts lie side by side along this dimension, or add up to it, or each equal it.
Relation = int | Literal["sum", "same"]

UNIT = 32  # some kernels take only sizes that are multiples of it
_SHRUNK = {1: 7, UNIT: 3 * UNIT}  # a miniature's sizes, by their unit; primes, so that no period fits them
_SMALL, _LARGEST = 2**13, 2**24  # the elements that a miniature's largest tensor should have, and may have
_MOST_SIZES, _MOST_GUESSES = 7, 64  # the sizes that may be shrunk, and the axes that are tried for each size
_KINDS_OF_VALUES = ("uniform", "huge", "ties", "signed")
_INDICES = (torch.int32, torch.int64)
_CPU = torch.device("cpu")


@dataclass
class Flat:
    """A call whose arguments are in one list, with the items of their own lists."""

    op: str
    names: list[str]
    values: list[Any]
    tree: Any

    @classmethod
    def of(cls, call: Call) -> Flat:
        names = [name for name, x in call.args.items() for _ in tree_flatten(x)[0]]
        return cls(call.op, names, *tree_flatten(dict(call.args)))

    @property
    def call(self) -> Call:
        return Call(self.op, Args(tree_unflatten(self.values, self.tree)))

    @property
    def tensors(self) -> dict[int, Tensor]:
        return {at: x for at, x in enumerate(self.values) if isinstance(x, Tensor)}

    @property
    def numbers(self) -> dict[int, Any]:
        """Those that may be sizes or thresholds."""
        pairs = enumerate(zip(self.names, self.values, strict=True))
        return {at: x for at, (name, x) in pairs if type(x) in (int, float) and name not in ("dim", "dims")}

    @property
    def written(self) -> list[int]:
        names = effects.updated(self.call)
        return [at for at in self.tensors if self.names[at] in names]

    @property
    def device(self) -> torch.device:
        return next((x.device for x in self.tensors.values() if not x.is_cpu), _CPU)

    def with_own_generator(self, generator: torch.Generator) -> Flat:
        return self.but({at: generator for at, name in enumerate(self.names) if name == "generator"})

    def but(self, changes: Mapping[int, Any]) -> Flat:
        return replace(self, values=[changes.get(at, x) for at, x in enumerate(self.values)])

    def size(self, axis: Axis) -> int:
        at, dim = axis[0]
        return int(self.values[at].shape[dim])

    def part(self, pieces: Mapping[Axis, slice]) -> Flat:
        values = list(self.values)
        for axis, piece in pieces.items():
            for at, dim in axis:
                length = piece.stop - piece.start
                values[at] = length if dim is None else values[at].narrow(dim, piece.start, length)
        return replace(self, values=values)

    def run(self) -> list[Any]:
        """All that it returns or writes."""
        call = self.call
        return list(effects.outputs(call, signature.of(self.op)(call.args)))


def guesses(flat: Flat, size: int) -> Iterator[Axis]:
    """The axes of this size. Each has at most one dimension of a tensor. The widest come first."""
    choices = [[(at, dim) for dim, n in enumerate(x.shape) if n == size] for at, x in flat.tensors.items()]
    choices = [each for each in choices if each]
    numbers = [(at, None) for at, n in flat.numbers.items() if type(n) is int and n == size]

    def every() -> Iterator[Axis]:
        for count in range(len(choices), 0, -1):
            for some in _subsets(numbers):
                for tensors in itertools.combinations(choices, count):
                    yield from ((*dims, *some) for dims in itertools.product(*tensors))

    return itertools.islice(every(), _MOST_GUESSES)


def _subsets(items: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    return (each for count in range(len(items) + 1) for each in itertools.combinations(items, count))


def relations(
    whole: Sequence[Any], parts: Sequence[Sequence[Any]], sizes: Sequence[int]
) -> list[set[Relation]]:
    """For each result, the relations that these parts of it bear out."""
    return [_relations(x, pieces, sizes) for x, *pieces in zip(whole, *parts, strict=True)]


def _relations(whole: Any, parts: list[Any], sizes: Sequence[int]) -> set[Relation]:
    if not isinstance(whole, Tensor):
        return {"same"} if whole is None else set()
    found: set[Relation] = set()
    if all(x.shape == whole.shape for x in parts):
        if all(is_close(x, whole) for x in parts):
            found.add("same")
        if whole.itemsize > 1 and is_close(sum(map(widened, parts)), whole):
            found.add("sum")
    for dim, size in enumerate(whole.shape):
        shapes = [(*whole.shape[:dim], n, *whole.shape[dim + 1 :]) for n in sizes]
        fits = size == sum(sizes) and shapes == [x.shape for x in parts]
        if fits and all(map(is_close, parts, whole.split(list(sizes), dim))):
            found.add(dim)
    return found


def widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def is_close(got: Any, right: Tensor) -> bool:
    if not (right.is_floating_point() or right.is_complex()) or not right.numel():
        return torch.equal(got, right)
    share, got, right = torch.finfo(right.dtype).eps ** 0.5, widened(got), widened(right)
    largest = float(right.abs().nan_to_num(0, 0).max())
    return bool(torch.isclose(got, right, share, share * largest, equal_nan=True).all())


@dataclass
class Miniature:
    """A small call that is like a large one. Its methods are for use inside ``experiments.search``."""

    blank: Flat  # of meta tensors
    device: torch.device
    unit: int
    is_vetted: bool  # the meta kernel must take each call first, since no fork protects a GPU

    def _answer(self, question: object, experiment: Callable[[], Any]) -> Any:
        """Calls that differ only in a large size have one miniature, so they share the answers."""
        about = repr((question, describe(self.blank.call), self.device, self.unit))
        return experiments.answer(about, experiment, self.device == _CPU)

    def is_valid(self) -> bool:
        """Whether the operator takes it."""
        runs = (functools.partial(self._runs, kind) for kind in _KINDS_OF_VALUES[:2])
        return any(self._answer(at, run) for at, run in enumerate(runs))

    def _runs(self, kind: str) -> bool:
        return bool(self.run([self.filled(kind)]))

    def holds(self, axis: Axis, earlier: tuple[Axis, ...]) -> list[Relation] | None:
        """The relation of each result along this axis, or None if it cannot be cut there.

        Parts draw the whole's random numbers only if they follow one another in memory. So a random call
        keeps one place of each ``earlier`` axis.
        """
        thin = earlier if checking.is_random(self.blank.call) else ()
        pieces = dict.fromkeys(thin, slice(0, 1))
        return self._answer((axis, thin), lambda: self._try(axis, pieces))  # type: ignore[no-any-return]

    def _try(self, axis: Axis, thin: Mapping[Axis, slice]) -> list[Relation] | None:
        size = self.blank.size(axis)
        unit = self.unit if size > UNIT else 1
        possible: list[set[Relation]] = []
        shown: set[int] = set()  # the results whose values have been varied enough to prove something
        kinds = 0
        for kind in _KINDS_OF_VALUES:
            flat = self.filled(kind).part(thin)
            try:
                (whole,) = self.run([flat])
            except (RuntimeError, ValueError, IndexError):  # such values are not valid
                continue
            kinds += 1
            for first in {unit, (size // unit + 1) // 2 * unit}:
                parts = self.run([flat.part({axis: each}) for each in (slice(0, first), slice(first, size))])
                found = relations(whole, parts, (first, size - first))
                possible = [a & b for a, b in zip(found, possible or found, strict=True)]
                if not all(possible):
                    return None
                shown |= {at for at, each in enumerate(zip(*parts, strict=True)) if _is_varied(each)}
        chosen: list[Relation] = ["same" if "same" in each else min(each) for each in possible]
        proven = [at for at, each in enumerate(chosen) if each != "same" and at in shown]
        sums = {at for at, each in enumerate(chosen) if each == "sum"}
        if self.blank.written and not all(type(each) is int for each in chosen):
            return None  # what it changes in place must be changed once
        return chosen if kinds > 1 and proven and sums <= shown else None

    def filled(self, kind: str) -> Flat:
        """A value may be an index or a coordinate, even a float, so only the first tensor's are large."""
        generator, values = torch.Generator().manual_seed(_KINDS_OF_VALUES.index(kind)), dict[int, Tensor]()
        for at, x in self.blank.tensors.items():
            draws = torch.rand(x.shape, dtype=torch.complex128, generator=generator, device=_CPU)
            draws = draws if x.is_complex() else draws.real
            if x.dtype in _INDICES:  # some count from 1, as pivots do
                draws = draws * 2 // 1 + (kind in ("uniform", "signed"))
            elif not (x.is_floating_point() or x.is_complex()):
                draws = draws * (2 if x.dtype is torch.bool else 100) // 1
            elif kind == "ties":
                draws = (draws.real * 16).floor() / 16
            elif kind != "uniform":
                draws = draws if values else (draws - 0.5) * (1000 if kind == "huge" else 0.1)
                for dim, n in enumerate(x.shape):  # so that the parts differ in their range and their mean
                    draws.movedim(dim, -1).mul_(torch.linspace(0.3, 1, n, device=_CPU))
            if kind in ("uniform", "ties") and not values and x.dim() > 1 and x.shape[-1] == x.shape[-2]:
                draws.diagonal(0, -2, -1).add_(x.shape[-1])  # a matrix may have to be positive definite
            values[at] = torch.empty_like(x, device=self.device).copy_(draws)
        return self.blank.but(values)

    def run(self, calls: Sequence[Flat]) -> list[list[Any]]:
        """One after the other, with random numbers of their own."""
        generator, results = torch.Generator(self.device).manual_seed(0), []
        for flat in calls:
            if self.is_vetted and prediction.blank_results(flat.call) is None:
                raise ValueError("the meta kernel refuses it")
            room = 4 * max(x.numel() for x in self.blank.tensors.values()) + 4096
            copies = {at: _padded(x, room) for at, x in flat.tensors.items()}
            results.append(flat.but(copies).with_own_generator(generator).run())
            if not all(is_close(copies[at], flat.values[at]) for at in copies.keys() - flat.written):
                raise TypeError("it changes a tensor, and its schema does not say so")
        return results


def _padded(x: Tensor, room: int) -> Tensor:
    """A copy with zeros behind it. A kernel that trusts a wrongly guessed shape reads those, and no more."""
    strides = TensorSpec.dense(x.shape, "", TensorSpec.of(x).order).strides
    return x.new_zeros(x.numel() + room).as_strided(x.shape, strides).copy_(x)


def _is_varied(parts: Sequence[Any]) -> bool:
    if not all(isinstance(x, Tensor) and widened(x).any() for x in parts):
        return False
    values = torch.cat([widened(x).flatten() for x in parts])
    values = values[values.isfinite()]
    return bool((values != values[:1]).any())


def miniature_of(flat: Flat, has_meta: bool) -> Miniature | None:
    """The first that the operator takes. A GPU cannot go on after a bad index, so it is the last resort."""
    ways = []
    if has_kernel(signature.of(flat.op).operator.name(), "CPU", "CompositeExplicitAutograd"):
        ways += [(_CPU, True, 1), (_CPU, False, 1), (_CPU, False, UNIT)]
    plain = all(x.is_floating_point() or x.dtype is torch.int8 for x in flat.tensors.values())
    if flat.device != _CPU and plain and len(set(flat.names)) == len(flat.names):  # no indices, and no lists
        ways += [(flat.device, False, 1), (flat.device, False, UNIT)]
    for (device, widened, unit), modest in itertools.product(ways, (True, False)):
        miniatures = (
            Miniature(blank, device, unit, has_meta and device != _CPU)
            for blank in _shrunk(flat, widened, unit, modest)
        )
        if found := next(filter(Miniature.is_valid, miniatures), None):
            return found
    return None


def _shrunk(flat: Flat, widened: bool, unit: int, modest: bool) -> Iterator[Flat]:
    """Meta tensors with some of the large sizes made small: as few as will do, since sizes may be related.

    With ``modest``, the other numbers are made small too. Else the miniature might not reach a shift, an
    offset or a threshold that the real call does.
    """
    sizes = {n for x in flat.tensors.values() for n in x.shape}
    large = sorted((n for n in sizes if n > _SHRUNK[unit]), reverse=True)[:_MOST_SIZES]
    others = {at: n for at, n in flat.numbers.items() if modest and abs(n) > 3 and n not in sizes}
    others = {at: type(n)(math.copysign(3, n)) for at, n in others.items() if math.isfinite(n)}

    def blank(new: Mapping[int, int]) -> Flat:
        numbers = {at: new.get(n, n) for at, n in flat.numbers.items() if type(n) is int}
        tensors = {at: _blank(x, lambda n: new.get(n, n), widened) for at, x in flat.tensors.items()}
        return flat.but(numbers | others | tensors)

    def elements(new: Mapping[int, int]) -> int:
        return max(math.prod(new.get(n, n) for n in x.shape) for x in flat.tensors.values())

    # The largest size is always shrunk if it can be, since a result may have its square.
    options = [new for each in _subsets(large) for new in _new_sizes(each, _SHRUNK[unit])]
    enough, most = min(_SMALL, overrides().limit // 8), min(_LARGEST, overrides().limit - 2)
    options.sort(
        key=lambda new: (max(elements(new), enough), max({*large} - {*new}, default=0) ** 2 > enough)
    )
    for new in options:
        if elements(new) <= most and not prediction.makes_large((found := blank(new)).call):
            yield found


def _new_sizes(sizes: Sequence[int], small: int) -> Iterator[dict[int, int]]:
    """All alike, or with the ratios or the differences that they have."""
    yield dict.fromkeys(sizes, small)
    if len(sizes) > 1 and (common := math.gcd(*sizes)) > small:
        yield {n: n // common * small for n in sizes}
    if len(sizes) > 1 and max(sizes) - min(sizes) < UNIT:
        yield {n: n - min(sizes) + small for n in sizes}


def _blank(x: Tensor, size: Callable[[int], int], widened: bool) -> Tensor:
    wide = torch.complex128 if x.is_complex() else torch.float64 if x.is_floating_point() else x.dtype
    shape, order = list(map(size, x.shape)), TensorSpec.of(x).order
    return torch.empty_permuted(shape, order, dtype=wide if widened else x.dtype, device="meta")
