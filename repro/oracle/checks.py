"""Checking a whole result, one box at a time."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator

import torch

from repro.oracle import boxes
from repro.oracle.bounds import Bound
from repro.oracle.boxes import Box, Sizes
from repro.oracle.contraction import Contraction, Load, Product
from repro.oracle.convolutions import convolution
from repro.oracle.hashing import hashed
from repro.oracle.operands import Operands, result_shape
from repro.oracle.outcome import Check
from repro.oracle.tally import Tally
from repro.records.calls import Call, Op

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Thread(threading.local):
    working = False


_thread = _Thread()


def is_working() -> bool:
    """Whether this thread is inside a check, whose products no hook may watch or reroute."""
    return _thread.working


@contextlib.contextmanager
def _working() -> Iterator[None]:
    before, _thread.working = _thread.working, True
    try:
        with torch.no_grad():
            yield
    finally:
        _thread.working = before


def contraction(call: Call, operands: Operands) -> Contraction:
    if operands.input.dtype not in FLOATS:
        raise TypeError(
            f"cannot check {call.op.value} in {operands.input.dtype}: "
            "expected float16, bfloat16, float32 or float64"
        )
    if call.op is not Op.MATMUL:
        return convolution(call, operands, result_shape(call))
    assert operands.weight is not None
    return Product(operands.input, operands.weight, operands.bias)


def check_exact(call: Call, operands: Operands, result: torch.Tensor, *, stop_early: bool = False) -> Check:
    """Check a result of ``exact_inputs`` for equality.

    A random mix of its channels is one cheap convolution or product. Only the boxes where that
    disagrees are worked out in full. With ``stop_early`` the check ends at the first box with an
    error that rounding cannot explain, so its counts are lower bounds.
    """
    tally = _tally_for(call, operands, result, exact=True)
    with _working():
        if call.op is Op.PERMUTE:
            return _check_permute(call, operands.input, result, tally)
        sums = contraction(call, operands)
        arranged, limit = sums.arrange(result), boxes.budget(result.device)
        for suspect in _suspects(sums, arranged, limit):
            for box, terms in _tiles(sums, suspect, limit, projected=False):
                got, expected = _widen(arranged[box]), _evaluate(sums, box, terms, _widen)
                tally.add(sums.locate(box), got != expected, got, expected)
                if stop_early and tally.max_error >= 0.5:
                    return tally.check()
    return tally.check()


def check_rounded(call: Call, operands: Operands, result: torch.Tensor, tf32: bool = False) -> Check:
    """Check a result of any inputs, each element against its own bound on rounding."""
    if call.op is Op.PERMUTE:
        return check_exact(call, operands, result)
    tally = _tally_for(call, operands, result, exact=False)

    def as_cast(slab: torch.Tensor, channels: int | None = None) -> torch.Tensor:
        return _widen(slab.to(result.dtype))  # what the kernel saw, under autocast

    def squared(slab: torch.Tensor, channels: int | None = None) -> torch.Tensor:
        return as_cast(slab).square()

    with _working():
        sums = contraction(call, operands)
        bound = Bound.of(result.dtype, math.prod(sums.terms), sums.stores, tf32)
        arranged, limit = sums.arrange(result), boxes.budget(result.device)
        for box, terms in _tiles(sums, boxes.whole(sums.results), limit, projected=False):
            got, expected = _widen(arranged[box]), _evaluate(sums, box, terms, as_cast)
            scale = expected.abs() + _evaluate(sums, box, terms, squared).sqrt()
            allowed = scale.mul_(bound.relative).add_(bound.absolute)
            wrong = ~((got - expected).abs_() <= allowed) | got.isinf() | expected.isinf()
            if wrong.any():
                wrong &= ~_excused(sums, got, expected, allowed, torch.finfo(result.dtype).max)
                tally.add(sums.locate(box), wrong, got, expected)
    return tally.check()


def _excused(
    sums: Contraction, got: torch.Tensor, expected: torch.Tensor, allowed: torch.Tensor, most: float
) -> torch.Tensor:
    """Where NaN or Inf came in with the operands, or the right answer overflows."""
    poisoned = ~expected.isfinite()
    if sums.must_keep_nan():
        poisoned &= ~got.isfinite()
    return poisoned | (got.isinf() & (got.sign() * expected + allowed > most))


def _tally_for(call: Call, operands: Operands, result: torch.Tensor, exact: bool) -> Tally:
    shape = result_shape(call)
    if tuple(result.shape) != shape:
        raise ValueError(f"the result has shape {tuple(result.shape)}, expected {shape}")
    if result.device != operands.input.device:
        raise ValueError(f"the result is on {result.device}, expected {operands.input.device}")
    if call.op is Op.PERMUTE and result.dtype != operands.input.dtype:
        raise ValueError(f"the result is {result.dtype}, expected {operands.input.dtype}")
    if call.op is not Op.PERMUTE and operands.input.dtype in FLOATS and result.dtype not in FLOATS:
        raise ValueError(f"the result is {result.dtype}, expected a floating-point dtype")
    return Tally(shape, exact)


def _widen(slab: torch.Tensor, channels: int | None = None) -> torch.Tensor:
    return slab.to(torch.float64, memory_format=torch.contiguous_format).contiguous()


def _tiles(sums: Contraction, box: Box, limit: int, projected: bool) -> Iterator[tuple[Box, Sizes]]:
    """Boxes of results, and how many terms to take at a time."""
    rank, copies = len(box), 1 if projected else 5

    def cost(sizes: Sizes) -> float:
        return sums.cost(sizes[:rank], sizes[rank:], projected) + copies * math.prod(sizes[:rank])

    sizes = boxes.fit(tuple(max(n, 1) for n in boxes.sizes_of(box) + sums.terms), cost, limit)
    return ((part, sizes[rank:]) for part in boxes.cut(box, sizes[:rank]))


def _evaluate(sums: Contraction, box: Box, terms: Sizes, load: Load) -> torch.Tensor:
    total = None
    for part in boxes.cut(boxes.whole(sums.terms), terms):
        block = sums.block(box, part, load)
        total = block if total is None else total.add_(block)
    if total is None:  # a sum of no terms
        zeros = sums.factors()[0].tensor.new_zeros(boxes.sizes_of(box))
        total = load(zeros, channels=sums.channels)
    return total if sums.bias is None else total.add_(load(sums.bias[box], channels=sums.channels))


def _suspects(sums: Contraction, arranged: torch.Tensor, limit: int) -> Iterator[Box]:
    """The boxes that a projection of the channels does not clear."""
    everything = boxes.whole(sums.results)
    if sums.results[sums.channels] == 1:
        yield everything
        return
    # Below 2^16, so that sums of integers stay exact. Errors cancel with a chance of 2^-16.
    count = min(sums.results[sums.channels], limit)
    mix = (hashed(torch.arange(count, device=arranged.device), seed=0) % 65535 + 1).double()

    def project(slab: torch.Tensor, channels: int | None = None) -> torch.Tensor:
        if channels is None:
            return _widen(slab)
        weights = mix[: slab.shape[channels]].view(-1, *[1] * (slab.dim() - channels - 1))
        return (slab * weights).sum(channels, keepdim=True)

    for box, terms in _tiles(sums, everything, limit, projected=True):
        got = arranged[box]
        differs = project(got, sums.channels) != _evaluate(sums, box, terms, project)
        if differs.any() | got.frac().any():  # a tiny error would vanish in the mix
            yield box


def _bits(slab: torch.Tensor) -> torch.Tensor:
    """Integers with the same bits, and one more dimension for the parts of a complex number."""
    slab = slab.resolve_conj().resolve_neg()
    parts = torch.view_as_real(slab) if slab.is_complex() else slab.unsqueeze(-1)
    return parts.view(_BITS[parts.element_size()])


def _check_permute(call: Call, x: torch.Tensor, result: torch.Tensor, tally: Tally) -> Check:
    assert call.dims is not None
    source, wide = x.permute(call.dims), torch.complex128 if x.is_complex() else torch.float64
    for box in boxes.runs(result.shape, boxes.budget(x.device) // 4):
        differs = _bits(result[box]) != _bits(source[box])
        if differs.any():
            tally.add(box, differs.any(-1), result[box].to(wide), source[box].to(wide))
    return tally.check()
