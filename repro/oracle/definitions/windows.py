"""Interpolation, padding and pooling, one spatial dimension after another, and their gradients."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from repro.oracle import boxes
from repro.oracle.addressing import scattered, unraveled
from repro.oracle.boxes import Box, sizes_of
from repro.oracle.definitions import taps
from repro.oracle.definitions.taps import Filter, Taps
from repro.oracle.interpreter import without_rounding
from repro.oracle.lazy import Evaluation, Lazy, apply
from repro.oracle.table import Results, defines
from repro.records import Args, Call

_LINK_TEMPORARIES = 8  # arrays of one number for each link
_NO_PLACE = math.inf


class _Links(NamedTuple):
    """Pairs of a place that is made and one that it is made from, in the order of the latter."""

    made: Tensor
    read: Tensor
    weights: Tensor | None


class _Dimension:
    """Applies the taps along one dimension of an array. ``backward`` goes from the outputs to the inputs."""

    def __init__(self, source: Lazy, dim: int, own: Taps, backward: bool) -> None:
        self._source, self._dim, self._taps, self._backward = source, dim, own, backward
        self.shape = (*source.shape[:dim], own.inputs if backward else own.outputs, *source.shape[dim + 1 :])
        room = max(source.evaluation.slab // _LINK_TEMPORARIES, 1)
        self._blocks = list(boxes.runs((own.outputs, own.width), room))
        # The first and last place that each block makes. Backward, it is known once the block has been seen.
        self._reach = [(0, math.inf) if backward else (at.start, at.stop - 1) for at, _ in self._blocks]
        self._latest: tuple[int, _Links] | None = None

    def _links(self, number: int) -> _Links:
        if self._latest is None or self._latest[0] != number:
            device = self._source.evaluation.device
            outputs, numbers = (torch.arange(at.start, at.stop, device=device) for at in self._blocks[number])
            inputs, weights = self._taps.at(outputs[:, None], numbers)
            used = inputs >= 0
            made, read = outputs[:, None].expand_as(used)[used], inputs[used]
            if self._backward:
                made, read = read, made
                self._reach[number] = (int(made.min()), int(made.max())) if len(made) else (0, -1)
            read, order = read.sort()
            weights = None if weights is None else weights.expand_as(used)[used][order]
            self._latest = number, _Links(made[order], read, weights)
        return self._latest[1]

    def _pieces(self, wanted: slice, most: int) -> Iterator[tuple[slice, _Links]]:
        """Spans of the source, with their links to the wanted places. Neither is longer than ``most``."""
        for number, (first, last) in enumerate(self._reach):
            if last < wanted.start or first >= wanted.stop:
                continue
            links = self._links(number)
            chosen = ((links.made >= wanted.start) & (links.made < wanted.stop)).nonzero()[:, 0]
            read, at = links.read[chosen], 0
            while at < len(chosen):
                start = int(read[at])
                stop = min(at + most, int(torch.searchsorted(read, start + most)))
                part = chosen[at:stop]
                weights = None if links.weights is None else links.weights[part]
                span = slice(start, int(read[stop - 1]) + 1)
                yield span, _Links(links.made[part] - wanted.start, read[at:stop] - start, weights)
                at = stop

    def _terms(self, box: Box) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        dim, after = self._dim, [1] * (len(box) - 1 - self._dim)
        others = math.prod(sizes_of(box)) // sizes_of(box)[dim]
        with without_rounding():
            pieces = list(self._pieces(box[dim], max(self._source.evaluation.slab // others, 1)))
        for span, (made, read, weights) in pieces:
            values = self._source.at((*box[:dim], span, *box[dim + 1 :])).index_select(dim, read)
            yield made, values, None if weights is None else weights.view(-1, *after)

    def sums(self) -> Lazy:
        ev = self._source.evaluation

        def compute(box: Box) -> Tensor:
            total = None
            for made, values, weights in self._terms(box):
                values = values if weights is None else values * weights
                total = values.new_zeros(sizes_of(box)) if total is None else total
                total.index_add_(self._dim, made, values)
            return ev.full((), 0).at(()).expand(sizes_of(box)) if total is None else total  # type: ignore[no-any-return]

        return Lazy(ev, self.shape, compute)

    def maxima(self) -> Lazy:
        """Of complex numbers: the largest real part, and among its equals the smallest imaginary one."""
        ev, dim = self._source.evaluation, self._dim

        def compute(box: Box) -> Tensor:
            best = torch.full(sizes_of(box), -math.inf, dtype=torch.float64, device=ev.device)
            ranks = torch.full_like(best, _NO_PLACE)
            for made, terms, _ in self._terms(box):
                places = made.view(-1, *[1] * (len(box) - 1 - dim)).expand(terms.shape)
                before, best = best, best.scatter_reduce(dim, places, terms.real, "amax")
                own = torch.where(terms.real == best.index_select(dim, made), terms.imag, _NO_PLACE)
                ranks = torch.where(before == best, ranks, _NO_PLACE).scatter_reduce(dim, places, own, "amin")
            return torch.complex(best, ranks)

        return Lazy(ev, self.shape, compute)


def _rank(name: str) -> int:
    return int(re.findall(r"(\d)d", name)[0])


def _sizes(name: str, args: Args) -> Sequence[int]:
    """The spatial ones of the forward call's input."""
    return (args.get("input_size") or args.input.shape)[-_rank(name) :]  # type: ignore[no-any-return]


def _summed(args: Args, ev: Evaluation, all_taps: Sequence[Taps], sizes: bool = False) -> Lazy:
    backward = "grad_output" in args
    x = ev.array(args.grad_output if backward else args.input)
    x = apply(torch.abs, x) if sizes else x
    for dim, own in reversed(list(enumerate(all_taps, len(x.shape) - len(all_taps)))):
        x = _Dimension(x, dim, own, backward).sums()
    return x  # type: ignore[no-any-return]


def _both_ways(*names: str) -> list[str]:
    return [f"{name}{way}" for name in names for way in ("", "_backward")]


def _has_elements(args: Args) -> bool:
    return bool((args.grad_output if "grad_output" in args else args.input).numel())


_FILTERS = {
    **{f"upsample_nearest{rank}d": Filter(1, centred=False) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": Filter(1) for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), Filter(2)),
    "upsample_bicubic2d": Filter(4),
    "_upsample_bilinear2d_aa": Filter(2, antialias=True),
    "_upsample_bicubic2d_aa": Filter(4, antialias=True),
}
_WEIGHTED = [name for name, kind in _FILTERS.items() if kind.points > 1]
_REFLECTIONS = _both_ways(*(f"reflection_pad{rank}d" for rank in (1, 2, 3)))


def _roundings(call: Call) -> float:
    """The backward kernels add in the gradient's own dtype. ``terms`` are added for a typical input."""
    args, rank = call.args, _rank(call.family)
    if not call.is_backward:
        return 2 if call.family in _AVERAGES or call.family in _WEIGHTED else 0
    if "kernel_size" in args:
        lists = args.kernel_size, args.get("dilation") or 1, args.stride or args.kernel_size
        size, gap, step = (np.broadcast_to(each, rank) for each in lists)
        terms = (gap * (size - 1) + 1) / step
    elif "padding" in args:
        terms = 1 if call.family in _REFLECTIONS else 1 + np.reshape(args.padding, (-1, 2)).max(1)
    else:
        terms = args.grad_output.shape[-rank:] / np.maximum(_sizes(call.family, args), 1)
    return 2 + min(float(np.maximum(terms, 1).prod()), 256) * 2**rank


def _weighs_integers(call: Call) -> str | None:
    rounds = call.family in _WEIGHTED and not call.args.input.is_floating_point()
    return "it rounds to whole numbers between its passes" if rounds else None


@defines(*_both_ways(*_FILTERS), where=_has_elements, roundings=_roundings, unchecked=_weighs_integers)
def interpolation(name: str, args: Args, ev: Evaluation) -> Results:
    kind = _FILTERS[name.removesuffix("_backward")]
    axes = [taps.Interpolation(kind, args, dim, size) for dim, size in enumerate(_sizes(name, args))]
    result = _summed(args, ev, [each.taps() for each in axes])
    most = _summed(args, ev, [each.taps(doubtful=True, sizes=True) for each in axes], sizes=True)
    exact = _summed(args, ev, [each.taps(sizes=True) for each in axes], sizes=True)
    result.slack = apply(lambda most, exact: (most - exact).abs().nan_to_num(math.inf), most, exact)
    return [result]


_REPLICATIONS = _both_ways(*(f"replication_pad{rank}d" for rank in (1, 2, 3)))


@defines(*_REFLECTIONS, *_REPLICATIONS, where=_has_elements, roundings=_roundings)
def padding(name: str, args: Args, ev: Evaluation) -> Results:
    sizes = enumerate(_sizes(name, args))
    return [_summed(args, ev, [taps.padding(args, dim, size, name in _REFLECTIONS) for dim, size in sizes])]


def _pooling_taps(name: str, args: Args) -> list[Taps]:
    sizes, rank = _sizes(name, args), _rank(name)
    if "kernel_size" in args:
        return [taps.sliding(args, dim, size, rank) for dim, size in enumerate(sizes)]
    counts = args.grad_output.shape[-rank:] if "grad_output" in args else args.output_size
    return [taps.adaptive(*pair) for pair in zip(sizes, counts, strict=True)]


_AVERAGES = _both_ways("avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")


@defines(*_AVERAGES, where=_has_elements, roundings=_roundings)
def average(name: str, args: Args, ev: Evaluation) -> Results:
    result = _summed(args, ev, _pooling_taps(name, args))
    if not args.input.is_floating_point():  # a quotient that is whole must not be truncated to the one below
        result = apply(lambda x: (x * (1 + 2.0**-40)).trunc(), result)
    return [result]


_MAXIMA = ("max_pool2d_with_indices", "max_pool3d_with_indices", "adaptive_max_pool2d", "adaptive_max_pool3d")


@defines(*_MAXIMA, where=_has_elements, roundings=0)
def maximum(name: str, args: Args, ev: Evaluation) -> Results:
    """Of equal values the first wins, but the last NaN does, as in torch."""
    sizes = _sizes(name, args)

    def ranked(x: Tensor, *places: Tensor) -> Tensor:
        flat = places[0]
        for place, size in zip(places[1:], sizes[1:], strict=True):
            flat = flat * size + place
        rank = torch.where(x != x, -1 - flat, flat).double()
        return torch.complex(x.double().nan_to_num(math.inf, math.inf, -math.inf), rank)

    x = apply(ranked, ev.array(args.input), *ev.coordinates(sizes))
    for dim, own in reversed(list(enumerate(_pooling_taps(name, args), args.input.dim() - len(sizes)))):
        x = _Dimension(x, dim, own, False).maxima()
    values = apply(lambda x: x.real.masked_fill(x.imag < 0, math.nan), x)
    return [values, apply(lambda x: torch.where(x.imag < 0, -1 - x.imag, x.imag).long(), x)]


@defines(*(f"{name}_backward" for name in _MAXIMA), where=_has_elements, roundings=_roundings)
@defines("fractional_max_pool2d_backward", "fractional_max_pool3d_backward", where=_has_elements)
def maximum_gradient(name: str, args: Args, ev: Evaluation) -> Results:
    """Each gradient goes to the input that its index names."""
    shape, sizes = args.input.shape, _sizes(name, args)
    places = [*range(len(shape) - len(sizes)), *unraveled(ev.array(args.indices), sizes)]
    return [scattered(ev.full(shape, 0), places, ev.array(args.grad_output))]  # type: ignore[arg-type]
