"""What can be said of a random result. It holds for a case's own inputs, which are alike throughout."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from repro.oracle import boxes
from repro.oracle.definitions.attention import grouped
from repro.oracle.interpreter import Interpreter
from repro.oracle.lazy import Evaluation, apply
from repro.oracle.outcome import Check
from repro.oracle.tally import Tally
from repro.records import Args, TensorSpec

_SIGMAS = 8
_WINDOW = 2**16  # draws, by which the others are judged
_RUN = 512  # draws, which no fair generator gives twice


def check_draws(result: Tensor) -> Check:
    """Every stretch of memory holds values that are spread as the first one's are, and no stretch repeats."""
    flat = result.permute(TensorSpec.of(result).order).contiguous().view(-1)
    count, window = len(flat), min(_WINDOW, len(flat) // 4)
    right = Check((count,), cell=(max(count, 1),))
    if window < 16 * _RUN:
        return right

    def fault(wrong: int, first: int, last: int, **evidence: Any) -> Check:
        return replace(right, wrong=wrong, first=(first,), last=(last,), counts=(wrong,), **evidence)

    middle = float(flat[:window].double().median())
    above = torch.gt if bool((flat[:window] > middle).any()) else torch.ge
    fair, step = float(above(flat[:window], middle).double().mean()), 4 * boxes.slab(flat.device)
    for start in range(0, count, step):
        part = flat[start : start + step]
        share = int(above(part, middle).count_nonzero()) / len(part)
        deviation = math.sqrt(2 * max(fair * (1 - fair), 1 / window) / min(len(part), window))
        if abs(share - fair) > _SIGMAS * deviation:
            note = "that is the share of draws above the median"
            return fault(len(part), start, start + len(part) - 1, got=share, expected=fair, note=note)
    varied = int((flat[-window:] != flat[-window - 1 : -1]).count_nonzero()) > window // 8
    for start in (count // 3, count - _RUN - 8) if varied else ():
        start -= start % 8
        if others := [at for at in _places_of(flat, start) if at != start]:
            first, later = sorted((start, others[0]))
            note = f"{_RUN} draws in a row from there are the very ones from {first:,}"
            value, last = float(flat[later]), max(others) + _RUN - 1
            return fault(_RUN * len(others), later, last, got=value, expected=math.nan, note=note)
    return right


def _places_of(flat: Tensor, start: int) -> Iterator[int]:
    """Where the run of values from ``start`` occurs, at multiples of 8 bytes."""
    each = 8 // flat.itemsize
    words = flat[: len(flat) - len(flat) % each].view(torch.int64)
    run, step = words[start // each :][: _RUN // each], boxes.slab(flat.device)
    for at in range(0, len(words) - len(run) + 1, step):
        count = min(step, len(words) - len(run) + 1 - at)
        starts_alike = torch.stack([words[at + i :][:count] == run[i] for i in range(4)]).all(0)
        places = starts_alike.nonzero()[:, 0] + at
        for part in places.split(max(step // len(run), 1)):
            rows = words[part[:, None] + torch.arange(len(run), device=flat.device)]
            yield from (each * place for place in part[(rows == run).all(1)].tolist())


def check_same_dropout(args: Args, of_values: Tensor) -> Check:
    """Whether attention's backward pass has dropped the scores that its forward pass did.

    The result is linear in the values, so Σ grad · result = Σ their gradient · values, for each column.
    """
    ev = Evaluation(of_values.device, Interpreter())

    def sums(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        terms = apply(torch.mul, grouped(args, ev, a), grouped(args, ev, b))
        total, squares = (x.reduced([2, 3]).whole()[:, :, 0, 0] for x in (terms, apply(torch.square, terms)))
        return total, squares.sqrt()

    (expected, first), (got, second) = sums(args.grad_output, args.out), sums(of_values, args.value)
    allowed = max(4 * torch.finfo(of_values.dtype).eps, 2.0**-8) * (first + second + expected.abs())
    tally = Tally(tuple(got.shape), exact=False)
    tally.add(boxes.whole(got.shape), ~((got - expected).abs() <= allowed), got, expected)
    note = "these are sums over each head, which agree if both passes drop the same scores"
    return replace(tally.check(), note=note)
