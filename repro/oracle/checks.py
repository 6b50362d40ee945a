"""Checking a whole result, one box at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from repro.oracle import bias, boxes
from repro.oracle.addressing import BITS
from repro.oracle.bounds import FULL, Bound, Precision
from repro.oracle.boxes import Box, Sizes
from repro.oracle.contraction import Contraction, Load
from repro.oracle.hashing import hashed
from repro.oracle.outcome import Check
from repro.oracle.tally import Tally

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LONG_SUM = 2**15  # terms
_SLICES = 128  # at most, along each dimension of a long sum


def check_exact(sums: Contraction, result: Tensor, *, stop_early: bool = False) -> Check:
    """Check a result of exact inputs for equality.

    A random mix of its channels is one cheap convolution or product. Only the boxes where that
    disagrees are worked out in full. With ``stop_early`` the check ends at the first box with an
    error that rounding cannot explain, so its counts are lower bounds.
    """
    tally = _tally_for(sums, result, exact=True)
    arranged, limit = sums.arrange(result), boxes.budget(result.device)
    for suspect in _suspects(sums, arranged, limit):
        for box, terms in _tiles(sums, suspect, limit, projected=False):
            got, expected = _widen(arranged[box]), _evaluate(sums, box, terms, _widen)
            tally.add(sums.locate(box), got != expected, got, expected)
            if stop_early and tally.so_far.max_error >= 0.5:
                return tally.check()
    return tally.check()


def check_rounded(sums: Contraction, result: Tensor, precision: Precision = FULL) -> Check:
    """Check a result of any inputs, each element against its own bound on rounding."""
    tally = _tally_for(sums, result, exact=False)

    def as_cast(slab: Tensor, channels: int | None = None) -> Tensor:
        return _widen(slab.to(result.dtype))  # what the kernel saw, under autocast

    def squared(slab: Tensor, channels: int | None = None) -> Tensor:
        return as_cast(slab).square()

    bound = Bound.of(result.dtype, math.prod(sums.terms), sums.stores, precision)
    arranged, limit = sums.arrange(result), boxes.budget(result.device)
    for box, terms in _tiles(sums, boxes.whole(sums.results), limit, projected=False):
        got, total = _widen(arranged[box]), _evaluate(sums, box, terms, as_cast)
        scale = total.abs() + _evaluate(sums, box, terms, squared, power=2).sqrt()
        expected, allowed = _activated(total, sums.activation), scale * bound.relative + bound.absolute
        wrong = _outside(got, expected, allowed)
        fair = bias.sample(scale) * bound.steady + bound.absolute
        steady = bias.steady_bias(bias.sample(got), bias.sample(expected), fair, result.dtype)
        if not steady and not wrong.any():
            continue
        if sums.plane:
            allowed += bound.spread * (scale + _largest_in_plane(arranged[box[: -sums.plane]], sums.plane))
            wrong &= _outside(got, expected, allowed)
        if math.prod(sums.terms) >= _LONG_SUM:
            allowed = allowed.maximum(_partial_sums(sums, box, terms, as_cast) * bound.relative)
            wrong &= _outside(got, expected, allowed)
        wrong &= ~_excused(sums, got, expected, allowed, torch.finfo(result.dtype).max)
        wrong &= got.isfinite() | (scale < bound.overflow)
        tally.add(sums.locate(box), wrong, got, expected, None if wrong.any() else steady)
    return tally.check()


def _activated(values: Tensor, activation: str | None) -> Tensor:
    """Its slope is about 1 at most, so the bound on the sum holds after it too."""
    if activation == "gelu":  # cuBLAS has only the approximation
        return torch.nn.functional.gelu(values, approximate="tanh" if values.is_cuda else "none")
    return values.relu() if activation else values


def _outside(got: Tensor, expected: Tensor, allowed: Tensor) -> Tensor:
    return ~((got - expected).abs_() <= allowed) | got.isinf() | expected.isinf()


def _partial_sums(sums: Contraction, box: Box, terms: Sizes, load: Load) -> Tensor:
    """How large a kernel's running sums get, if it adds slice after slice along any one dimension.

    They are far above the result where the terms cancel in a pattern, as those of a weight gradient do
    behind a norm: the border against the middle, or even columns against odd ones.
    """
    largest = torch.zeros(boxes.sizes_of(box), dtype=torch.float64, device=sums.factors()[0].tensor.device)
    for dim, size in enumerate(sums.terms):
        step = -(-size // _SLICES) | 1  # odd, so that even and odd places do not cancel within a slice
        running, squares = torch.zeros_like(largest), torch.zeros_like(largest)
        for piece in boxes.cut(boxes.whole(sums.terms), (*sums.terms[:dim], step, *sums.terms[dim + 1 :])):
            part = sum(sums.block(box, each, load) for each in boxes.cut(piece, terms)) * sums.alpha
            running, squares = running + part, squares + part**2
            largest = largest.maximum(running.abs())
        largest = largest.maximum(squares.sqrt())
    return 2 * largest


def _largest_in_plane(planes: Tensor, rank: int) -> Tensor:
    dims = tuple(range(-rank, 0))
    largest = torch.maximum(planes.amax(dims, keepdim=True), -planes.amin(dims, keepdim=True))
    return largest.double().nan_to_num_(0, 0, 0)


def _excused(sums: Contraction, got: Tensor, expected: Tensor, allowed: Tensor, most: float) -> Tensor:
    """Where NaN or Inf came in with the operands, or the right answer overflows."""
    poisoned = ~expected.isfinite()
    if sums.must_keep_nan() and sums.alpha != 0:  # BLAS then need not read the operands
        poisoned &= ~got.isfinite()
    return poisoned | (got.isinf() & (got.sign() * expected + allowed > most))


def check_form(result: Tensor, shape: Sizes, device: torch.device) -> None:
    if tuple(result.shape) != shape:
        raise ValueError(f"the result has shape {tuple(result.shape)}, expected {shape}")
    if result.device != device:
        raise ValueError(f"the result is on {result.device}, expected {device}")


def _tally_for(sums: Contraction, result: Tensor, exact: bool) -> Tally:
    check_form(result, sums.shape, sums.factors()[0].tensor.device)
    if result.dtype not in FLOATS:
        raise ValueError(f"the result is {result.dtype}, expected a floating-point dtype")
    return Tally(sums.shape, exact)


def _widen(slab: Tensor, channels: int | None = None) -> Tensor:
    return slab.detach().to(torch.float64, memory_format=torch.contiguous_format).resolve_neg().contiguous()


def _tiles(sums: Contraction, box: Box, limit: int, projected: bool) -> Iterator[tuple[Box, Sizes]]:
    """Boxes of results, and how many terms to take at a time."""
    rank, copies = len(box), 1 if projected else 5

    def cost(sizes: Sizes) -> float:
        return sums.cost(sizes[:rank], sizes[rank:], projected) + copies * math.prod(sizes[:rank])

    sizes = boxes.fit(tuple(max(n, 1) for n in boxes.sizes_of(box) + sums.terms), cost, limit)
    return ((part, sizes[rank:]) for part in boxes.cut(box, sizes[:rank]))


def _evaluate(sums: Contraction, box: Box, terms: Sizes, load: Load, power: int = 1) -> Tensor:
    blocks = (sums.block(box, part, load) for part in boxes.cut(boxes.whole(sums.terms), terms))
    if 0 in sums.terms:  # a sum of no terms
        total = load(sums.factors()[0].tensor.new_zeros(boxes.sizes_of(box)), channels=sums.channels)
    else:
        total = functools.reduce(Tensor.add_, blocks)
    if sums.alpha != 1:
        total = total * sums.alpha**power
    if sums.bias is not None:
        total.add_(load(sums.bias[box], channels=sums.channels), alpha=sums.beta**power)
    return total


def _suspects(sums: Contraction, arranged: Tensor, limit: int) -> Iterator[Box]:
    """The boxes that a projection of the channels does not clear."""
    everything = boxes.whole(sums.results)
    if sums.results[sums.channels] == 1:
        yield everything
        return
    # Below 2^16, so that sums of integers stay exact. Errors cancel with a chance of 2^-16.
    count = min(sums.results[sums.channels], limit)
    mix = (hashed(torch.arange(count, device=arranged.device), seed=0) % 65535 + 1).double()

    def project(slab: Tensor, channels: int | None = None) -> Tensor:
        if channels is None:
            return _widen(slab)
        weights = mix[: slab.shape[channels]].view(-1, *[1] * (slab.dim() - channels - 1))
        return (slab * weights).sum(channels, keepdim=True)

    for box, terms in _tiles(sums, everything, limit, projected=True):
        got = arranged[box]
        differs = project(got, sums.channels) != _evaluate(sums, box, terms, project)
        if differs.any() | got.frac().any():  # a tiny error would vanish in the mix
            yield box


def _bits(slab: Tensor) -> Tensor:
    """Integers with the same bits, and one more dimension for the parts of a complex number."""
    slab = slab.resolve_conj().resolve_neg()
    parts = torch.view_as_real(slab) if slab.is_complex() else slab.unsqueeze(-1)
    return parts.view(BITS[parts.element_size()])


def check_copy(source: Tensor, result: Tensor) -> Check:
    """Check a copy bit for bit."""
    check_form(result, tuple(source.shape), source.device)
    if result.dtype != source.dtype:
        raise ValueError(f"the result is {result.dtype}, expected {source.dtype}")
    tally = Tally(tuple(source.shape), exact=True)
    wide = torch.complex128 if source.is_complex() else torch.float64
    for box in boxes.runs(result.shape, boxes.budget(source.device) // 4):
        differs = _bits(result[box]) != _bits(source[box])
        if differs.any():
            tally.add(box, differs.any(-1), result[box].to(wide), source[box].to(wide))
    return tally.check()
